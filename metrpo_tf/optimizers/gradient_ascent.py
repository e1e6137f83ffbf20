"""Gradient ascent on the policy's parameters with Adam."""

import tensorflow as tf

from metrpo_tf.descent import Descent
from metrpo_tf.policy import Policy

_MAX_GRADIENT = 1e15  # With larger components, a sum of squares could overflow float32.


class GradientAscent:
    """Base class of the first-order optimisers. `clip_norm` applies to each weight tensor."""

    def __init__(self, policy: Policy, learning_rate: float, clip_norm: float | None) -> None:
        self._policy = policy
        self._descent = Descent(policy.parts(), learning_rate, beta_2=0.999, clip_norm=clip_norm)

    def apply_gradient(self, gradient: tf.Tensor) -> dict[str, tf.Tensor]:
        """Takes one step along `gradient` `[P]`. A non-finite gradient is replaced by zeros."""
        is_finite = tf.reduce_all(tf.math.is_finite(gradient))
        loss_gradient = tf.clip_by_value(-gradient, -_MAX_GRADIENT, _MAX_GRADIENT)
        self._descent.apply(self._policy.unflatten(tf.where(is_finite, loss_gradient, 0.0)))
        return {"gradient_norm": tf.norm(gradient)}

    def state(self) -> dict[str, object]:
        return {"adam": self._descent.state()}
