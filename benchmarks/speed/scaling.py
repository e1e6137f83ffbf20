"""Measures how complete runs scale with cores and with data, and how their time is divided."""

import contextlib
import io
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import gymnasium as gym
import pandas as pd

import metrpo_tf

from .collection import run_simulator
from .launching import build_train_arguments, time_python
from .sizes import collect_episodes, repeat_episodes
from .timing import measure_seconds

Row = tuple[str, float]  # Label and value.
PROFILE_ENV_ID, PROFILE_STEPS, SIMULATOR_STEPS = "Hopper-v5", 40_000, 5000
SHORT_RUN_BINDINGS = {
    "paper/half_cheetah.gin": [
        "Run.real_steps = 6000",
        "EarlyStopping.max_passes = 10",
        "StoppingRule.max_updates = 10",
    ],
    "fast/half_cheetah.gin": ["Run.real_steps = 8000"],
}
# The number of stored steps that the dataset is filled to after each of these iterations.
STORED_STEPS = {2: 90_000, 8: 900_000, 14: 0}


def measure_core_scaling(directory: Path) -> Iterator[Row]:
    """Times a short run of each preset family on one core and on two."""
    for preset, bindings in SHORT_RUN_BINDINGS.items():
        for core_count in 1, 2:
            root_dir = directory / f"{preset}-{core_count}"
            arguments = build_train_arguments(root_dir, preset, bindings)
            total_seconds = time_python(*arguments, core_count=core_count)
            iteration_seconds = pd.read_csv(root_dir / "metrics.csv").wall_seconds.diff().median()
            label = f"{preset} on {core_count} core(s)"
            yield f"{label}: seconds in all", total_seconds
            yield f"{label}: seconds a later iteration", iteration_seconds


def measure_data_scaling(directory: Path) -> Iterator[Row]:
    """Compares five iterations on 90,000 stored steps with five on 900,000, in time and memory."""
    learner = metrpo_tf.Learner(None, "fast/half_cheetah.gin", root_dir=directory / "data")
    megabytes = {}

    def fill_dataset(metrics: Mapping[str, int]) -> bool:
        agent, iteration = learner.agent, metrics["iteration"]
        if agent and iteration in STORED_STEPS:
            megabytes[iteration] = _read_anonymous_megabytes()
            episodes = collect_episodes(agent)
            while agent.data.step_count < STORED_STEPS[iteration]:
                agent.add_episodes(repeat_episodes(episodes, 10_000))
        return iteration == max(STORED_STEPS)

    with contextlib.redirect_stdout(io.StringIO()):
        learner.train(10**6, fill_dataset)
    table = learner.metrics().set_index("iteration")
    iteration_seconds = table.wall_seconds.diff()
    yield "90,000 steps: seconds an iteration", iteration_seconds.loc[4:8].median()
    yield "900,000 steps: seconds an iteration", iteration_seconds.loc[10:14].median()
    yield "between them: megabytes of memory", megabytes[14] - megabytes[8]
    assert learner.agent
    row_bytes = 4 * learner.agent.data.training.rows.table.shape[1]
    added_steps = table.real_steps[14] - table.real_steps[8]
    yield "between them: megabytes of data", row_bytes * added_steps / 1e6


def profile_run(directory: Path) -> Iterator[Row]:
    """Counts a run's compilations, and divides its time after the second iteration by phase.

    The run has one core, learns its termination function, and is long enough for `Trials`.
    """
    root_dir, dump_directory = directory / "profile", directory / "xla_dump"
    bindings = [
        f"Task.env = '{PROFILE_ENV_ID}'",
        f"Run.real_steps = {PROFILE_STEPS}",
        "Run.keep_policies = None",
    ]
    arguments = build_train_arguments(root_dir, "fast/default.gin", bindings)
    xla_flags = f"{os.environ['XLA_FLAGS']} --xla_dump_to={dump_directory} --xla_dump_hlo_as_text"
    time_python(*arguments, core_count=1, XLA_FLAGS=xla_flags)
    warm_up_end_time = (root_dir / "policy/2").stat().st_mtime
    compile_times = [x.stat().st_mtime for x in dump_directory.glob("*before_optimizations.txt")]
    late_compile_count = sum(x > warm_up_end_time for x in compile_times)
    yield "programs compiled", len(compile_times)
    yield "programs compiled after the second iteration", late_compile_count

    table = pd.read_csv(root_dir / "metrics.csv")
    totals = table.iloc[-1] - table.iloc[1]
    phase_seconds = table.filter(regex="(?<!wall)_seconds")[2:].sum()
    phase_seconds["checkpoints and logging"] = totals.wall_seconds - phase_seconds.sum()
    simulator_seconds = measure_seconds(
        lambda: run_simulator(gym.make(PROFILE_ENV_ID), SIMULATOR_STEPS)
    )
    step_count = totals.real_steps + totals.eval_steps
    phase_seconds["the simulator's part of those"] = (
        simulator_seconds / SIMULATOR_STEPS * step_count
    )
    for name, seconds in phase_seconds.items():
        label = f"share of the later iterations: {name.removesuffix('_seconds')}"
        yield label, seconds / totals.wall_seconds


def run_benchmark() -> pd.DataFrame:
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as directory:
        for benchmark in measure_core_scaling, measure_data_scaling, profile_run:
            rows += benchmark(Path(directory))
    return pd.DataFrame(rows, columns=["what", "value"])


def _read_anonymous_megabytes() -> float:
    """Returns this process's resident memory that no file backs (Linux only)."""
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024e-6
