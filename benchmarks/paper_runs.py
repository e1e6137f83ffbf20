"""Trains `paper/` presets at full size, and records each iteration's metrics and memory usage.

python benchmarks/paper_runs.py half_cheetah swimmer --iterations=8
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
from paths import REPOSITORY_ROOT, RESULTS_DIRECTORY, TRAIN_COMMAND


def read_memory_usage(pid: int) -> dict[str, int]:
    """Returns a process's current and peak resident memory in MB (Linux only)."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    fields = dict(line.split(":", 1) for line in lines)
    keys = {"resident_mb": "VmRSS", "peak_mb": "VmHWM"}
    return {column: int(fields[key].split()[0]) * 1024 // 10**6 for column, key in keys.items()}


def run_benchmark(task: str, iteration_count: int, output_directory: Path) -> None:
    """Trains one preset, and rewrites `output_directory/TASK.csv` after each iteration."""
    root_dir = REPOSITORY_ROOT / "runs" / f"paper-{task}-{time.strftime('%Y%m%d-%H%M%S')}"
    real_steps = iteration_count * (6000 if task == "humanoid" else 3000)
    command = [*TRAIN_COMMAND, f"--root_dir={root_dir}", f"--gin_file=paper/{task}.gin"]
    command += [f"--real_steps={real_steps}", "--seed=0"]
    memory_rows = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            if line.startswith("iteration"):
                memory_rows.append(read_memory_usage(process.pid))
                table = pd.read_csv(root_dir / "metrics.csv").join(pd.DataFrame(memory_rows))
                table.to_csv(output_directory / f"{task}.csv", index=False)
    if process.returncode:
        sys.exit(process.returncode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--iterations", type=int, default=1)
    parser.add_argument("--out", type=Path, default=RESULTS_DIRECTORY / "paper")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for task in args.tasks:
        run_benchmark(task, args.iterations, args.out)


if __name__ == "__main__":
    main()
