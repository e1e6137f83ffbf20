"""Measures the time and peak memory of loading a log. Requires Linux and 1.5 GB of disk space.

python benchmarks/log_loading.py DIRECTORY [--gin_bindings="Logs.separator = ','"]
"""

import argparse
import contextlib
import io
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

CASES = {"1M rows": (10**6, 0), "10M rows": (10**7, 0), "1M rows, 100 unused": (10**6, 100)}
USED_COLUMNS, BLOCK_ROWS, REPEATS = 6, 100_000, 3
GIN_FILE = Path(__file__).parents[1] / "examples/oven.gin"


def write_log(path: Path, row_count: int, unused_count: int) -> None:
    """Writes random values in the oven's columns, with a timestamp every 10 s."""
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, row_count, BLOCK_ROWS):
            seconds = 10 * np.arange(start, start + BLOCK_ROWS)
            names = ["temperature", "setpoint", "room", "heater", "reward"]
            names += [f"unused{index}" for index in range(unused_count)]
            block = pd.DataFrame(
                rng.uniform(100, 160, [BLOCK_ROWS, len(names)]).round(2), None, names
            )
            block.insert(0, "time", np.datetime64("2026-03-02T00:00:00") + seconds)
            options = pyarrow.csv.WriteOptions(include_header=not start)
            pyarrow.csv.write_csv(pa.table(block), file, options)


def read_megabytes(field: str) -> float:
    """Returns the memory statistic `field` of this process, in megabytes."""
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1.024e-3


def measure_loading(path: Path, bindings: list[str]) -> tuple[float, float]:
    """Returns the seconds and the increase in peak resident megabytes, excluding imports."""
    from metrpo_tf import process

    process.configure_tensorflow_logging()
    from metrpo_tf.config import parsing
    from metrpo_tf.importers.segmentation import read_episodes
    from metrpo_tf.importers.table import Logs
    from metrpo_tf.tasks.task import Task

    parsing.configure([GIN_FILE], bindings)
    task, baseline, start_time = Task(), read_megabytes("VmRSS"), time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        read_episodes(Logs(path=str(path)), task)
    return time.perf_counter() - start_time, read_megabytes("VmHWM") - baseline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="Directory for the generated logs.")
    parser.add_argument("--gin_bindings", action="append", default=[])
    parser.add_argument("--repeats", type=int, default=REPEATS)
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    context = multiprocessing.get_context("spawn")
    for name, (row_count, unused_count) in CASES.items():
        if not (path := arguments.directory / f"{row_count}-{unused_count}.csv").exists():
            write_log(path, row_count, unused_count)
        # Each load gets a new process, because peak memory never decreases.
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            results = [
                pool.submit(measure_loading, path, arguments.gin_bindings).result()
                for _ in range(arguments.repeats)
            ]
        seconds, megabytes = np.median(results, 0)
        ratio = megabytes / (8e-6 * row_count * USED_COLUMNS)
        print(f"{name}: {seconds:.2f} s, {megabytes:.0f} MB ({ratio:.1f} x float64)", flush=True)


if __name__ == "__main__":
    main()
