"""Samples the CPU time and peak memory of a sweep's training process from Linux's /proc.

`metrics.csv` has only wall time, which other processes on the same core would inflate.
"""

import contextlib
import os
import re
import subprocess
import time
from pathlib import Path

import numpy as np
import pandas as pd

_SAMPLE_INTERVAL_SECONDS = 0.25
_USAGE_FILE = "usage.csv"


def record_usage(sweep: subprocess.Popen, run_directory: Path) -> None:
    """Appends samples to a file in `run_directory` until `sweep`, which has one run, exits.

    The CPU time of a resumed run continues from its last sample, so it includes repeated work.
    """
    run_directory.mkdir(parents=True, exist_ok=True)
    metrics_path = run_directory / "metrics.csv"
    with (run_directory / _USAGE_FILE).open("a", buffering=1) as file:
        earlier_seconds = _read_samples(run_directory).seconds.max() if file.tell() else 0
        seconds_by_pid: dict[int, float] = {}  # The sweep restarts a killed process.
        pid = None
        while sweep.poll() is None:
            time.sleep(_SAMPLE_INTERVAL_SECONDS)
            row_count = metrics_path.read_text().count("\n") - 1 if metrics_path.exists() else 0
            if pid and (usage := _read_process_usage(pid)):
                seconds_by_pid[pid], megabytes = usage
                seconds = earlier_seconds + sum(seconds_by_pid.values())
                file.write(f"{row_count},{seconds:.2f},{megabytes:.1f}\n")
            else:
                pid = _find_child_pid(sweep.pid)


def read_usage(run_directory: Path, row_count: int) -> tuple[np.ndarray, float]:
    """Returns the CPU seconds at each row of `metrics.csv`, and the peak memory in megabytes."""
    samples = _read_samples(run_directory)
    indices = np.searchsorted(samples.row_count.cummax(), np.arange(1, row_count + 1))
    # The process may exit between its last row and the next sample.
    return samples.seconds.to_numpy().take(indices, mode="clip"), samples.megabytes.max()


def _read_samples(run_directory: Path) -> pd.DataFrame:
    return pd.read_csv(run_directory / _USAGE_FILE, names=["row_count", "seconds", "megabytes"])


def _find_child_pid(parent_pid: int) -> int | None:
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # The process has exited.
            if f"\nPPid:\t{parent_pid}\n" in (path / "status").read_text(errors="replace"):
                return int(path.name)
    return None


def _read_process_usage(pid: int) -> tuple[float, float] | None:
    """Returns the CPU seconds and peak resident megabytes, or None if the process has exited."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        seconds = sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK")  # utime and stime.
        # A sandboxed kernel may report only the current size, VmRSS.
        kilobytes = re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        if kilobytes:
            return seconds, max(map(int, kilobytes)) / 1024
    return None
