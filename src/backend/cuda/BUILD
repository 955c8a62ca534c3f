load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:cuda.bzl", "cuda_library")
load("//bazel:defs.bzl", "COPTS", "NEEDS_CUDA", "if_cuda")

package(default_visibility = ["//:__subpackages__"])

cc_library(
    name = "gpu",
    srcs = if_cuda(
        [],
        ["no_gpu.cc"],
    ),
    hdrs = ["gpu.h"],
    copts = COPTS,
    deps = ["//include:api"] + if_cuda([":real_gpu"]),
)

cuda_library(
    name = "real_gpu",
    srcs = ["gpu.cu"],
    hdrs = ["gpu.h"],
    deps = [
        ":gpu_faults",
        ":runtime",
    ],
)

cc_library(
    name = "gpu_faults",
    hdrs = ["gpu_faults.h"],
)

cc_library(
    name = "runtime",
    srcs = ["current_gpu.cc"],
    hdrs = [
        "current_gpu.h",
        "runtime.h",
    ],
    copts = COPTS,
    target_compatible_with = NEEDS_CUDA,
    deps = [
        "//include:kernel",
        "@emberkv_cuda//:runtime",
    ],
)

cc_library(
    name = "stream_order",
    srcs = ["stream_order.cc"],
    hdrs = ["stream_order.h"],
    copts = COPTS,
    deps = [
        ":runtime",
        "//src/backend",
    ],
)

cuda_library(
    name = "cuda",
    srcs = [
        "backend.cu",
        "queue.cu",
    ],
    hdrs = [
        "backend.cuh",
        "bag_plan.cuh",
        "block_sums.cuh",
        "join_parts.cuh",
        "queue.cuh",
        "run_chunks.cuh",
        "run_plan.cuh",
        "side_stream.h",
        "sum_bags.cuh",
        "team.cuh",
        "team_blocks.cuh",
        "team_sort.cuh",
        "thrust_allocator.h",
        "walk_runs.cuh",
        "warp_stretch.cuh",
    ],
    deps = [
        ":stream_order",
    ],
)
