"""Implements `metrpo train`."""

import time
from collections.abc import Sequence
from pathlib import Path

from metrpo_tf.agents.metrpo import Agent
from metrpo_tf.config.parsing import ConfigSources
from metrpo_tf.console import logger
from metrpo_tf.importers.table import LogSource, to_path_setting
from metrpo_tf.interruption import handle_termination
from metrpo_tf.storage.run_directory import RunDirectory
from metrpo_tf.training.runner import Runner
from metrpo_tf.training.startup import select_default_presets, to_absolute_path


def train(
    root_dir: str | Path,
    gin_files: Sequence[str] | None = None,
    gin_bindings: Sequence[str] = (),
    env: str | None = None,
    seed: int | None = None,
    real_steps: int | None = None,
    start_from: str | Path | None = None,
    start_time: float | None = None,
    warn_about_unused: bool = True,
    logs: LogSource | None = None,
    lock_timeout: float = 0,
) -> Path:
    """Starts or resumes the run in `root_dir`, and returns the path of its last policy.

    Args:
        root_dir: The run directory.
        gin_files: Gin files or presets. Later ones take precedence. If None, a new run gets
            `fast/default.gin`, unless it has `start_from`.
        gin_bindings: Gin statements, which take precedence over `gin_files`.
        env: Overrides `Task.env`.
        seed: Overrides `Agent.seed`.
        real_steps: Overrides `Run.real_steps`.
        start_from: Overrides `Run.start_from`.
        start_time: The `time.perf_counter()` value from which `wall_seconds` counts. Default: now.
        warn_about_unused: Whether to warn about settings that have no effect.
        logs: Overrides `Logs.path`.
        lock_timeout: Seconds to wait if another process holds the run's lock.
    """
    start_time = time.perf_counter() if start_time is None else start_time
    overrides = {
        "Task.env": env,
        "Agent.seed": seed,
        "Run.start_from": to_absolute_path(start_from),
        "Logs.path": to_path_setting(logs),
    }
    directory = RunDirectory(root_dir, lock_timeout)
    if gin_files is None:
        has_settings = gin_bindings or env or overrides["Logs.path"]  # Otherwise, only a resume.
        gin_files = select_default_presets(directory.root, start_from) if has_settings else []
    runner = Runner(directory, ConfigSources(gin_files, gin_bindings, overrides), warn_about_unused)
    with handle_termination(), runner.open_run(real_steps):
        runner.run_iterations(start_time)
    if runner.progress.eval_return is not None:
        logger.info(f"Return: {runner.progress.eval_return:.6g}")
    elif isinstance(runner.agent, Agent) and not runner.agent.task.has_env:
        _log_imagined_return(runner.agent, directory)
    logger.info(f"Policy: {directory.policies.select_version()}")
    return directory.policies.select_version()


def _log_imagined_return(agent: Agent, directory: RunDirectory) -> None:
    rows = directory.read_metrics(agent.iteration)
    if returns := [float(row["imagined_return"]) for row in rows]:
        line = f"Imagined return: {returns[-1]:.6g} in {agent.judge.horizon} steps."
        if not agent.data.step_count:
            if int(rows[0]["iteration"]) == 1:  # That iteration only clones the controller.
                line += f" The cloned controller's is {returns[0]:.6g}."
            line += " No real return was measured."
        logger.info(line)
