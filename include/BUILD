load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:defs.bzl", "if_cuda")

CHECKPOINT = [
    "emberkv/**/checkpoint*.h",
    "emberkv/peers.h",
]

CUSTOM = [
    "emberkv/custom.h",
    "emberkv/device_view.h",
]

# What custom.h, device_view.h and the merlin headers compile into a caller's kernels.
KERNEL = [
    "emberkv/detail/backend/*",
    "emberkv/detail/table/*",
]

cc_library(
    name = "api",
    hdrs = glob(
        ["emberkv/**/*.h"],
        exclude = CHECKPOINT + CUSTOM + KERNEL + [
            "emberkv/**/embedding*.h",
            "emberkv/disk_store.h",
            "emberkv/serving.h",
        ],
    ),
    strip_include_prefix = "/include",
    visibility = ["//:__subpackages__"],
)

cc_library(
    name = "kernel",
    hdrs = glob(KERNEL),
    strip_include_prefix = "/include",
    visibility = ["//:__subpackages__"],
    deps = [":api"],
)

cc_library(
    name = "custom",
    hdrs = CUSTOM,
    strip_include_prefix = "/include",
    visibility = ["//:__pkg__"],
    deps = [":kernel"] + if_cuda(["@emberkv_cuda//:runtime"]),
)

cc_library(
    name = "embeddings",
    hdrs = glob(["emberkv/**/embedding*.h"]),
    strip_include_prefix = "/include",
    visibility = ["//:__subpackages__"],
    deps = [":api"],
)

cc_library(
    name = "checkpoint",
    hdrs = glob(CHECKPOINT),
    strip_include_prefix = "/include",
    visibility = ["//:__subpackages__"],
    deps = [":embeddings"],
)

cc_library(
    name = "serving",
    hdrs = ["emberkv/serving.h"],
    strip_include_prefix = "/include",
    visibility = ["//:__subpackages__"],
    deps = [":checkpoint"],
)

cc_library(
    name = "disk_store",
    hdrs = ["emberkv/disk_store.h"],
    strip_include_prefix = "/include",
    visibility = ["//:__subpackages__"],
    deps = [":api"],
)

MERLIN_CORE = [
    "merlin/core.hpp",
    "merlin/options.hpp",
    "merlin/scan.hpp",
]

cc_library(
    name = "merlin_core",
    hdrs = MERLIN_CORE,
    strip_include_prefix = "/include",
    visibility = ["//src/merlin:__pkg__"],
    deps = [":kernel"],
)

cc_library(
    name = "merlin",
    hdrs = glob(
        [
            "merlin/*",
            "merlin_*",
        ],
        exclude = MERLIN_CORE,
    ),
    strip_include_prefix = "/include",
    visibility = ["//:__pkg__"],
    deps = [
        ":merlin_core",
        "@emberkv_cuda//:runtime",
    ],
)
