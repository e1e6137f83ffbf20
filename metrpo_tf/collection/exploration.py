"""Exploration strategies: the action noise and parameter noise of real episodes."""

import numpy as np
import tensorflow as tf

from metrpo_tf.policy import Policy
from metrpo_tf.protocols import ExplorationSample
from metrpo_tf.settings import NonNegative, configurable


@configurable
class PaperExploration:
    """Gaussian action noise and parameter-space noise, as in the paper.

    Each episode samples one action standard deviation, and one perturbation of the mean network.

    Args:
        max_std: Maximum action noise. Each episode's standard deviation is uniform between 0 and
            this value, in units where actions span [-1, 1].
        parameter_noise: Parameter noise scale: the standard deviation of each parameter's
            perturbation, as a multiple of that parameter's change in the last iteration that
            changed the mean network.
    """

    def __init__(
        self, policy: Policy, *, max_std: NonNegative = 3.0, parameter_noise: NonNegative = 3.0
    ) -> None:
        self._policy, self._max_std, self._parameter_noise = policy, max_std, parameter_noise
        self._action_size = policy.log_std.shape[0]
        self._last_change = tf.Variable(tf.zeros_like(policy.get_parameters()), trainable=False)

    def sample_exploration(self, rng: np.random.Generator, is_initial: bool) -> ExplorationSample:
        std = rng.uniform(0, self._max_std)
        parameter_std = self._parameter_noise * np.abs(self._last_change.numpy())
        parameters = rng.normal(self._policy.get_parameters().numpy(), parameter_std)
        return ExplorationSample(parameters, lambda: rng.normal(0, std, self._action_size))

    def record_parameter_change(self, change: tf.Tensor) -> None:
        """Stores an iteration's parameter `change` `[P]`, unless the mean network is unchanged."""
        mean_change = change[: -self._action_size]
        if tf.reduce_any(mean_change != 0):
            self._last_change.assign(tf.pad(mean_change, [[0, self._action_size]]))

    def state(self) -> dict[str, object]:
        return {"last_change": self._last_change}


@configurable
class PolicyNoise:
    """On-policy exploration: actions are sampled from the Gaussian policy.

    The first collection takes uniformly random actions. One more random collection follows if a
    goal or setpoint that was constant begins to vary.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def sample_exploration(self, rng: np.random.Generator, is_initial: bool) -> ExplorationSample:
        parameters, std = (
            self._policy.get_parameters().numpy(),
            np.exp(self._policy.log_std.numpy()),
        )
        if is_initial:
            zero_parameters = np.zeros_like(parameters)
            return ExplorationSample(zero_parameters, lambda: rng.uniform(-1, 1, len(std)))
        return ExplorationSample(parameters, lambda: std * rng.standard_normal(len(std)))

    def record_parameter_change(self, change: tf.Tensor) -> None:
        """Does nothing, because this strategy has no parameter noise."""

    def state(self) -> dict[str, object]:
        return {}
