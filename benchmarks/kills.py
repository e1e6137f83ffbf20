"""Kills runs at random times, resumes them, and compares each with an uninterrupted run.

python benchmarks/kills.py fast --kills 15

The exit code is the number of runs that differ.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from paths import TRAIN_COMMAND

KILLS_PER_RUN = 3
TEMPORARY_FILE_PATTERN = ".metrpo-tmp-*"  # The names that `atomic_io.write_atomically` uses.
# Iterations are very small, so that collection and file writes take a large fraction of the time.
COMMON_BINDINGS = [
    "Ensemble.hidden=(16,)",
    "SinglePath.steps=1000",
    "Collector.steps=200",
    "Run.real_steps=6000",
    "Run.eval_episodes=2",
    "Task.horizon=100",
]
RECIPE_BINDINGS = {
    "fast": [
        "include 'fast/default.gin'",
        "Collector.first_steps=400",
        "WarmStart.steps=50",
        "AveragingRule.updates=3",
        "Trials.after=1000",
        "Trials.every=400",
    ],
    "paper": [
        "EarlyStopping.max_passes=10",
        "StoppingRule.max_updates=5",
        "EnsembleJudge.rollouts=20",
    ],
}


def start_training(root_dir: Path, recipe: str) -> subprocess.Popen[str]:
    """Starts or resumes the run in `root_dir` in a subprocess."""
    flags = [f"--gin_bindings={x}" for x in (*RECIPE_BINDINGS[recipe], *COMMON_BINDINGS)]
    command = [*TRAIN_COMMAND, "--env=Hopper-v5", *flags, f"--root_dir={root_dir}"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def train_to_completion(root_dir: Path, recipe: str) -> None:
    process = start_training(root_dir, recipe)
    process.communicate()
    if process.returncode:
        raise SystemExit(f"Training in {root_dir} failed with exit code {process.returncode}.")


def train_and_kill(root_dir: Path, recipe: str, rng: random.Random, wall_seconds: pd.Series) -> str:
    """Starts training, kills it at a random time, and returns a description of the run's files.

    With probability 1/3, the kill occurs during start-up. Otherwise it follows the first completed
    iteration by up to a quarter of the run's duration.

    Args:
        wall_seconds: The elapsed time after each iteration of the uninterrupted run.
    """
    with start_training(root_dir, recipe) as process:
        if during_startup := rng.random() < 1 / 3:
            time.sleep(rng.uniform(0, wall_seconds.iloc[0]))
        else:
            next(line for line in process.stdout or () if line.startswith("iteration"))
            time.sleep(rng.uniform(0, (wall_seconds.iloc[-1] - wall_seconds.iloc[0]) / 4))
        if (exit_code := process.poll()) is not None:
            raise SystemExit(
                f"Training in {root_dir} exited with code {exit_code} before the kill."
            )
        process.kill()
    phase = "start-up" if during_startup else "loop"
    episode_count = len(list(root_dir.glob("checkpoints/episodes/[0-9]*.npz")))
    paths = [str(path.relative_to(root_dir)) for path in root_dir.rglob(TEMPORARY_FILE_PATTERN)]
    return f"{phase}, {episode_count} episodes, incomplete writes: {paths}"


def read_run_contents(root_dir: Path) -> dict[str, object]:
    """Returns a run's stored data by name, except for timings and TensorBoard files."""
    table = pd.read_csv(root_dir / "metrics.csv", dtype=str)
    contents: dict[str, object] = {"metrics": table.filter(regex="^(?!.*seconds)").to_csv()}
    for path in root_dir.glob("checkpoints/**/*.npz"):
        with np.load(path) as archive:
            for name in set(archive) - {"progress"}:
                contents[f"{path.relative_to(root_dir)}/{name}"] = archive[name].tobytes()
    for pattern in "config.gin", "policy/*/assets.extra/*", "policy/*/variables/*.data*":
        for path in root_dir.glob(pattern):
            contents[str(path.relative_to(root_dir))] = path.read_bytes()
    return contents


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=RECIPE_BINDINGS)
    parser.add_argument("--kills", type=int, default=15, help="total number of kills")
    args = parser.parse_args()
    rng, mismatch_count = random.Random(args.recipe), 0
    with tempfile.TemporaryDirectory() as directory:
        reference_dir = Path(directory, "reference")
        train_to_completion(reference_dir, args.recipe)
        expected = read_run_contents(reference_dir)
        wall_seconds = pd.read_csv(reference_dir / "metrics.csv").wall_seconds
        for first_index in range(0, args.kills, KILLS_PER_RUN):
            root_dir = Path(directory, str(first_index))
            for index in range(first_index, min(first_index + KILLS_PER_RUN, args.kills)):
                description = train_and_kill(root_dir, args.recipe, rng, wall_seconds)
                print(f"kill {index + 1}: {description}", flush=True)
            train_to_completion(root_dir, args.recipe)
            actual = read_run_contents(root_dir)
            names = [name for name in expected | actual if expected.get(name) != actual.get(name)]
            mismatch_count += bool(names)
            print(f"DIFFERS in {names[:5]}" if names else f"identical in {len(actual)} items")
    sys.exit(mismatch_count)


if __name__ == "__main__":
    main()
