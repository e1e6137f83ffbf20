"""Runs the experiments for the paper's figures, and saves each seed's learning curve as a CSV.

python benchmarks/figure_runs.py                  # all stages; repeat the command to resume
python benchmarks/figure_runs.py vanilla --seeds 31
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from paths import REPOSITORY_ROOT, RESULTS_DIRECTORY
from suites import TASKS

SEEDS = 31, 32, 33
MAIN_TASKS = {
    "swimmer": "metrpo_tf:metrpo/Swimmer-v0",
    "half_cheetah": "metrpo_tf:metrpo/HalfCheetah-v0",
}
OTHER_TASKS = "snake", "hopper", "ant", "humanoid"
TRPO_CHECK_TASKS, TRPO_CHECK_STEPS = ("half_cheetah", "hopper"), 307_200
PHASES = ["collect_seconds", "fit_seconds", "improve_seconds", "eval_seconds", "export_seconds"]
SIZE_OVERLAY = str(REPOSITORY_ROOT / "benchmarks/figures.gin")
MODEL_FREE_OVERLAY = "variants/model_free.gin"
SHORT_RUN_BINDINGS = ["Run.real_steps = 30000"]


class Method(NamedTuple):
    """The gin files and bindings that are applied after a task's preset."""

    overlays: Sequence[str]
    bindings: Sequence[str] = ()


METHODS = {
    "me-trpo": Method([SIZE_OVERLAY]),
    "single-model": Method(["variants/single_model.gin", SIZE_OVERLAY], SHORT_RUN_BINDINGS),
    "vanilla": Method(["variants/vanilla.gin", SIZE_OVERLAY], SHORT_RUN_BINDINGS),
    "model-free": Method(
        [MODEL_FREE_OVERLAY],
        [
            "TRPO.max_kl = 0.04",
            "Collector.steps = 1000",
            "Run.eval_every = 3",
            "Run.real_steps = 300000",
        ],
    ),
}
STAGES = [*METHODS, "sac", "other-tasks", "same-models", "trpo-check"]


class StageRunner(NamedTuple):
    """Trains in `runs_directory`, and saves the learning curves in `results_directory`."""

    seeds: Sequence[int]
    runs_directory: Path
    results_directory: Path

    def run_stage(self, stage: str) -> None:
        if stage in METHODS:
            self._run_sweep(f"figures/{stage}", "paper", [*MAIN_TASKS], METHODS[stage])
        elif stage == "other-tasks":
            single_seed = self._replace(seeds=self.seeds[:1])
            single_seed._run_sweep("figures/me-trpo", "paper", OTHER_TASKS, METHODS["me-trpo"])
        elif stage == "sac":
            self._run_peer("figures/sac", "sb3", MAIN_TASKS, "--real_steps=30000", "--every=3000")
        elif stage == "same-models":
            flag = f"--results={self.results_directory / 'same-models'}"
            arguments = [(task, str(seed), flag) for seed in self.seeds for task in MAIN_TASKS]
            _run_in_parallel("same_models.py", arguments)
        else:
            self._run_trpo_check()

    def _run_sweep(self, group: str, family: str, tasks: Sequence[str], method: Method) -> None:
        """Trains each seed of the presets `FAMILY/TASK.gin`, and saves the curves under `group`."""
        root_dir = self.runs_directory / group
        flags = [f"--root_dir={root_dir}", f"--seeds={','.join(map(str, self.seeds))}"]
        flags += [f"--presets={family}/{task}.gin" for task in tasks]
        flags += [f"--gin_file={overlay}" for overlay in method.overlays]
        flags += [f"--gin_bindings={binding}" for binding in method.bindings]
        subprocess.run([sys.executable, REPOSITORY_ROOT / "launchers/sweep.py", *flags], check=True)
        for task in tasks:
            for seed in self.seeds:
                metrics_path = root_dir / f"{family}-{task}/seed-{seed}/metrics.csv"
                self._save_curve(metrics_path, f"{group}/{task}-{seed}.csv")

    def _run_peer(self, group: str, peer: str, env_ids: dict[str, str], *flags: str) -> None:
        """Runs peers.py for each task and seed that has no curve in `runs_directory` yet."""
        runs = {
            f"{group}/{task}-{seed}.csv": (env_id, seed)
            for seed in self.seeds
            for task, env_id in env_ids.items()
        }
        arguments = [
            (peer, env_id, str(path), f"--seed={seed}", "--episodes=10", *flags)
            for name, (env_id, seed) in runs.items()
            if not (path := self.runs_directory / name).exists()
        ]
        _run_in_parallel("peers.py", arguments)
        for name in runs:
            self._save_curve(self.runs_directory / name, name)

    def _run_trpo_check(self) -> None:
        """Trains this library's model-free TRPO and sb3-contrib's with equivalent settings."""
        # sb3-contrib averages the KL over the action dimensions, whereas the TRPO paper sums it.
        for task, max_kl, action_size in zip(TRPO_CHECK_TASKS, (0.04, 0.01), (6, 3), strict=True):
            bindings = [
                f"Run.real_steps = {TRPO_CHECK_STEPS}",
                "Run.eval_episodes = 10",
                f"TRPO.max_kl = {max_kl * action_size:g}",
                f"TRPO.damping = {0.1 * action_size:g}",
            ]
            method = Method([MODEL_FREE_OVERLAY], bindings)
            self._run_sweep("trpo-check/model-free", "fast", [task], method)
        env_ids = {task: TASKS[task].env_id for task in TRPO_CHECK_TASKS}
        flags = f"--real_steps={TRPO_CHECK_STEPS}", "--every=20480"
        self._run_peer("trpo-check/sb3-contrib", "trpo", env_ids, *flags)

    def _save_curve(self, metrics_path: Path, name: str) -> None:
        """Copies the evaluated rows, and the columns that figures.py uses, to the result `name`."""
        table = pd.read_csv(metrics_path).dropna(subset="eval_return")
        columns = ["real_steps", "eval_return"]
        if "imagined_return" in table:
            columns += ["imagined_return", "updates"]
        if "/me-trpo/" in name:
            columns += ["wall_seconds", *PHASES]
        output_path = self.results_directory / name
        output_path.parent.mkdir(parents=True, exist_ok=True)
        table[columns].round(2).to_csv(output_path, index=False)


def _run_in_parallel(script: str, argument_lists: Iterable[Sequence[str]]) -> None:
    """Runs a benchmark script once per argument list, with one single-threaded process per core."""
    environ = os.environ | {"OMP_NUM_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1"}

    def run_script(arguments: Sequence[str]) -> None:
        command = [sys.executable, str(REPOSITORY_ROOT / "benchmarks" / script), *arguments]
        subprocess.run(command, check=True, env=environ)

    with ThreadPool(len(os.sched_getaffinity(0))) as pool:
        pool.map(run_script, argument_lists, chunksize=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", default=STAGES, help=", ".join(STAGES))
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--runs", type=Path, default=REPOSITORY_ROOT / "runs")
    parser.add_argument("--results", type=Path, default=RESULTS_DIRECTORY)
    args = parser.parse_args()
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"Unknown stage {unknown.pop()!r}. Choose from {', '.join(STAGES)}.")
    for stage in args.stages:
        StageRunner(args.seeds, args.runs, args.results).run_stage(stage)


if __name__ == "__main__":
    main()
