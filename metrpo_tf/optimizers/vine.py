"""The vine advantage estimator: Schulman et al. (2015), arXiv 1502.05477, section 5.2."""

from typing import Annotated

import numpy as np
import tensorflow as tf
from annotated_types import Interval

from metrpo_tf.optimizers.rollout_batch import RolloutBatch
from metrpo_tf.optimizers.single_path import SinglePath
from metrpo_tf.protocols import InitialStateSampler
from metrpo_tf.randomness import fold_in, sample_normal, sample_uniform
from metrpo_tf.rollouts.generator import Imagination, Rollouts
from metrpo_tf.settings import configurable


@configurable
class Vine(SinglePath):
    """Vine advantage estimator: it branches each rollout at a random step, and compares branches.

    The branches of a trunk rollout differ in the action at the branch point, and use common random
    numbers before and after it. The other steps have zero advantage, but count in the KL
    divergence. `SinglePath`'s settings apply too. `SinglePath.steps` counts the steps of the
    branches, and not those of the trunks.

    Args:
        branches: Number of actions sampled at each branch point.
    """

    def __init__(
        self,
        imagination: Imagination,
        state_sampler: InitialStateSampler,
        rng: np.random.Generator,
        *,
        branches: Annotated[int, Interval(ge=2, le=1000)] = 4,
    ) -> None:
        super().__init__(imagination, state_sampler, rng, branches, twins=False, pathwise=0.0)

    def generate_rollouts(self, seed: tf.Tensor) -> RolloutBatch:
        """Also subtracts from each advantage the mean of the trunk's other branches."""
        batch = super().generate_rollouts(seed)
        shape = self.imagination.horizon, self.rollouts_per_state, self._state_count
        weight = tf.reshape(batch.rollouts.alive[:-1], shape)
        advantage = tf.math.multiply_no_nan(tf.reshape(batch.advantage, shape), weight)
        other_count = tf.reduce_sum(weight, 1, keepdims=True) - 1
        other_sum = tf.reduce_sum(advantage, 1, keepdims=True) - advantage
        other_mean = tf.math.divide_no_nan(other_sum, other_count)
        advantage = tf.where((weight > 0) & (other_count > 0), advantage - other_mean, 0.0)
        return batch._replace(advantage=tf.reshape(advantage, batch.advantage.shape))

    def _unroll_policy(self, states: tf.Tensor, seed: tf.Tensor) -> tuple[Rollouts, tf.Tensor]:
        trunk_length = tf.reduce_sum(self.imagination.generate_rollouts(states, seed).alive[:-1], 0)
        branch_time = trunk_length * sample_uniform([self._state_count], fold_in(seed, 0), 0.0, 1.0)
        branch_mask = tf.one_hot(tf.cast(branch_time, tf.int32), self.imagination.horizon, axis=0)

        noise_mask = tf.tile(branch_mask[None, ..., None], [self.rollouts_per_state, 1, 1, 1])
        shape = [self.rollouts_per_state, 1, self._state_count, self._world_model.spec.action_size]
        noise = noise_mask * sample_normal(shape, fold_in(seed, 1))
        branches = self.imagination.generate_noise_variants(states, seed, 1 - noise_mask, noise)
        # A branch point is sampled from all steps of its trunk, so its weight is their count.
        return branches, tf.tile(branch_mask * trunk_length, [1, self.rollouts_per_state])
