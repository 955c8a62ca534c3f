load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:defs.bzl", "COPTS")

cc_library(
    name = "disk_store",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    copts = COPTS,
    visibility = ["//:__pkg__"],
    deps = [
        "//:emberkv",
        "//bazel:rocksdb",
        "//include:disk_store",
        "//src/backend/cpu",
    ],
)
