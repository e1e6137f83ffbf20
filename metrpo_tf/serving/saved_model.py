"""Writes a policy as a SavedModel that depends only on TensorFlow, with its `policy.json`."""

import contextlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import metrpo_tf
from metrpo_tf.agents.base import BaseAgent
from metrpo_tf.serving.guard import trace_serving_function
from metrpo_tf.serving.policy_description import PolicySpec
from metrpo_tf.storage import atomic_io
from metrpo_tf.storage.policy_versions import DESCRIPTION_PATH
from metrpo_tf.tasks.space_serialization import serialize_space


class PolicyWriter:
    """Saves an agent's deployed policy. The graph is traced once, and has no device placement.

    Args:
        agent: The agent whose policy is saved.
        config: The text of the run's `config.gin`, which is stored with each policy.
    """

    def __init__(self, agent: BaseAgent, config: str) -> None:
        self._agent, self._config = agent, config
        task, policy = agent.task, agent.policy

        def compute_action(windows: tf.Tensor) -> tf.Tensor:
            mean = policy.compute_window_mean(windows, policy.deployed)
            # Clipping could turn a non-finite output into a valid action. LiteRT lacks `is_finite`.
            is_finite = tf.reduce_all(abs(mean) < np.inf, 1, keepdims=True)
            return tf.where(is_finite, task.actions.from_unit(mean), np.nan)

        with tf.device(agent.device):
            bounds = tf.Variable(tf.zeros([4, task.window.size]), trainable=False)
        self._signature = trace_serving_function(compute_action, bounds, task.used_window_columns)
        # A plain module, so that no Keras object or TensorFlow Probability type is saved.
        self._module = tf.Module()
        self._module.bounds = bounds
        # The signature lists its variables in arbitrary order, so use the order of the state.
        captured = {variable.ref() for variable in self._signature.variables}
        self._module.weights = [x for x in tf.nest.flatten(policy.state()) if x.ref() in captured]

    def save(self, path: Path, eval_return: float | None) -> None:
        """Atomically writes the current parameters to the new directory `path`.

        `eval_return` is the policy's mean evaluation return, or None if it was not evaluated.
        """
        with self._agent.use_device():
            description = self._build_description(eval_return)
            self._module.bounds.assign(np.array(PolicySpec(description).valid_range))
        with (
            atomic_io.wrap_write_errors(path, tf.errors.OpError),
            atomic_io.write_atomically(path) as temporary_path,
            _suppress_tensorflow_info_logs(),
        ):
            signatures = {"serving_default": self._signature}
            tf.saved_model.save(self._module, str(temporary_path), signatures)
            description_path = temporary_path / DESCRIPTION_PATH
            description_path.parent.mkdir()
            description_path.write_text(json.dumps(description), encoding="utf-8")
            description_path.with_name("config.gin").write_text(self._config, encoding="utf-8")

    def _build_description(self, eval_return: float | None) -> dict[str, Any]:
        """Returns the contents of `policy.json`."""
        agent, task = self._agent, self._agent.task
        description: dict[str, Any] = {
            "metrpo_tf": metrpo_tf.__version__,
            "env": task.env_id,
            "wrappers": task.wrapper_names,
            "action_repeat": task.action_repeat,
            "iteration": agent.iteration,
            "real_steps": agent.data.step_count,
            "logged_steps": agent.data.logged_step_count,
            "eval_return": eval_return,
            "used_columns": task.columns.tolist(),
            "history": task.window.history,
            "window": task.window.generate_names(task.observation_names, task.action_names),
        }
        for role in "observation", "action":
            lowest, highest = agent.data.ranges[role].tolist()
            description[role] = {
                "space": serialize_space(getattr(task, f"{role}_space")),
                "columns": getattr(task, f"{role}_names"),
                "lowest_seen": lowest,
                "highest_seen": highest,
            }
        has_scale = np.zeros(task.full_observation_size, bool)
        has_scale[task.columns] = task.reading_validator.has_scale
        description["observation"]["has_scale"] = has_scale.tolist()
        description["observation"]["valid_ranges"] = task.column_settings.valid_ranges
        if estimator := agent.data.fit_action_estimator():
            description["initial_action"] = {k: x.tolist() for k, x in estimator._asdict().items()}
        return description


@contextlib.contextmanager
def _suppress_tensorflow_info_logs() -> Iterator[None]:
    """Hides the "Assets written to" message, which a notebook would show at every save."""
    level = (logger := tf.get_logger()).level
    logger.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)
