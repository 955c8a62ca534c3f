load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:backends.bzl", "backend_library")

package(default_visibility = ["//:__subpackages__"])

cc_library(
    name = "interface",
    hdrs = ["snapshot.h"],
    deps = [
        "//include:embeddings",
        "//src/store",
    ],
)

cc_library(
    name = "passes",
    hdrs = glob(
        ["*.h"],
        exclude = ["snapshot.h"],
    ),
    visibility = ["//visibility:private"],
    deps = [
        ":interface",
        "//src/table:internal",
    ],
)

backend_library(
    name = "snapshot",
    srcs = [
        "snapshots.cc",
        "snapshots.cu",
    ],
    deps = [
        ":passes",
        "//:emberkv",
    ],
)
