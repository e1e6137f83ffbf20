"""Advantage estimation on real episodes, for model-free learning."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from metrpo_tf.data.dataset import Dataset
from metrpo_tf.data.transitions import Transitions, compute_continuation_mask
from metrpo_tf.optimizers.advantages import Samples, compute_discounted_sums
from metrpo_tf.optimizers.critic import Critic
from metrpo_tf.optimizers.masking import standardize
from metrpo_tf.policy import Policy
from metrpo_tf.randomness import sample_uniform, split_seed
from metrpo_tf.settings import Fraction, configurable
from metrpo_tf.tasks.spec import TaskSpec


@configurable
class RealPath:
    """On-policy advantage estimator: GAE on the real transitions of the newest collection.

    The transitions form one sequence. A critic bootstraps the return of a truncated episode.

    Args:
        discount: Discount factor (gamma).
        gae_lambda: GAE lambda. 1 gives Monte Carlo returns; a smaller value relies more on the
            critic.
    """

    def __init__(
        self,
        task: TaskSpec,
        data: Dataset,
        policy: Policy,
        batch_size: int,
        rng: np.random.Generator,
        *,
        discount: Fraction = 0.99,
        gae_lambda: Fraction = 0.95,
    ) -> None:
        """`batch_size` is the maximum size of a collection. A smaller one is padded and masked."""
        self._data, self._policy, self._batch_size = data, policy, batch_size
        self._discount, self._gae_lambda = discount, gae_lambda
        self._low, self._high = map(task.actions.to_unit, (task.actions.low, task.actions.high))
        self.critic = Critic(task, rng)
        # The number of newest training rows that the current policy collected.
        self.on_policy_row_count = tf.Variable(0, dtype=tf.int64, trainable=False)

    def sample(self, seed: tf.Tensor) -> tuple[Samples, tf.Tensor]:
        """Returns the on-policy batch and its mean episode return. Then refits the critic."""
        action_seed, critic_seed = split_seed(seed, 2)
        buffer, ages = self._data.training, tf.range(self._batch_size - 1, -1, -1, tf.int64)
        row_count = tf.minimum(self.on_policy_row_count, tf.cast(buffer.size, tf.int64))
        rows = buffer.read(tf.minimum(ages, row_count - 1))
        weight = tf.cast(ages < row_count, tf.float32)

        continues = compute_continuation_mask(rows)
        states = tf.stack([rows.observation, rows.next_observation])
        value, next_value = tf.unstack(self.critic.compute_values(states))
        td_error = rows.reward + self._discount * (1 - rows.terminated) * next_value - value
        advantage = compute_discounted_sums(td_error, self._discount * self._gae_lambda * continues)
        value_target = value + advantage
        self.critic.fit(rows.observation[None], value_target[None], weight[None], critic_seed)

        action = self._resample_clipped_actions(rows, action_seed)
        samples = Samples(rows.observation, action, standardize(advantage, weight), weight)
        episode_count = tf.reduce_sum((1 - continues) * weight)
        return samples, tf.reduce_sum(rows.reward * weight) / episode_count

    def update_normalizers(self, rows: Transitions, masked_columns: Sequence[int] = ()) -> None:
        self.critic.update_normalizers(rows, masked_columns)

    def state(self) -> dict[str, object]:
        return {"critic": self.critic.state()}

    def _resample_clipped_actions(self, rows: Transitions, seed: tf.Tensor) -> tf.Tensor:
        """Returns actions `[B, A]`, with each clipped one resampled from the tail beyond its bound.

        The likelihood needs the unclipped action, but only the clipped one is stored. The
        environment also received only the clipped one, so given the episode, the new sample has
        the same distribution as the original.
        """
        distribution = self._policy(rows.observation)
        mean, std = distribution.mean(), distribution.stddev()
        side = tf.cast(rows.action >= self._high, tf.float32)
        side -= tf.cast(rows.action <= self._low, tf.float32)
        bound_z_score = side * (rows.action - mean) / std
        tail_mass = tf.math.erfc(bound_z_score / np.sqrt(2)) / 2
        probability = tail_mass * sample_uniform(tail_mass.shape, seed, 0.0, 1.0)
        z_score = tf.math.ndtri(tf.clip_by_value(probability, 1e-30, 1 - 1e-7))
        return tf.where(side == 0, rows.action, mean - side * std * z_score)
