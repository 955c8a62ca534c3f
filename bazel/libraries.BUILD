# The packages of tools/environments/libraries.txt. They are shared libraries, which a binary looks
# for beside itself and then where they were installed.
load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

[
    cc_library(
        name = name,
        hdrs = glob(headers),
        includes = ["include"],
        linkopts = ["{folder}/lib/lib%s.so" % library for library in libraries] + [
            "-Wl,-rpath,$$ORIGIN:{folder}/lib",
            "-pthread",
        ],
    )
    for name, headers, libraries in [
        (
            "abseil",
            ["include/absl/**"],
            [
                "absl_hash",
                "absl_raw_hash_set",
            ],
        ),
        (
            "benchmark",
            ["include/benchmark/**"],
            ["benchmark"],
        ),
        (
            "cli11",
            ["include/CLI/**"],
            [],
        ),
        (
            "duckdb",
            ["include/duckdb.h"],
            ["duckdb"],
        ),
        (
            "gtest",
            [
                "include/gmock/**",
                "include/gtest/**",
            ],
            [
                "gmock",
                "gtest",
            ],
        ),
        (
            "rocksdb",
            ["include/rocksdb/c.h"],
            ["rocksdb"],
        ),
    ]
]
