"""Tests the C++ on a page of the manual."""

load("@rules_cc//cc:defs.bzl", "cc_test")
load("//bazel:cuda.bzl", "portable_library")

def page_test(name, page, deps):
    """Compiles and runs the ```cpp blocks of a page. extract_blocks.awk says how to write them.

    Args:
      name: The test's name.
      page: A Markdown file.
      deps: What its blocks need besides //:emberkv.
    """
    native.genrule(
        name = name + "_source",
        testonly = True,
        srcs = [page],
        outs = [name + ".cc"],
        cmd = "awk -f $(location extract_blocks.awk) $< >$@",
        tools = ["extract_blocks.awk"],
    )
    portable_library(
        name = name + "_blocks",
        testonly = True,
        srcs = [name + ".cc"],
        deps = deps + ["//:emberkv", "@libraries//:gtest"],
        alwayslink = True,
    )
    cc_test(name = name, size = "small", deps = [name + "_blocks"])
