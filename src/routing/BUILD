load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:backends.bzl", "backend_library")

package(default_visibility = ["//:__subpackages__"])

cc_library(
    name = "passes",
    hdrs = glob(["*.h"]),
    deps = ["//src/embedding:passes"],
)

# Only the Python package uses it.
backend_library(
    name = "routing",
    srcs = [
        "route.cu",
        "router.cc",
    ],
    deps = [
        ":passes",
        "//src/embedding",
    ],
)
