"""Converts between an environment's spaces and flat float32 vectors."""

from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from metrpo_tf.errors import UserError
from metrpo_tf.tasks.arrays import Array, namespace

MAX_COLUMNS = 4096
CompositeSpace = gym.spaces.Dict | gym.spaces.Tuple


class InvalidObservation(UserError, ValueError):
    """An observation has the wrong structure or shape, or contains an invalid reading."""


class UnsupportedSpace(UserError):
    """An observation or action space is of a kind that the library cannot learn from."""


def get_observation_size(space: gym.Space) -> int:
    """Returns the length of a flattened observation.

    Raises:
        UnsupportedSpace: If `space` has no fixed size, contains an image, or is too large.
    """
    if not space.is_np_flattenable:
        raise UnsupportedSpace(f"The observation space must have a fixed size, but it is {space}.")
    for _, leaf in iterate_leaf_spaces(space):
        if isinstance(leaf, gym.spaces.Box) and leaf.dtype == np.uint8 and len(leaf.shape) > 1:
            raise UnsupportedSpace(f"Images are not supported as observations: {leaf}.")
    if (size := gym.spaces.flatdim(space)) > MAX_COLUMNS:
        raise UnsupportedSpace(
            f"The observation space has {size:,} columns; the limit is {MAX_COLUMNS:,}. "
            "Images are not supported."
        )
    return size


def get_flat_bounds(space: gym.Space) -> np.ndarray:
    """Returns the declared lower and upper bounds `[2, N]` of the flattened columns."""
    box = gym.spaces.flatten_space(space)
    assert isinstance(box, gym.spaces.Box)
    return np.array([box.low, box.high], np.float64)


def list_box_keys(space: gym.Space) -> list[str]:
    """Returns the keys, in column order, of a `Dict` of only `Box` spaces. Otherwise none."""
    entries = space.spaces if isinstance(space, gym.spaces.Dict) else {}
    return [*entries] if all(isinstance(x, gym.spaces.Box) for x in entries.values()) else []


def iterate_subspaces(space: CompositeSpace) -> Iterable[tuple[str | int, gym.Space]]:
    """Returns the key or index of each direct subspace, with the subspace."""
    return space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space)


def iterate_leaf_spaces(space: gym.Space, name: str = "") -> Iterator[tuple[str, gym.Space]]:
    """Yields the dotted name and the space of each leaf of a nested space, in column order."""
    if isinstance(space, CompositeSpace):
        for key, subspace in iterate_subspaces(space):
            yield from iterate_leaf_spaces(subspace, f"{name}.{key}")
    else:
        yield name, space


def iterate_leaves(
    space: gym.Space, value: Any, name: str = "observation"
) -> Iterator[tuple[str, gym.Space, Any]]:
    """Yields the dotted name, space and value of each leaf of a nested value, in column order."""
    if not isinstance(space, CompositeSpace):
        yield name, space, value
        return
    for key, subspace in iterate_subspaces(space):
        try:
            entry = value[key]
        except (LookupError, TypeError) as error:
            raise InvalidObservation(f"The {name} has no entry {key!r}.") from error
        yield from iterate_leaves(subspace, entry, f"{name}.{key}")


def matches_shape(value: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Returns whether `value` has `shape`, ignoring axes of size 1."""
    return value.squeeze().shape == tuple(size for size in shape if size != 1)


def flatten_observation(
    space: gym.Space, observation: object, dtype: type = np.float32, is_single: bool = False
) -> np.ndarray:
    """Returns a flat copy `[..., N]` of one observation, or of a batch of shape `[...]`.

    The columns are those of `gymnasium.spaces.flatten`, but `Box` values are not rounded to the
    space's dtype. If `is_single` is True, leading axes of size 1 are not treated as batch axes.
    """
    parts = []
    for name, leaf, value in iterate_leaves(space, observation):
        if (shape := leaf.shape) is None:  # Text and OneOf are not batched.
            parts.append(np.asarray(gym.spaces.flatten(leaf, value)))
            continue
        value = np.asarray(value)
        is_misshapen = value.shape[max(value.ndim - len(shape), 0) :] != shape
        if (is_single or is_misshapen) and matches_shape(value, shape):
            value = value.reshape(shape)
        batch_shape = value.shape[: value.ndim - len(shape)]
        if value.shape != batch_shape + shape:
            raise InvalidObservation(
                f"Expected {name} of shape {shape} or a batch, not {value.shape}."
            )
        if not isinstance(leaf, gym.spaces.Box):
            samples = value.astype(leaf.dtype).reshape(-1, *shape)
            value = np.array([gym.spaces.flatten(leaf, sample) for sample in samples])
        parts.append(value.reshape(*batch_shape, gym.spaces.flatdim(leaf)))
    with np.errstate(over="ignore"):  # Overflow gives infinity, which is later rejected.
        return np.concatenate(parts, -1, dtype=dtype, casting="unsafe")


class ActionSpec:
    """Converts flat actions between the unit scale, [-1, 1], and the environment's units."""

    def __init__(self, space: gym.Space) -> None:
        if not isinstance(space, gym.spaces.Box) or not np.issubdtype(space.dtype, np.floating):
            raise UnsupportedSpace(f"Actions must be continuous (a Box of floats), not {space}.")
        if not space.is_bounded():
            raise UnsupportedSpace(f"The action space must have finite bounds, but it is {space}.")
        self.space = space
        low, high = space.low.ravel(), space.high.ravel()
        # Rounded inwards, since the nearest float32 may lie outside a float64 bound.
        low32, high32 = low.astype(np.float32), high.astype(np.float32)
        self.low = np.where(low32 < low, np.nextafter(low32, high32), low32)
        self.high = np.where(high32 > high, np.nextafter(high32, low32), high32)
        self.middle = self.low / 2 + self.high / 2
        self._half_range = self.high / 2 - self.low / 2

    def from_unit(self, action: Array) -> Array:
        """Converts unit-scale actions `[..., A]` to environment units, clipped to the bounds."""
        return namespace(action).clip(self.middle + self._half_range * action, self.low, self.high)

    def clip_unit(self, action: Array) -> Array:
        """Clips unit-scale actions `[..., A]` to [-1, 1]."""
        return namespace(action).clip(action, -1.0, 1.0)

    def to_unit(self, action: np.ndarray) -> np.ndarray:
        """Converts actions `[..., A]` from environment units to the unit scale. Does not clip."""
        return self.scale_difference(action - self.middle)

    def scale_difference(self, change: np.ndarray) -> np.ndarray:
        """Converts action differences `[..., A]` from environment units to the unit scale."""
        return change / np.where(self._half_range > 0, self._half_range, 1)

    def mark_out_of_bounds(self, action: np.ndarray) -> np.ndarray:
        """Returns a mask of the actions `[..., A]` that exceed a bound by more than rounding."""
        return ~(abs(action - self.middle) <= 1.002 * self._half_range)

    def to_environment(self, action: np.ndarray) -> np.ndarray:
        """Returns a copy of one action `[A]`, with the shape and dtype of the action space."""
        return action.astype(self.space.dtype).reshape(self.space.shape)
