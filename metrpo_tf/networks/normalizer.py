"""Normalisation by running means and standard deviations."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf


class Normalizer:
    """Shifts and scales each column by the mean and standard deviation of all rows seen.

    If `std_floor` is 0, a constant column normalises to 0 and denormalises to its mean, so the
    result does not depend on the column's units. A masked column behaves in the same way. Before
    the first update, the transform is the identity on unmasked columns.
    """

    def __init__(self, width: int, std_floor: float = 0.0) -> None:
        self._std_floor = std_floor
        self._count = tf.Variable(0.0, dtype=tf.float64, trainable=False)
        self._mean = tf.Variable(np.zeros(width), trainable=False)
        self._variance = tf.Variable(np.ones(width), trainable=False)
        self._column_mask = tf.Variable(tf.ones([width]), trainable=False)

    @property
    def rows_seen(self) -> int:
        return int(self._count)

    @property
    def mean(self) -> tf.Tensor:
        """The mean `[width]` of each column."""
        return tf.cast(self._mean, tf.float32)

    @property
    def std(self) -> tf.Tensor:
        """The standard deviation `[width]`: at least `std_floor`, but 0 for masked columns."""
        std = tf.cast(tf.sqrt(self._variance), tf.float32)
        return self._column_mask * tf.maximum(std, self._std_floor)

    def update(self, rows: tf.Tensor | np.ndarray, masked_columns: Sequence[int] = ()) -> None:
        """Merges the moments of `rows` `[B, width]` into the statistics, and sets the mask."""
        self.mask_columns(masked_columns)
        rows = np.asarray(rows, np.float64)
        count = self._count.numpy() + len(rows)
        weight = len(rows) / count
        shift = rows.mean(0) - self._mean.numpy()
        within_variance = (1 - weight) * self._variance.numpy() + weight * rows.var(0)
        self._variance.assign(within_variance + weight * (1 - weight) * shift**2)
        self._mean.assign_add(weight * shift)
        self._count.assign(count)

    def mask_columns(self, columns: Sequence[int]) -> None:
        """Masks the columns with these indices, and unmasks all others."""
        is_visible = np.isin(range(self._column_mask.shape[0]), columns, invert=True)
        self._column_mask.assign(is_visible.astype(np.float32))

    def normalize(self, values: tf.Tensor) -> tf.Tensor:
        """Converts values `[..., width]` to z-scores."""
        return (values - self.mean) * tf.math.reciprocal_no_nan(self.std)

    def denormalize(self, z_scores: tf.Tensor) -> tf.Tensor:
        """Converts z-scores `[..., width]` back to the original units."""
        return self.mean + self.std * z_scores

    def state(self) -> dict[str, tf.Variable]:
        return {
            "count": self._count,
            "mean": self._mean,
            "variance": self._variance,
            "column_mask": self._column_mask,
        }
