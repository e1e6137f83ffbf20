"""Checks that an environment returns what its spaces and Gymnasium's API declare."""

from collections.abc import Sequence

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from metrpo_tf.console import logger
from metrpo_tf.tasks.spaces import (
    UnsupportedSpace,
    flatten_observation,
    iterate_leaves,
    matches_shape,
)

CHECKED_OBSERVATIONS = 100
_OLD_API_HINT = "The old Gym API is not supported"
# Beyond these magnitudes, an action bound is treated as a placeholder for infinity.
_PLACEHOLDER_BOUND, _SYMMETRIC_PLACEHOLDER_BOUND = 1e12, 1e8
# A column whose magnitude exceeds `_LARGE_OFFSET` must span `_MIN_LEVELS` float32 increments.
_LARGE_OFFSET, _MIN_LEVELS = 1e4, 100


class ConformanceError(Exception):
    """The environment violated its declared interface. Callers prefix the message with its id."""


def check_action_bounds(space: spaces.Box, env_id: str) -> None:
    """Rejects placeholder bounds, because exploration and the policy span the whole range."""
    magnitude = np.maximum(abs(space.low), abs(space.high)).astype(np.float64)
    limit = np.where(space.low == -space.high, _SYMMETRIC_PLACEHOLDER_BOUND, _PLACEHOLDER_BOUND)
    if (magnitude >= limit).any() or (space.low == space.high).all():
        raise UnsupportedSpace(
            f"The action space of {env_id}, {space}, has placeholder bounds. Declare the "
            "actuators' real bounds. If these bounds are correct, add the RescaleAction wrapper."
        )


def reset_environment(env: gym.Env, seed: int) -> object:
    """Resets `env`, and returns the first observation."""
    result = env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict | None)):
        raise ConformanceError(f"did not return (observation, info) from reset(). {_OLD_API_HINT}")
    return result[0]


def step_environment(env: gym.Env, action: np.ndarray) -> tuple[object, float, bool, bool]:
    """Returns the observation, the reward, and whether the episode terminated or was truncated."""
    try:
        observation, reward, terminated, truncated, _ = env.step(action)
    except ValueError as error:  # A wrapper may be the first to unpack the result.
        if "(expected 5, got 4)" not in str(error):
            raise
        raise ConformanceError(
            "returned four values from step(), which must return five: (observation, reward, "
            f"terminated, truncated, info). {_OLD_API_HINT}"
        ) from error
    return observation, convert_reward(reward), bool(terminated), bool(truncated)


def convert_reward(reward: object) -> float:
    """Returns an environment's reward, which may be an array of size 1, as a float."""
    if np.asarray(reward).size != 1:
        raise ConformanceError(f"returned {reward!r} as its reward, which must be a scalar")
    return float(np.asarray(reward).item())


class ObservationChecker:
    """Checks the first `CHECKED_OBSERVATIONS` observations of a process against their space.

    Args:
        space: The observation space.
        env_id: The environment's name, for warnings.
        used_columns: The indices `[F]` of the flattened columns that are used for learning.
        labels: The label of each used column, for error messages.
    """

    def __init__(
        self, space: gym.Space, env_id: str, used_columns: np.ndarray, labels: Sequence[str]
    ) -> None:
        self._space, self._env_id = space, env_id
        self._used_columns, self._labels = used_columns, labels
        self._rows: list[np.ndarray] = []
        self._has_warned = self.should_check_precision = False

    def check(self, observation: object) -> None:
        """Raises `ConformanceError` if `observation` does not match the observation space."""
        if len(self._rows) == CHECKED_OBSERVATIONS:
            return
        for name, space, value in iterate_leaves(self._space, observation):
            if space.shape is not None:  # Text and OneOf have no shape.
                self._check_leaf(name, space, np.asarray(value))
        self._rows.append(flatten_observation(self._space, observation, np.float64, True))
        if len(self._rows) == CHECKED_OBSERVATIONS and self.should_check_precision:
            _check_precision(np.array(self._rows)[:, self._used_columns], self._labels)

    def _check_leaf(self, name: str, space: gym.Space, value: np.ndarray) -> None:
        if not matches_shape(value, shape := space.shape or ()):
            raise ConformanceError(
                f"returned {name} with shape {value.shape}, but its space declares {shape}"
            )
        value = value.reshape(shape)
        if space.dtype is None or not np.isfinite(numbers := value.real.astype(np.float64)).all():
            return
        if np.iscomplexobj(value) or space.dtype.kind != "f" and (numbers % 1).any():
            raise ConformanceError(f"returned {value} in {name}, whose dtype is {space.dtype}")
        if not isinstance(space, spaces.Box):
            if not space.contains(value.astype(space.dtype)):
                raise ConformanceError(f"returned {value} in {name}, which is not in {space}")
            return
        tolerance = 1e-6 * abs(numbers)  # For the bounds' rounding to float32.
        is_outside = (numbers + tolerance < space.low) | (numbers - tolerance > space.high)
        if is_outside.any() and not self._has_warned:
            self._has_warned, index = True, int(is_outside.argmax())
            logger.warning(
                f"{self._env_id} returned {numbers.flat[index]:g} in {name}[{index}], outside the "
                f"declared bounds {space.low.flat[index]:g} to {space.high.flat[index]:g}. "
                "Readings are used unchanged, and are not clipped."
            )


def _check_precision(rows: np.ndarray, labels: Sequence[str]) -> None:
    """Rejects a column of float64 readings `[B, F]` whose variation is lost in float32."""
    magnitude, variation = abs(rows).max(0), np.ptp(rows, axis=0)
    with np.errstate(over="ignore", invalid="ignore"):
        resolution = np.spacing(magnitude.astype(np.float32))
        is_rounded = (rows.astype(np.float32) != rows).any(0)
    varies = variation > 1e-12 * magnitude  # By more than float64 rounding error.
    is_coarse = (magnitude > _LARGE_OFFSET) & (variation < _MIN_LEVELS * resolution)
    if (loses_precision := is_coarse & varies & is_rounded).any():
        index = int(loses_precision.argmax())
        raise ConformanceError(
            f"has varied by {variation[index]:.3g} around {magnitude[index]:.6g} in "
            f"{labels[index]}, where float32 has a resolution of only {resolution[index]:.3g}. "
            "Subtract the offset in the environment, or omit the column from Task.columns"
        )
