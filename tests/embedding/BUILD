load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")
load("//bazel:defs.bzl", "COPTS")

cc_library(
    name = "trainer",
    testonly = True,
    srcs = ["trainer.cc"],
    hdrs = ["trainer.h"],
    copts = COPTS,
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//:embeddings",
        "//tests/support",
    ],
)

cc_test(
    name = "embedding_test",
    size = "medium",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = ["trainer.*"],
    ),
    copts = COPTS,
    deps = [
        ":trainer",
        "//:embeddings",
        "//tests/support",
        "//tests/support:allocation_spy",
        "//tests/support:main",
    ],
)
