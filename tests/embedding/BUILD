load("@rules_cc//cc:defs.bzl", "cc_test")
load("//bazel:defs.bzl", "COPTS")

cc_test(
    name = "embedding_test",
    size = "medium",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    copts = COPTS,
    deps = [
        "//:embeddings",
        "//tests/support",
        "//tests/support:allocation_spy",
        "//tests/support:main",
    ],
)
