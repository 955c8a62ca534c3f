load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

exports_files(
    ["README.md"],
    visibility = ["//docs:__pkg__"],
)

# The table. Its headers need only a C++17 compiler.
cc_library(
    name = "emberkv",
    implementation_deps = ["//src/table"],
    deps = ["//include:api"],
)

# emberkv/custom.h and emberkv/device_view.h, for running your own functions on a table.
cc_library(
    name = "custom",
    deps = [
        ":emberkv",
        "//include:custom",
    ],
)

# emberkv/embeddings.h: the training step. Its headers, too, need only a C++17 compiler.
cc_library(
    name = "embeddings",
    implementation_deps = ["//src/embedding"],
    deps = [
        ":emberkv",
        "//include:embeddings",
    ],
)

# emberkv/checkpoint.h: saving and loading. Only this target fetches a JSON and a checksum library.
cc_library(
    name = "checkpoint",
    implementation_deps = ["//src/checkpoint"],
    deps = [
        ":embeddings",
        "//include:checkpoint",
    ],
)

# emberkv/serving.h: read-only replicas, and publishing to them.
cc_library(
    name = "serving",
    implementation_deps = ["//src/serving"],
    deps = [
        ":checkpoint",
        "//include:serving",
    ],
)

# emberkv/disk_store.h: a store on RocksDB, which //bazel:rocksdb names.
cc_library(
    name = "disk_store",
    implementation_deps = ["//src/disk_store"],
    deps = [
        ":emberkv",
        "//include:disk_store",
    ],
)

# emberkv/peers.h: other systems' files.
cc_library(
    name = "peers",
    implementation_deps = ["//src/checkpoint/convert"],
    deps = [":checkpoint"],
)

# merlin_hashtable.cuh and its companions: HierarchicalKV's interface. It needs a CUDA toolkit.
cc_library(
    name = "hkv",
    implementation_deps = ["//src/merlin"],
    deps = [
        ":emberkv",
        "//include:merlin",
    ],
)
