load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")
load("//bazel:cuda.bzl", "cuda_library")
load("//bazel:defs.bzl", "COPTS", "if_cuda")

cc_library(
    name = "harness",
    srcs = ["harness.cc"],
    hdrs = [
        "harness.h",
        "workload.h",
    ],
    copts = COPTS,
    deps = [
        "//:emberkv",
        "//src/backend",
        "@libraries//:benchmark",
    ],
)

cuda_library(
    name = "gpu_cases",
    srcs = glob(["*.cu"]),
    hdrs = glob(["*.cuh"]),
    defines = ["EMBERKV_GPU_CASES"],
    deps = [
        ":harness",
        "//:custom",
        "//:embeddings",
        "//src/backend/cuda:runtime",
        "//src/rows",
    ],
)

cc_binary(
    name = "emberkv_benchmark",
    srcs = [
        "checkpoint_cases.cc",
        "cpu_cases.cc",
        "hit_rate_cases.cc",
        "main.cc",
    ],
    copts = COPTS,
    deps = [
        ":harness",
        "//:checkpoint",
        "//src/checkpoint/snapshot:interface",
        "@libraries//:abseil",
        "@libraries//:cli11",
    ] + if_cuda([":gpu_cases"]),
)

# Apart from the other, which then needs no RocksDB.
cc_binary(
    name = "store_benchmark",
    srcs = ["store_benchmark.cc"],
    copts = COPTS,
    deps = [
        ":harness",
        "//:disk_store",
        "//:embeddings",
        "@libraries//:cli11",
    ],
)
