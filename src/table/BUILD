load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:backends.bzl", "backend_library")
load("//bazel:defs.bzl", "COPTS")

package(default_visibility = ["//:__subpackages__"])

# internal_table.h and the passes, for the components that build on a table.
cc_library(
    name = "internal",
    srcs = ["calls/checks.cc"],
    hdrs = glob(["**/*.h"]),
    copts = COPTS,
    deps = [
        "//src/batch",
        "//src/pool",
        "//src/rows",
        "//src/store",
        "//src/sync",
        "//src/tiers",
    ],
)

backend_library(
    name = "table",
    srcs = [
        "passes/combine.cu",
        "table.cc",
        "table.cu",
    ],
    deps = [
        ":internal",
        "//src/backend/cuda:gpu",
    ],
)
