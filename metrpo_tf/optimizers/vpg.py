"""The vanilla policy gradient (REINFORCE): Williams (1992), on the same samples as TRPO."""

import tensorflow as tf

from metrpo_tf.device import compiled
from metrpo_tf.optimizers.advantages import Estimator, Samples
from metrpo_tf.optimizers.gradient_ascent import GradientAscent
from metrpo_tf.optimizers.masking import weighted_mean
from metrpo_tf.policy import Policy
from metrpo_tf.settings import Positive, configurable


def compute_likelihood_ratio_gradient(policy: Policy, samples: Samples) -> tf.Tensor:
    """Returns the mean `[P]` of each action's advantage times its log-probability's gradient."""
    parameters = policy.get_parameters()
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(parameters)
        log_prob = policy.build_distribution(samples.observation, parameters).log_prob(
            samples.action
        )
        objective = weighted_mean(log_prob * samples.advantage, samples.weight)
    return tape.gradient(objective, parameters)


@configurable
class VPG(GradientAscent):
    """Vanilla policy gradient: each update is one Adam step along the likelihood-ratio gradient.

    Args:
        learning_rate: Adam learning rate.
    """

    def __init__(
        self, policy: Policy, estimator: Estimator, *, learning_rate: Positive = 3e-3
    ) -> None:
        super().__init__(policy, learning_rate, clip_norm=None)
        self._estimator = estimator

    @compiled
    def update(self, seed: tf.Tensor) -> dict[str, tf.Tensor]:
        """Samples a batch and takes one step, in a single XLA program."""
        samples, mean_return = self._estimator.sample(seed)
        gradient = compute_likelihood_ratio_gradient(self._policy, samples)
        return {"sampled_return": mean_return, **self.apply_gradient(gradient)}
