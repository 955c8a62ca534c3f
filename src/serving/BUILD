load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:backends.bzl", "backend_library")

package(default_visibility = ["//:__subpackages__"])

cc_library(
    name = "passes",
    hdrs = glob(["*.h"]),
    deps = [
        "//include:serving",
        "//src/embedding:passes",
    ],
)

backend_library(
    name = "serving",
    srcs = [
        "quantized.cc",
        "replica.cc",
        "serving.cc",
        "serving.cu",
    ],
    deps = [
        ":passes",
        "//src/checkpoint",
        "//src/embedding",
    ],
)
