"""Initial-state samplers for model rollouts."""

from typing import Annotated

import numpy as np
import tensorflow as tf
from annotated_types import Interval

from metrpo_tf.collection import driver
from metrpo_tf.data.dataset import Dataset
from metrpo_tf.data.outliers import OBSERVATION_FACTOR, mark_outliers
from metrpo_tf.data.transitions import RingBuffer
from metrpo_tf.randomness import draw_integer_seed, sample_integers, split_seed
from metrpo_tf.settings import Fraction, configurable
from metrpo_tf.tasks.task import Task


@configurable
class ResetStarts:
    """Initial-state sampler that draws from a pool of the environment's reset states.

    Args:
        fresh_resets: Reset pool size: the number of environment resets made before training. If it
            is 0, or if the task has external columns or no environment, the pool holds the initial
            states of the episodes so far.
    """

    def __init__(
        self,
        task: Task,
        data: Dataset,
        rng: np.random.Generator,
        *,
        fresh_resets: Annotated[int, Interval(ge=0, le=10**5)] = 0,
    ) -> None:
        self._pool = data.episode_starts
        if fresh_resets and task.has_env and not data.external_buffer:
            seeds = [draw_integer_seed(rng) for _ in range(fresh_resets)]
            self._pool = RingBuffer(task.observation_size, fresh_resets)
            states = task.select_state_columns(driver.collect_initial_windows(task, seeds))
            self._pool.add(states[~mark_outliers(states, OBSERVATION_FACTOR).any(1)])

    def sample(self, count: int, seed: tf.Tensor) -> tf.Tensor:
        """Samples initial states `[count, O]` for policy optimisation."""
        return self.sample_resets(count, seed)

    def sample_resets(self, count: int, seed: tf.Tensor) -> tf.Tensor:
        """Returns a stratified sample `[count, O]`: the whole pool, if `count` equals its size."""
        offsets = tf.cast(sample_integers([count], seed, self._pool.size), tf.int64)
        size = tf.cast(self._pool.size, tf.int64)
        return self._pool.read((tf.range(count, dtype=tf.int64) * size + offsets) // count)


@configurable
class BranchStarts(ResetStarts):
    """Initial-state sampler for branched rollouts, which start in any state of a real episode.

    Short rollouts then cover all stages of a long task.

    Args:
        reset_share: Reset fraction: the fraction of initial states that are taken from the reset
            pool instead.
    """

    def __init__(
        self, task: Task, data: Dataset, rng: np.random.Generator, *, reset_share: Fraction = 0.1
    ) -> None:
        super().__init__(task, data, rng)
        self._data, self._reset_fraction = data, reset_share

    def sample(self, count: int, seed: tf.Tensor) -> tf.Tensor:
        """Samples initial states `[count, O]` from the reset pool and the training set."""
        reset_count = round(self._reset_fraction * count)
        reset_seed, branch_seed = split_seed(seed, 2)
        rows = self._data.training.sample([count - reset_count], branch_seed)
        return tf.concat([self.sample_resets(reset_count, reset_seed), rows.observation], 0)
