load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:defs.bzl", "COPTS", "unity")

package(default_visibility = ["//:__subpackages__"])

cc_library(
    name = "store",
    srcs = unity(
        name = "sources",
        srcs = glob(["*.cc"]),
    ),
    hdrs = glob(["*.h"]),
    copts = COPTS,
    deps = ["//include:kernel"],
)
