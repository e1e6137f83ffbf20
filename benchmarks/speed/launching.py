"""Runs and times Python subprocesses."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]


def start_python(
    *arguments: str, core_count: int | None = None, **environ: str
) -> subprocess.Popen:
    """Starts Python with `arguments` in the repository root, and discards its stdout.

    Args:
        core_count: The number of this process's cores that the subprocess may use. By default all.
        environ: Additional environment variables.
    """
    cores = sorted(os.sched_getaffinity(0))[:core_count]
    command = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, *arguments]
    # `__main__.py` enables oneDNN for this process only.
    inherited = {name: x for name, x in os.environ.items() if name != "TF_ENABLE_ONEDNN_OPTS"}
    return subprocess.Popen(
        command, cwd=REPOSITORY_ROOT, env=inherited | environ, stdout=subprocess.DEVNULL
    )


def time_python(*arguments: str, core_count: int | None = None, **environ: str) -> float:
    """Calls `start_python`, waits for the subprocess to exit, and returns the elapsed seconds."""
    start_time = time.perf_counter()
    if exit_code := start_python(*arguments, core_count=core_count, **environ).wait():
        raise SystemExit(f"Command failed with exit code {exit_code}: python {' '.join(arguments)}")
    return time.perf_counter() - start_time


def build_train_arguments(root_dir: Path, preset: str, bindings: Sequence[str]) -> list[str]:
    flags = [f"--root_dir={root_dir}", f"--gin_file={preset}"]
    return ["launchers/train.py", *flags, *(f"--gin_bindings={x}" for x in bindings)]
