"""The stochastic policy that the optimisers train."""

from metrpo_tf.policy.gaussian import Policy

__all__ = ["Policy"]
