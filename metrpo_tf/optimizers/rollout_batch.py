"""One policy update's model rollouts, with their advantages."""

from typing import NamedTuple

import tensorflow as tf

from metrpo_tf.optimizers.advantages import Samples
from metrpo_tf.optimizers.masking import weighted_mean
from metrpo_tf.rollouts.generator import Rollouts


class RolloutBatch(NamedTuple):
    rollouts: Rollouts  # `alive` is 0 at all steps of a diverged rollout.
    seed: tf.Tensor  # The seed that generated the rollouts.
    advantage: tf.Tensor  # [T, B]
    discount: tf.Tensor | float
    bootstrap_weight: tf.Tensor  # [B], in [0, 1]: the weight of the final state's predicted value
    block_count: int  # The rollouts are this many blocks, each of which used `seed`.

    def to_samples(self, advantage: tf.Tensor) -> Samples:
        """Flattens all steps into one batch `[T * B]`, with the given `advantage` `[T, B]`."""
        weight = self.rollouts.alive[:-1]
        # A masked row may overflow, and 0 * inf would make every gradient NaN.
        observation = tf.math.multiply_no_nan(self.rollouts.observation[:-1], weight[..., None])
        action = tf.math.multiply_no_nan(self.rollouts.action, weight[..., None])
        fields = observation, action, advantage, weight
        return Samples(*(tf.reshape(x, [-1, *x.shape[2:]]) for x in fields))

    def compute_mean_return(self) -> tf.Tensor:
        """Returns the mean undiscounted return of the rollouts that did not diverge."""
        return weighted_mean(tf.reduce_sum(self.rollouts.reward, 0), self.rollouts.alive[0])
