"""Checks a task's reward and termination functions against real steps."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from metrpo_tf.data.outliers import mark_outlier_steps
from metrpo_tf.data.transitions import Transitions, concatenate_steps, split_by_episode
from metrpo_tf.errors import UserError
from metrpo_tf.tasks.task import Task

_REWARD_TOLERANCE = 0.01  # As a fraction of the standard deviation of the rewards.
_ROUNDING_ERROR = 1e-6  # Relative.


class FunctionMismatch(NamedTuple):
    """A disagreement between a task's function and the real steps."""

    name: str  # "reward" or "termination".
    mismatch_mask: np.ndarray  # [B], True for each step that disagrees.
    example: str  # Describes the first such step.


def check_functions(task: Task, episodes: Sequence[Transitions]) -> None:
    """Raises `UserError` if `Task.reward` or `Task.termination` disagrees with `episodes`."""
    if mismatch := find_mismatch(task, concatenate_steps(episodes)):
        name, mismatch_mask, example = mismatch
        masks = split_by_episode(episodes, mismatch_mask)
        episode_index = next(index for index, mask in enumerate(masks) if mask.any())
        raise UserError(
            f"The {name} function disagrees with {task.env_id} on {mismatch_mask.sum()} of the "
            f"first {len(mismatch_mask)} steps. At step {masks[episode_index].argmax() + 1} of "
            f"episode {episode_index}, {example}\nCorrect or remove the function and resume: these "
            "steps will be reused. If the recorded steps are wrong, start a new run."
        )


def find_mismatch(task: Task, rows: Transitions) -> FunctionMismatch | None:
    """Compares the task's functions with the rewards and terminations of real steps `[B]`.

    Returns the first function's mismatch, or None if both agree. Steps with outliers are ignored.
    """
    if not (is_valid := ~mark_outlier_steps(task, rows).any(1)).any():
        return None
    before, after = map(task.select_columns, (rows.observation, rows.next_observation))
    reward_tolerance = _REWARD_TOLERANCE * rows.reward[is_valid].std()
    reward_tolerance += 100 * _ROUNDING_ERROR * abs(rows.reward)
    checks = [
        ("reward", task.reward, rows.reward, reward_tolerance),
        ("termination", task.termination, rows.terminated, 0.0),
    ]
    for name, function, expected, tolerance in checks:
        if function is None:
            continue
        # Observations were rounded to float32, which can move a value across a threshold.
        scales = 1, 1 - _ROUNDING_ERROR, 1 + _ROUNDING_ERROR
        outputs = [apply_function(function, x * before, rows.action, x * after) for x in scales]
        mismatch_mask = is_valid & ~(abs(np.stack(outputs) - expected) <= tolerance).any(0)
        if mismatch_mask.any():
            row, to_text = (
                int(mismatch_mask.argmax()),
                "{:.6g}".format if name == "reward" else bool,
            )
            example = (
                f"it returns {to_text(outputs[0][row])} instead of {to_text(expected[row])}:\n"
                f"  observation {before[row]}\n  action {rows.action[row]}\n"
                f"  next observation {after[row]}"
            )
            return FunctionMismatch(name, mismatch_mask, example)
    return None


def apply_function(function: Callable[..., tf.Tensor], *transitions: np.ndarray) -> np.ndarray:
    """Returns `function(observations, actions, next_observations)` `[B]`, called on tensors."""
    return np.asarray(function(*map(tf.constant, transitions)), np.float32)
