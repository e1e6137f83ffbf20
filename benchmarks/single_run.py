"""Trains one seed of a task with `metrpo sweep`, scores its last policy, and writes its CSV."""

import ctypes
import functools
import hashlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from paths import REPOSITORY_ROOT, SWEEP_COMMAND
from resource_usage import read_usage, record_usage
from result_files import write_run
from suites import Task

_SCORE_COMMAND = sys.executable, str(REPOSITORY_ROOT / "benchmarks/score_policy.py")
_PR_SET_PDEATHSIG = 1


class RunFailure(Exception):
    """The training or the scoring process exited with an error."""


class Variant(NamedTuple):
    """The changes to each task's preset and step budget."""

    bindings: list[str]
    real_steps: int | None

    def format_bindings(self) -> str:
        """Returns the text that identifies the variant in a CSV."""
        budget = [f"Run.real_steps = {self.real_steps}"] if self.real_steps else []
        return "; ".join(
            re.sub(r"\s*=\s*", " = ", x.strip(), count=1) for x in self.bindings + budget
        )


def compute_preset_digest(preset: str) -> str:
    """Returns a hash of a preset and its includes, which ignores comments and whitespace."""

    def read_statements(path: Path) -> str:
        text = re.sub(r"#.*|\s", "", path.read_text("utf-8"))
        return re.sub(r"include'(.*?)'", lambda x: read_statements(path.parent / x[1]), text)

    return _hash_text(read_statements(REPOSITORY_ROOT / "gin" / preset))


def execute_run(
    task: Task, seed: int, variant: Variant, runs_directory: Path, output_path: Path
) -> float:
    """Starts or resumes a run in `runs_directory`, writes `output_path`, and returns the score."""
    settings = {
        "bindings": variant.format_bindings(),
        "preset_digest": compute_preset_digest(task.preset),
    }
    # A sweep locks its directory, so each run has its own. Other settings start a new run.
    sweep_directory = runs_directory / f"{task.name}-{seed}-{_hash_text(json.dumps(settings))}"
    run_directory = sweep_directory / f"seed-{seed}"
    sweep_directory.mkdir(parents=True, exist_ok=True)
    log_path = sweep_directory / "benchmark.log"

    command = [*SWEEP_COMMAND, f"--root_dir={sweep_directory}", *_build_flags(task, seed, variant)]
    with _start_process(command, log_path) as sweep:
        record_usage(sweep, run_directory)
    _check_exit_status(sweep, log_path)

    metrics = pd.read_csv(run_directory / "metrics.csv")
    policy_path = run_directory / f"policy/{metrics.iteration.iloc[-1]}"
    with _start_process([*_SCORE_COMMAND, task.name, str(policy_path)], log_path) as scorer:
        _check_exit_status(scorer, log_path)
    scores = json.loads(re.findall(r'^\{"score".*', log_path.read_text("utf-8"), re.MULTILINE)[-1])

    seconds, peak_megabytes = read_usage(run_directory, len(metrics))
    curve = metrics.assign(seconds=seconds)[["real_steps", "seconds", "eval_return"]]
    write_run(output_path, curve, {**scores, "peak_megabytes": peak_megabytes, **settings})
    return scores["score"]


def _build_flags(task: Task, seed: int, variant: Variant) -> list[str]:
    repeat = [f"Task.action_repeat = {task.action_repeat}"] if task.action_repeat > 1 else []
    return [
        f"--gin_file={task.preset}",
        *(f"--gin_bindings={binding}" for binding in repeat + variant.bindings),
        f"--env={task.env_id}",
        f"--real_steps={variant.real_steps or task.real_steps}",
        f"--seeds={seed}",
        "--cores=1",
        "--runs_per_gpu=0",
    ]


def _start_process(command: list[str], log_path: Path) -> subprocess.Popen:
    """Starts a CPU-only subprocess that ends with this process, so no orphan keeps a run locked."""
    kill_with_parent = functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TF_NUM_INTRAOP_THREADS": "1"}
    with log_path.open("ab") as log:
        return subprocess.Popen(
            command, stdout=log, stderr=log, env=environment, preexec_fn=kill_with_parent
        )


def _check_exit_status(process: subprocess.Popen, log_path: Path) -> None:
    if status := process.wait():
        last_lines = log_path.read_text("utf-8").splitlines()[-10:]
        raise RunFailure("\n  ".join([f"exit status {status}. {log_path} ends with:", *last_lines]))


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
