load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "rating",
    hdrs = ["rating.h"],
    visibility = ["//examples/input:__pkg__"],
    deps = ["//:emberkv"],
)
