"""A custom policy optimiser and a custom sampling mode, with no change to the library.

cd examples
metrpo train --root_dir=../runs/ppo --gin_file=fast/pendulum.gin --gin_file=own_optimizer.gin
"""

import gin
import tensorflow as tf

from metrpo_tf.descent import Descent
from metrpo_tf.device import compiled
from metrpo_tf.dynamics.ensemble import Ensemble
from metrpo_tf.dynamics.sampling import Seeds, step_rand
from metrpo_tf.optimizers.advantages import Estimator
from metrpo_tf.optimizers.masking import weighted_mean
from metrpo_tf.policy import Policy
from metrpo_tf.randomness import fold_in


@gin.configurable
class PPO:
    """Adam steps on a clipped surrogate objective: Schulman et al. (2017), arXiv 1707.06347."""

    def __init__(self, policy: Policy, estimator: Estimator, clip: float = 0.2, steps: int = 5):
        self._policy, self._estimator, self._clip, self._steps = policy, estimator, clip, steps
        self._descent = Descent(policy.parts(), learning_rate=3e-3)

    @compiled
    def update(self, seed: tf.Tensor) -> dict[str, tf.Tensor]:
        """Samples model rollouts, updates the policy, and returns scalar metrics."""
        samples, mean_return = self._estimator.sample(seed)
        old_log_prob = self._policy(samples.observation).log_prob(samples.action)

        def compute_loss(_: tf.Tensor) -> tf.Tensor:
            log_prob = self._policy(samples.observation).log_prob(samples.action)
            ratio = tf.exp(log_prob - old_log_prob)
            clipped = tf.clip_by_value(ratio, 1 - self._clip, 1 + self._clip)
            surrogate = tf.minimum(ratio * samples.advantage, clipped * samples.advantage)
            return -weighted_mean(surrogate, samples.weight)

        gain = -self._descent.run(compute_loss, self._steps, seed)
        return {"sampled_return": mean_return, "gain": gain}

    def state(self) -> dict[str, object]:
        """Returns the variables to checkpoint."""
        return {"adam": self._descent.state()}


@gin.register
def two_draws(model: Ensemble, states: tf.Tensor, actions: tf.Tensor, seeds: Seeds) -> tf.Tensor:
    """Returns the mean `[B, D]` of the predictions of two randomly chosen members."""
    second_seeds = Seeds(*(fold_in(seed, 1) for seed in seeds))
    first_outcome = step_rand(model, states, actions, seeds)
    second_outcome = step_rand(model, states, actions, second_seeds)
    return (first_outcome + second_outcome) / 2
