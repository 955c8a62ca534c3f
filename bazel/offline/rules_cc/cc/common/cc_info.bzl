"""Stands in for the file of rules_cc. Bazel 7 has the provider built in."""

load(":native.bzl", "NativeCcInfo")

CcInfo = NativeCcInfo
