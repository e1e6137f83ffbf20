"""Masked statistics. `weight` is 1 for a valid step, and 0 for a masked one."""

import tensorflow as tf


def weighted_mean(values: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    """Returns the mean of the unmasked `values`, or 0 if all are masked."""
    total = tf.reduce_sum(tf.math.multiply_no_nan(values, weight))
    return tf.math.divide_no_nan(total, tf.reduce_sum(weight))


def weighted_std(values: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    """Returns the standard deviation of the unmasked `values`."""
    return tf.sqrt(weighted_mean(tf.square(values - weighted_mean(values, weight)), weight))


def standardize(values: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    """Returns z-scores of the unmasked `values`: 0 where masked, and if all values are equal."""
    centered = tf.math.multiply_no_nan(values - weighted_mean(values, weight), weight)
    return tf.math.divide_no_nan(centered, weighted_std(values, weight))
