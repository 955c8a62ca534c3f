load(":page_test.bzl", "page_test")

# The pages whose C++ blocks are compiled and run, each with the libraries that they use.
[
    page_test(
        name = name,
        page = page,
        deps = deps,
    )
    for name, page, deps in [
        ("readme_test", "//:README.md", []),
        (
            "checkpoints_test",
            "checkpoints.md",
            ["//:checkpoint"],
        ),
        (
            "reference_test",
            "reference.md",
            ["//:custom"],
        ),
        (
            "serving_test",
            "serving.md",
            ["//:serving"],
        ),
        ("sizing_test", "sizing.md", []),
        (
            "store_test",
            "store.md",
            ["//:disk_store"],
        ),
        (
            "training_test",
            "training.md",
            ["//:embeddings"],
        ),
    ]
]
