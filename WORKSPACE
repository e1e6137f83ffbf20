# Marks the root for Bazel. There are no outside repositories.
