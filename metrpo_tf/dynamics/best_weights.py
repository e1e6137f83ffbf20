"""Tracks the weights with the lowest validation loss, separately for each ensemble member."""

import numpy as np
import tensorflow as tf

from metrpo_tf.data.transitions import ReplayBuffer
from metrpo_tf.device import compiled
from metrpo_tf.protocols import DynamicsEnsemble


class BestWeights:
    """A copy of each member's best weights. `losses` `[K]` holds their validation losses."""

    def __init__(self, ensemble: DynamicsEnsemble, batch_size: int) -> None:
        self._ensemble, self._batch_size = ensemble, batch_size
        self._weights = [weight.value for weight in ensemble.trainable_weights]
        self._best_weights = [tf.Variable(weight, trainable=False) for weight in self._weights]

    def start_tracking(self, validation_set: ReplayBuffer) -> None:
        """Saves the current weights as the best ones, with their losses on `validation_set`."""
        self._validation_set = validation_set
        self.losses = self.compute_losses(validation_set).numpy()
        self._save_weights(tf.fill([self._ensemble.members], True))

    def update_best(self) -> bool:
        """Saves the weights of each member whose loss decreased. Returns whether any did."""
        losses = self.compute_losses(self._validation_set).numpy()
        if (has_improved := losses < self.losses).any():
            self._save_weights(tf.constant(has_improved))
            self.losses = np.where(has_improved, losses, self.losses)
        return bool(has_improved.any())

    def restore_best(self) -> None:
        for weight, best_weight in zip(self._weights, self._best_weights, strict=True):
            weight.assign(best_weight)

    @compiled
    def compute_losses(self, buffer: ReplayBuffer) -> tf.Tensor:
        """Returns each member's mean validation loss `[K]` over all rows of `buffer`."""
        members, size, batch_size = self._ensemble.members, buffer.size, self._batch_size

        def add_batch(start: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            ages = start + tf.tile(tf.range(batch_size)[None], [members, 1])
            batch = buffer.read(tf.minimum(ages, size - 1))
            losses = self._ensemble.compute_validation_losses(batch)
            return start + batch_size, total + tf.reduce_sum(tf.where(ages < size, losses, 0.0), 1)

        _, total = tf.while_loop(lambda start, _: start < size, add_batch, (0, tf.zeros([members])))
        return total / tf.cast(size, tf.float32)

    @compiled
    def _save_weights(self, member_mask: tf.Tensor) -> None:
        for weight, best_weight in zip(self._weights, self._best_weights, strict=True):
            mask = tf.reshape(member_mask, [-1] + [1] * (weight.shape.rank - 1))
            best_weight.assign(tf.where(mask, weight, best_weight))
