"""Times the writes and reads of runs and logs, against raw I/O of the same number of bytes."""

import contextlib
import functools
import io
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from metrpo_tf.agents.builder import AgentBuilder
from metrpo_tf.data.transitions import count_steps
from metrpo_tf.importers.segmentation import read_episodes
from metrpo_tf.importers.table import Logs
from metrpo_tf.serving.saved_model import PolicyWriter
from metrpo_tf.storage.run_directory import RunDirectory
from metrpo_tf.training.resume import restore_agent

from .sizes import SIZES, Size, build_agent, collect_episodes
from .timing import Job, measure_median_seconds, measure_seconds

ROUND_COUNT, MAX_LOG_CELLS, MAX_LOG_ROWS = 3, 10**7, 10**6
Row = tuple[str, float, float, float]  # Label, megabytes, seconds, and seconds of raw I/O.


def time_write(label: str, job: Job, path: Path) -> Row:
    """Times a `job` that writes `path`, against one write and fsync of the same size."""
    job()
    content = os.urandom(sum(x.stat().st_size for x in [path, *path.rglob("*")] if x.is_file()))

    def write_raw_bytes() -> None:
        with path.with_name("raw").open("wb", buffering=0) as file:
            file.write(content)
            os.fsync(file.fileno())

    seconds = measure_median_seconds({"job": job, "raw": write_raw_bytes}, ROUND_COUNT)
    return label, len(content) / 1e6, seconds["job"], seconds["raw"]


def time_read(label: str, job: Job, paths: Iterable[Path]) -> Row:
    """Times a `job` that reads `paths`, against reading their bytes. Both hit the page cache."""
    sizes: list[int] = []
    raw_seconds = measure_seconds(lambda: sizes.extend(len(path.read_bytes()) for path in paths))
    with contextlib.redirect_stdout(io.StringIO()):
        return label, sum(sizes) / 1e6, measure_seconds(job), raw_seconds


def time_run_storage(size: Size, root_dir: Path) -> Iterator[Row]:
    """Times writing an episode, a checkpoint and a policy, and then resuming the run."""
    agent, run = build_agent(["fast/default.gin"], size.to_bindings()), RunDirectory(root_dir)
    episodes, checkpoint_directory = collect_episodes(agent), root_dir / "checkpoints"
    write_episode = functools.partial(run.episodes.__setitem__, 0, episodes[0])
    yield time_write("episode", write_episode, checkpoint_directory / "episodes/0.npz")

    agent.add_episodes(episodes)
    # Simulate a long run: the episodes of later collections are hard links to those of the first.
    agent.data.episodes_per_batch *= size.stored_steps // count_steps(episodes)
    agent.iteration = len(agent.data.episodes_per_batch)
    for index in range(1, sum(agent.data.episodes_per_batch)):
        if index < len(episodes):
            run.episodes[index] = episodes[index]
        else:
            source_path = checkpoint_directory / f"episodes/{index % len(episodes)}.npz"
            os.link(source_path, source_path.with_stem(str(index)))
    checkpoint_path = checkpoint_directory / f"{agent.iteration}.npz"
    yield time_write("checkpoint", lambda: run.checkpoints.save(agent, {}), checkpoint_path)

    writer, policy_paths = PolicyWriter(agent, ""), (root_dir / str(i) for i in itertools.count())
    yield time_write("policy", lambda: writer.save(next(policy_paths), None), root_dir / "0")

    new_agent, paths = AgentBuilder().build_agent(agent.task), checkpoint_directory.rglob("*.npz")
    yield time_read("resume", lambda: restore_agent(new_agent, run), paths)


def time_log_loading(size: Size, directory: Path) -> Iterator[Row]:
    """Times reading one table of random values as a CSV file and as an `.npz` file."""
    observations = [f"s{i}" for i in range(size.observation_size)]
    actions = {f"a{i}": (-1, 1) for i in range(size.action_size)}
    columns = [*observations, *actions, "reward"]
    row_count = min(MAX_LOG_CELLS // len(columns), MAX_LOG_ROWS)
    values = np.random.default_rng(0).uniform(-1, 1, [row_count, len(columns)])
    table = pd.DataFrame(values.round(4), columns=columns)
    table.to_csv(directory / "log.csv", index=False)
    np.savez(directory / "log.npz", **table)
    roles = {"observations": observations, "actions": actions, "reward": "reward"}
    bindings = [f"Columns.{role} = {value!r}" for role, value in roles.items()]
    task = build_agent(["fast/default.gin"], bindings).task
    for name, separator in ("log.csv", None), ("log.csv", ","), ("log.npz", None):
        logs = Logs(path=str(directory / name), separator=separator)
        label = f"{name} of {row_count} rows" + (" and a known separator" if separator else "")
        yield time_read(label, functools.partial(read_episodes, logs, task), [directory / name])


def run_benchmark() -> pd.DataFrame:
    rows = []
    for name, size in SIZES.items():
        with tempfile.TemporaryDirectory() as directory:
            for benchmark in time_run_storage, time_log_loading:
                rows += [(name, *row) for row in benchmark(size, Path(directory))]
    return pd.DataFrame(rows, columns=["size", "what", "megabytes", "seconds", "limit"])
