"""What the project's BUILD files share."""

COPTS = ["-std=c++17"] + select({
    Label("//bazel:with_strict_warnings"): ["-Wall", "-Wextra", "-Werror"],
    "//conditions:default": [],
})

def if_cuda(with_cuda, without = []):
    """Chooses by whether the GPU backend is being built."""
    return select({Label("//bazel:with_cuda"): with_cuda, "//conditions:default": without})

# For target_compatible_with: the target is skipped in a build without CUDA.
NEEDS_CUDA = if_cuda([], [Label("@platforms//:incompatible")])
