workspace(name = "emberkv")

load("//bazel:repositories.bzl", "emberkv_dependencies", "emberkv_dev_dependencies")

emberkv_dependencies()

emberkv_dev_dependencies()
