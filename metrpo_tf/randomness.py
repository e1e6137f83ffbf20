"""Random streams derived from the run's seed and an index, so no RNG state is checkpointed."""

import enum
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

# Explicit, because the automatically selected algorithm compiles to much slower CPU code.
_ALGORITHM = "philox"


class Stream(enum.IntEnum):
    """The purpose of a random stream. Changing a value changes the random draws of every run."""

    WEIGHTS = 0
    EPISODE = 1
    EVALUATION = 2  # Real evaluation episodes during training.
    RESETS = 3  # Initial states for model rollouts.
    FITTING = 4
    IMPROVEMENT = 5
    VALIDATION = 6  # Model rollouts that score a policy.
    STANDALONE_EVALUATION = 7  # The episodes of `metrpo evaluate`.
    CRITIC = 8
    TERMINATION = 9
    TRIAL = 10
    REWARD = 11


def create_generator(seed: int, stream: Stream, index: int = 0) -> np.random.Generator:
    """Returns the generator of `stream` for the episode or iteration `index`."""
    return np.random.default_rng([seed, stream, index])


def draw_integer_seed(rng: np.random.Generator) -> int:
    """Returns a seed for an environment's reset or a Keras initialiser."""
    return int(rng.integers(2**31 - 1))


def draw_graph_seed(rng: np.random.Generator) -> tf.Tensor:
    """Returns a seed `[2]` for TensorFlow's stateless random operations."""
    return tf.constant(rng.integers(2**31 - 1, size=2, dtype=np.int32))


def split_seed(seed: tf.Tensor, count: int) -> list[tf.Tensor]:
    """Derives `count` independent seeds `[2]` from `seed`."""
    return tf.unstack(tf.random.split(seed, count, _ALGORITHM))


def fold_in(seed: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    """Derives the seed `[2]` of loop iteration `index` from `seed`."""
    return tf.random.fold_in(seed, index, _ALGORITHM)


def sample_normal(shape: Sequence[int], seed: tf.Tensor) -> tf.Tensor:
    """Samples the standard normal distribution."""
    return tf.random.stateless_normal(shape, seed, alg=_ALGORITHM)


def sample_uniform(shape: Sequence[int], seed: tf.Tensor, low: float, high: float) -> tf.Tensor:
    """Samples floats uniformly from [low, high)."""
    return tf.random.stateless_uniform(shape, seed, low, high, alg=_ALGORITHM)


def sample_integers(shape: Sequence[int], seed: tf.Tensor, high: int | tf.Tensor) -> tf.Tensor:
    """Samples int32 values uniformly from [0, high)."""
    return tf.random.stateless_uniform(shape, seed, 0, high, tf.int32, alg=_ALGORITHM)
