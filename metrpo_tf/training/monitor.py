"""Reports training progress to the terminal and to TensorBoard."""

import functools
import logging
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tqdm

from metrpo_tf.agents.base import BaseAgent
from metrpo_tf.agents.metrpo import Agent
from metrpo_tf.collection.driver import compute_returns
from metrpo_tf.console import logger
from metrpo_tf.data.transitions import Transitions
from metrpo_tf.storage.atomic_io import wrap_write_errors

MetricsRow = dict[str, Any]  # A row of metrics.csv. By column, a value is an int, a float or None.
_COUNTER_BY_PHASE = {"fit": "fit_steps", "improve": "updates"}
_LOG_INTERVAL_SECONDS = 10


def describe_returns(
    agent: BaseAgent, episodes: Sequence[Transitions], imagined_return: float | None
) -> list[str]:
    """Formats the mean return of `episodes` and `imagined_return` for an iteration's log line.

    If they cover different numbers of steps, the text gives both lengths or the reward per step.
    """
    episodes = [episode for episode in episodes if len(episode.reward)]
    label = "return" if agent.task.has_env else "the new episodes' mean return"
    real_texts = [f"{label} {np.mean(compute_returns(episodes)):.5g}"] if episodes else []
    if imagined_return is None or not isinstance(agent, Agent):
        return real_texts
    imagined_text = f"imagined return {imagined_return:.5g}"
    horizon, lengths = agent.judge.horizon, np.array([len(x.reward) for x in episodes])
    terminated = np.array([episode.terminated[-1] > 0 for episode in episodes], bool)
    if agent.task.has_env and np.where(terminated, lengths <= horizon, lengths == horizon).all():
        return [*real_texts, imagined_text]
    with agent.use_device():
        can_terminate = bool(agent.task.termination or agent.data.terminal_states.size)
    if episodes and not (can_terminate or agent.task.has_env):
        rewards = sum(compute_returns(episodes)) / lengths.sum(), imagined_return / horizon
        return ["reward per step {:.4g} real and {:.4g} imagined".format(*rewards)]
    real_texts = [f"{text} in {lengths.mean():.0f} steps" for text in real_texts]
    return [*real_texts, f"{imagined_text} in {'up to ' * can_terminate}{horizon} steps"]


class Monitor:
    """A `MetricsWriter` for TensorBoard scalars, a log line per iteration, and a progress bar.

    Args:
        log_dir: TensorBoard's directory.
        step_column: The metrics column that measures progress: "real_steps" or "iteration".
        initial: The current value of `step_column`.
        total: The value of `step_column` at which training ends.
        phase_steps: The last TensorBoard step of each phase. It is incremented in place.
    """

    def __init__(
        self, log_dir: Path, step_column: str, initial: int, total: int, phase_steps: dict[str, int]
    ) -> None:
        self._step_column, self._phase_steps = step_column, phase_steps
        self._wrap_errors = functools.partial(wrap_write_errors, log_dir, tf.errors.OpError)
        with self._wrap_errors():
            self._writer = tf.summary.create_file_writer(str(log_dir))
        self._bar = tqdm.tqdm(
            total=total,
            initial=initial,
            disable=None if logger.isEnabledFor(logging.INFO) else True,
            leave=False,
            miniters=0,  # Redraws during an iteration, while the counter is constant.
            smoothing=0,  # Keeps those redraws out of the estimate of the remaining time.
            dynamic_ncols=True,
            unit="steps" if step_column == "real_steps" else "iterations",
            bar_format="{percentage:3.0f}%|{bar}| {n}/{total} {unit}, {remaining} left{postfix}",
        )
        self._return_text = "no real return yet"
        # Without a terminal the bar is disabled, so the first fit logs its progress periodically.
        self._next_log_time = math.inf if initial else time.monotonic() + _LOG_INTERVAL_SECONDS

    def write_step(self, phase: str, metrics: Mapping[str, float]) -> None:
        """Records the metrics of one step of the "fit" or the "improve" phase."""
        self._phase_steps[phase] = self._phase_steps.get(phase, 0) + 1
        self._write_scalars(f"{phase}/", metrics, self._phase_steps[phase])
        counter = _COUNTER_BY_PHASE[phase]
        status = f"{self._return_text}, {metrics[counter]:.0f} {counter.replace('_', ' ')}"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update(0)
        if phase == "fit" and self._bar.disable and time.monotonic() > self._next_log_time:
            logger.info(f"First fit: {metrics[counter]:.0f} steps")
            self._next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS

    def write_iteration(self, row: MetricsRow) -> None:
        """Writes `row` to TensorBoard, which shows the later values of a repeated iteration."""
        self._write_scalars("iteration/", row, row[self._step_column])
        with self._wrap_errors():
            self._writer.flush()

    def log_iteration(self, row: MetricsRow, return_texts: Sequence[str]) -> None:
        """Logs an iteration that is checkpointed. `return_texts` is from `describe_returns`."""
        self._next_log_time = math.inf
        if row["eval_return"] is not None:
            self._return_text = f"return {row['eval_return']:.5g}"
        prefix = f"iteration {row['iteration']}: {row['real_steps']} real steps"
        logger.info(", ".join([prefix, *return_texts, f"{row['wall_seconds']:.0f} s"]))
        self._bar.set_postfix_str(self._return_text, refresh=False)
        self._bar.update(row[self._step_column] - self._bar.n)

    def close(self) -> None:
        self._bar.close()
        with self._wrap_errors():
            self._writer.close()

    def _write_scalars(self, prefix: str, metrics: Mapping[str, float | None], step: int) -> None:
        # A single event, because each `tf.summary.scalar` call takes about a millisecond.
        summary = tf.compat.v1.Summary()
        for name, value in metrics.items():
            if value is not None:
                summary.value.add(tag=prefix + name, simple_value=value)
        with self._wrap_errors(), self._writer.as_default():
            tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step)
