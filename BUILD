# Third-party packages come from the Python environment: see requirements.txt.
# Each target turns `legacy_create_init` off, since a gin/__init__.py would shadow the gin library.

filegroup(
    name = "gin_files",
    srcs = glob(["gin/**/*.gin"]),
)

py_library(
    name = "library",
    srcs = glob(["metrpo_tf/**/*.py"]),
    data = [":gin_files"] + glob(["metrpo_tf/tasks/assets/*.xml"]),
    imports = ["."],
    visibility = ["//visibility:public"],
)

[
    py_binary(
        name = path.removeprefix("launchers/").removesuffix(".py"),
        srcs = [path],
        legacy_create_init = False,
        deps = [":library"],
    )
    for path in glob(
        ["launchers/*.py"],
        exclude = ["launchers/__init__.py"],
    )
]

py_library(
    name = "test_support",
    testonly = True,
    srcs = glob(
        ["tests/*.py"],
        exclude = ["tests/test_*.py"],
    ),
    data = [
        "README.md",
        "pyproject.toml",
    ] + glob([
        "benchmarks/*.py",
        "docs/**",
        "examples/*.*",
        "launchers/*.py",
        "tests/*.gin",
        "tests/*.sh",
        "tests/stored/**",
    ]),
    deps = [":library"],
)

[
    py_test(
        name = path.removeprefix("tests/").removesuffix(".py").replace("/", "_"),
        size = "large",
        srcs = [
            "tests/main.py",
            path,
        ],
        args = [path],
        legacy_create_init = False,
        main = "tests/main.py",
        deps = [":test_support"],
    )
    for path in glob(["tests/**/test_*.py"])
]
