"""The neural value function, which bootstraps the returns of short rollouts."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from metrpo_tf.data.transitions import Transitions
from metrpo_tf.descent import Descent
from metrpo_tf.networks.mlp import Network, build_mlp
from metrpo_tf.optimizers.masking import weighted_mean, weighted_std
from metrpo_tf.randomness import sample_integers
from metrpo_tf.settings import Count, Positive, RowCount, Widths, check_size, configurable
from metrpo_tf.tasks.spec import TaskSpec


@configurable
class Critic:
    """State-value network: a ReLU MLP with normalised targets, so rewards may have any unit.

    An update of the target normalisation preserves the predicted values. This is PopArt: van
    Hasselt et al. (2016), arXiv 1602.07714.

    Args:
        hidden: Hidden layer widths of the value network.
        steps: Number of Adam steps per policy update.
        batch_size: Minibatch size, in rollout states.
        learning_rate: Adam learning rate at the start of each fit. It decays linearly to zero.
    """

    def __init__(
        self,
        task: TaskSpec,
        rng: np.random.Generator,
        *,
        hidden: Widths = (128, 128),
        steps: Count = 32,
        batch_size: RowCount = 256,
        learning_rate: Positive = 3e-3,
    ) -> None:
        check_size("Critic.batch_size and Critic.hidden", batch_size, max(hidden, default=1))
        self._steps, self._batch_size = steps, batch_size
        layers = build_mlp([task.observation_size, *hidden, 1], "relu", rng, 0.1, use_rms_norm=True)
        self._network = Network(task.observation_size, layers)
        self._descent = Descent(self._network.layers.trainable_weights, learning_rate)
        self._mean = tf.Variable(0.0, trainable=False)
        self._std = tf.Variable(0.0, trainable=False)

    def compute_values(self, observation: tf.Tensor) -> tf.Tensor:
        """Returns values `[T + 1, B]` of states `[T + 1, B, O]`."""
        outputs = self._network(tf.reshape(observation, [-1, observation.shape[-1]]))
        return self._mean + self._std * tf.reshape(outputs, observation.shape[:-1])

    def fit(
        self, observation: tf.Tensor, target: tf.Tensor, weight: tf.Tensor, seed: tf.Tensor
    ) -> None:
        """Trains on `target` `[T, B]` at states `[T, B, O]`, where `weight` `[T, B]` is 1."""
        self._update_target_scale(target, weight)
        normalized_target = tf.math.divide_no_nan(target - self._mean, self._std)
        table = tf.concat([observation, normalized_target[..., None], weight[..., None]], -1)
        table = tf.math.multiply_no_nan(table, weight[..., None])
        table = tf.reshape(table, [-1, table.shape[-1]])

        def compute_loss(seed: tf.Tensor) -> tf.Tensor:
            rows = tf.gather(table, sample_integers([self._batch_size], seed, table.shape[0]))
            error = self._network(rows[:, :-2])[:, 0] - rows[:, -2]
            return tf.reduce_mean(tf.square(error) * rows[:, -1])

        self._descent.run(compute_loss, self._steps, seed, anneal=True)

    def update_normalizers(self, rows: Transitions, masked_columns: Sequence[int] = ()) -> None:
        self._network.normalizer.update(rows.observation, masked_columns)

    def state(self) -> dict[str, object]:
        return {
            "network": self._network.state(),
            "adam": self._descent.state(),
            "mean": self._mean,
            "std": self._std,
        }

    def _update_target_scale(self, target: tf.Tensor, weight: tf.Tensor) -> None:
        """Sets the targets' mean and std, and adjusts the output layer to preserve the values."""
        mean, std = weighted_mean(target, weight), weighted_std(target, weight)
        # Nearly constant targets must not make the output layer's weights explode.
        std = tf.maximum(std, tf.maximum(0.01 * abs(mean), 0.5 * self._std))
        *_, kernel, bias = self._network.weights
        # Before the first fit there are no values to preserve.
        ratio = tf.where(self._std > 0, self._std / std, 1.0)
        shift = tf.where(self._std > 0, (self._mean - mean) / std, 0.0)
        kernel.assign(kernel * ratio)
        bias.assign(bias * ratio + shift)
        self._mean.assign(mean)
        self._std.assign(std)
