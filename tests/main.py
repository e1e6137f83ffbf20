"""Bazel runs a script, and this one runs pytest."""

import sys

import pytest

sys.exit(pytest.main(sys.argv[1:]))
