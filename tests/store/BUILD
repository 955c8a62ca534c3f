load("@rules_cc//cc:defs.bzl", "cc_test")
load("//bazel:defs.bzl", "COPTS", "unity")

cc_test(
    name = "store_test",
    size = "large",
    srcs = unity(
        name = "cases",
        srcs = glob(["*_test.cc"]),
    ) + ["support.h"],
    copts = COPTS,
    deps = [
        "//:disk_store",
        "//src/store",
        "//tests/checkpoint:support",
        "//tests/embedding:trainer",
        "//tests/support:allocation_spy",
        "//tests/support:main",
    ],
)
