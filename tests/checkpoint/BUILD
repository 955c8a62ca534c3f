load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")
load("//bazel:defs.bzl", "COPTS", "unity")

package(default_testonly = True)

cc_library(
    name = "support",
    srcs = unity(
        name = "support_sources",
        srcs = [
            "memory_file_system.cc",
            "support.cc",
        ],
    ),
    hdrs = [
        "memory_file_system.h",
        "support.h",
    ],
    copts = COPTS,
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//:checkpoint",
        "//src/checkpoint",
        "//src/checkpoint/convert",
        "//tests/support",
    ],
)

cc_binary(
    name = "save_until_killed",
    srcs = ["save_until_killed.cc"],
    copts = COPTS,
    deps = ["//:checkpoint"],
)

cc_binary(
    name = "fail_in_background",
    srcs = ["fail_in_background.cc"],
    copts = COPTS,
    deps = ["//:checkpoint"],
)

# It finds its data from the working directory. tools/fuzz builds the fuzzers.
cc_test(
    name = "checkpoint_test",
    size = "large",
    srcs = unity(
        name = "cases",
        srcs = glob(["*_test.cc"]),
    ),
    copts = COPTS,
    data = [
        ":fail_in_background",
        ":save_until_killed",
    ] + glob(["format_1/**"]),
    deps = [
        ":support",
        "//:serving",
        "//tests/embedding:trainer",
        "//tests/support:allocation_spy",
        "//tests/support:main",
    ],
)
