load("@emberkv_cuda//:toolkit.bzl", "ARCHS", "NVCC")
load("@rules_cc//cc:defs.bzl", "cc_library")
load(":flags.bzl", "bool_flag", "list_flag")

package(default_visibility = ["//visibility:public"])

# Whether to build the GPU backend. It is on wherever a CUDA toolkit was found.
bool_flag(
    name = "cuda",
    build_setting_default = bool(NVCC),
)

config_setting(
    name = "with_cuda",
    flag_values = {":cuda": "true"},
)

# Compute capabilities, or "native" for this machine's. The highest also gets PTX, for newer GPUs.
list_flag(
    name = "cuda_archs",
    build_setting_default = ARCHS,
)

# The RocksDB that //:disk_store links. By default it is the system's.
label_flag(
    name = "rocksdb",
    build_setting_default = ":system_rocksdb",
)

cc_library(
    name = "system_rocksdb",
    linkopts = ["-lrocksdb"],
)

# Warnings are errors in this workspace, but not for those who depend on it.
bool_flag(
    name = "strict_warnings",
    build_setting_default = False,
)

config_setting(
    name = "with_strict_warnings",
    flag_values = {":strict_warnings": "true"},
)

# Whether unity() joins sources. That, too, is only for this workspace.
bool_flag(
    name = "unity",
    build_setting_default = False,
)

config_setting(
    name = "with_unity",
    flag_values = {":unity": "true"},
)
