load("@rules_cc//cc:defs.bzl", "cc_library")
load("//bazel:defs.bzl", "COPTS")

package(default_visibility = ["//:__subpackages__"])

cc_library(
    name = "cpu",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    copts = COPTS,
    linkopts = ["-pthread"],
    deps = ["//src/backend"],
)
