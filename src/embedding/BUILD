load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:backends.bzl", "backend_library")
load("//bazel:defs.bzl", "COPTS")

package(default_visibility = ["//:__subpackages__"])

cc_library(
    name = "passes",
    srcs = ["input/checks.cc"],
    hdrs = glob([
        "**/*.h",
        "**/*.cuh",
    ]),
    copts = COPTS,
    deps = [
        "//include:embeddings",
        "//src/table:internal",
    ],
)

backend_library(
    name = "embedding",
    srcs = [
        "embeddings.cc",
        "embeddings.cu",
    ],
    deps = [
        ":passes",
        "//:emberkv",
    ],
)
