load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:cuda.bzl", "cuda_library")
load("//bazel:defs.bzl", "COPTS")

package(default_visibility = ["//visibility:private"])

cc_library(
    name = "scan",
    hdrs = ["scan.h"],
    visibility = ["//include:__pkg__"],
    deps = ["//src/table:hooks"],
)

cc_library(
    name = "passes",
    hdrs = glob(
        ["*.h"],
        exclude = ["scan.h"],
    ),
    deps = [
        ":scan",
        "//include:merlin_core",
        "//src/table:checks",
    ],
)

cuda_library(
    name = "gpu_merlin",
    srcs = ["gpu_merlin.cu"],
    deps = [
        ":passes",
        "//:emberkv",
        "//src/backend/cuda",
    ],
)

cc_library(
    name = "merlin",
    srcs = ["make_merlin.cc"],
    copts = COPTS,
    visibility = ["//:__pkg__"],
    deps = [
        ":gpu_merlin",
        ":passes",
        "//:emberkv",
        "//src/backend/cpu",
    ],
)
