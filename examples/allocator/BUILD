load("@rules_cc//cc:defs.bzl", "cc_test")
load("//bazel:cuda.bzl", "portable_library")
load("//bazel:defs.bzl", "COPTS")

portable_library(
    name = "pool_allocator",
    srcs = ["pool_allocator.cc"],
    hdrs = ["pool_allocator.h"],
    deps = ["//:emberkv"],
)

cc_test(
    name = "pool_allocator_test",
    size = "small",
    srcs = ["pool_allocator_test.cc"],
    copts = COPTS,
    deps = [
        ":pool_allocator",
        "//tests/support",
        "//tests/support:main",
    ],
)
