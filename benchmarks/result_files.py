"""Locates, writes and reads the benchmark's results: one `TASK-SEED.csv` per run.

Each row is an evaluation, with `real_steps`, `seconds` (CPU time) and `eval_return`. The last row
also has `score`, `peak_megabytes`, `flipped_episodes` (HalfCheetah only), and the run's `bindings`
and `preset_digest`. The last three columns are optional.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from suites import FIRST_TEST_SEED, TASKS, Suite, Task

MAIN_LABEL = "main"
_VARIANTS_DIRECTORY = "variants"


class MixedResults(Exception):
    """A label would contain runs with different bindings or step counts."""


class Run(NamedTuple):
    curve: pd.DataFrame
    real_steps: int
    score: float
    seconds: float
    peak_megabytes: float
    flipped_episodes: float  # NaN if it was not measured.
    bindings: str
    preset_digest: str


Results = dict[str, dict[int, Run]]  # By task name, then by seed.


def get_result_directory(root: Path, label: str, task: Task) -> Path:
    if label != MAIN_LABEL:
        return root / _VARIANTS_DIRECTORY / label
    return root / ("default" if task.preset == "fast/default.gin" else "fast")


def list_variant_labels(root: Path) -> list[str]:
    return sorted({path.parent.name for path in root.glob(f"{_VARIANTS_DIRECTORY}/*/*.csv")})


def write_run(path: Path, curve: pd.DataFrame, final_values: Mapping[str, object]) -> None:
    """Writes `curve` with `final_values` in its last row."""
    table = curve.join(pd.DataFrame([final_values], index=curve.index[-1:]))
    table = table.dropna(subset=["eval_return", "score"], how="all").round(1)
    path.parent.mkdir(parents=True, exist_ok=True)
    # The file marks the run as finished, so it must appear atomically.
    table.to_csv(temporary_path := path.with_suffix(".tmp"), index=False)
    temporary_path.replace(path)


def read_curves(directory: Path, task_name: str) -> dict[int, pd.DataFrame]:
    """Returns the table of each seed of a task, in ascending order of the seeds."""
    paths = directory.glob(f"{task_name}-[0-9]*.csv")  # `hopper` must not match `hopper-stand`.
    paths_by_seed = sorted((int(path.stem.rpartition("-")[2]), path) for path in paths)
    text_columns = {"bindings": str, "preset_digest": str}
    return {seed: pd.read_csv(path, dtype=text_columns) for seed, path in paths_by_seed}


def read_results(root: Path, label: str) -> Results:
    """Returns a label's runs, with an entry for every task.

    Raises:
        MixedResults: If the runs differ in their bindings, or a task's runs in their real steps.
    """
    results = {}
    for name, task in TASKS.items():
        curves = read_curves(get_result_directory(root, label, task), name)
        results[name] = {seed: _parse_run(curve) for seed, curve in curves.items()}
        step_counts = {run.real_steps for run in results[name].values()}
        if len(step_counts | ({task.real_steps} if label == MAIN_LABEL else set())) > 1:
            raise MixedResults(
                f"The label {label!r} has runs of {name} with real_steps={sorted(step_counts)}. "
                f"Each step count needs its own label; that of {MAIN_LABEL!r} is {task.real_steps}."
            )
    if len(bindings := collect_bindings(results)) > 1:
        raise MixedResults(f"The label {label!r} mixes the bindings {sorted(bindings)}.")
    return results


def collect_bindings(results: Results) -> set[str]:
    return {run.bindings for runs in results.values() for run in runs.values()}


def collect_seeds(suite: Suite, results: Results) -> set[int]:
    return {seed for task in suite.tasks for seed in results[task.name]}


def list_test_seeds(suite: Suite, results: Results) -> list[int]:
    """Returns the suite's test seeds, and any further ones in `results`."""
    seeds = collect_seeds(suite, results) | set(suite.seeds)
    return sorted(seed for seed in seeds if seed >= FIRST_TEST_SEED)


def _parse_run(curve: pd.DataFrame) -> Run:
    last_row = curve.iloc[-1]
    return Run(
        curve,
        int(last_row.real_steps),
        last_row.score,
        last_row.seconds,
        last_row.peak_megabytes,
        last_row.get("flipped_episodes", float("nan")),
        last_row.dropna().get("bindings", ""),
        last_row.get("preset_digest", "unrecorded"),
    )
