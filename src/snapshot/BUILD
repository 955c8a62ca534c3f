load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:cuda.bzl", "cuda_library")
load("//bazel:defs.bzl", "COPTS", "if_cuda")

package(default_visibility = ["//visibility:private"])

INTERFACE = [
    "share_hash.h",
    "snapshot.h",
]

cc_library(
    name = "interface",
    hdrs = INTERFACE,
    visibility = ["//:__subpackages__"],
    deps = [
        "//include:api",
        "//src/backend",
    ],
)

cc_library(
    name = "passes",
    hdrs = glob(
        ["*.h"],
        exclude = INTERFACE,
    ),
    deps = [
        ":interface",
        "//src/table:checks",
    ],
)

cuda_library(
    name = "gpu_snapshots",
    srcs = ["gpu_snapshots.cu"],
    deps = [
        ":passes",
        "//src/backend/cuda",
    ],
)

cc_library(
    name = "snapshot",
    srcs = ["cpu_snapshots.cc"] + if_cuda(
        [],
        ["no_gpu_snapshots.cc"],
    ),
    copts = COPTS,
    implementation_deps = [
        ":passes",
        "//src/backend/cpu",
    ] + if_cuda([":gpu_snapshots"]),
    visibility = ["//:__subpackages__"],
    deps = [
        ":interface",
        "//:emberkv",
    ],
)
