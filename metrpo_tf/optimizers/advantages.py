"""Generalised advantage estimation (GAE), and the samples that a policy gradient needs."""

from typing import NamedTuple, Protocol

import tensorflow as tf


class Pathwise(NamedTuple):
    action_gradient: tf.Tensor  # [B, A], the gradient of each advantage by its action
    weight: float  # The fraction of the policy gradient that it provides.


class Samples(NamedTuple):
    observation: tf.Tensor  # [B, O]
    action: tf.Tensor  # [B, A]
    advantage: tf.Tensor  # [B]
    weight: tf.Tensor  # [B], 1 for a valid step and 0 for a masked one
    pathwise: Pathwise | None = None


class Estimator(Protocol):
    def sample(self, seed: tf.Tensor) -> tuple[Samples, tf.Tensor]:
        """Returns a batch from the current policy, and the mean return of its rollouts."""


def compute_discounted_sums(values: tf.Tensor, discount: tf.Tensor | float) -> tf.Tensor:
    """Returns `[T, ...]` sums[t] = values[t] + discount[t] * sums[t + 1].

    `discount` is a scalar, or has one value `[T]` for each step.
    """
    discounts = tf.broadcast_to(discount, values.shape[:1])
    zeros = tf.zeros_like(values[0])
    return tf.scan(lambda total, x: x[0] + x[1] * total, (values, discounts), zeros, reverse=True)


def compute_generalized_advantages(
    reward: tf.Tensor,
    value: tf.Tensor,
    alive: tf.Tensor,
    discount: tf.Tensor | float,
    gae_lambda: float,
) -> tf.Tensor:
    """Returns advantages `[T, B]`, by equation 16 of Schulman et al. (2016), arXiv 1506.02438.

    `reward` is `[T, B]`. `value` and `alive` are `[T + 1, B]`, and `alive` is 0 from a terminal
    state onwards.
    """
    value = tf.math.multiply_no_nan(value, alive)
    td_errors = reward + discount * value[1:] - value[:-1]
    return compute_discounted_sums(td_errors, discount * gae_lambda)
