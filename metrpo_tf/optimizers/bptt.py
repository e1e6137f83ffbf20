"""Backpropagation through time (BPTT): the gradient of the return through the world model."""

import tensorflow as tf

from metrpo_tf.device import compiled
from metrpo_tf.optimizers.advantages import Estimator
from metrpo_tf.optimizers.gradient_ascent import GradientAscent
from metrpo_tf.optimizers.pathwise import compute_action_gradients
from metrpo_tf.optimizers.rollout_batch import RolloutBatch
from metrpo_tf.optimizers.single_path import SinglePath
from metrpo_tf.policy import Policy
from metrpo_tf.settings import InvalidSetting, Positive, configurable


def compute_pathwise_gradient(estimator: SinglePath, batch: RolloutBatch) -> tf.Tensor:
    """Returns the gradient `[P]` of the mean discounted return, bootstrapped with the baseline.

    Actions are reparameterised as the mean plus the standard deviation times noise. The noise and
    the steps at which the rollouts end are treated as constants.
    """
    policy, alive = estimator.imagination.policy, batch.rollouts.alive[:-1]
    time = tf.range(alive.shape[0], dtype=tf.float32)[:, None]
    weight = tf.math.divide_no_nan(batch.discount**time * alive, tf.reduce_sum(alive[0]))
    gradient = compute_action_gradients(
        estimator.imagination, estimator.baseline, batch, trace_decay=1.0, is_exact=True
    )
    samples, parameters = batch.to_samples(batch.advantage), policy.get_parameters()
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(parameters)
        distribution = policy.build_distribution(samples.observation, parameters)
        mean, std = distribution.mean(), distribution.stddev()
        action = mean + std * tf.stop_gradient((samples.action - mean) / std)
    gradient = tf.reshape(weight[..., None] * gradient, action.shape)
    return tape.gradient(action, parameters, output_gradients=gradient)


@configurable
class BPTT(GradientAscent):
    """Backpropagation through time: each update is one Adam step along the pathwise gradient.

    Args:
        learning_rate: Adam learning rate.
        clip_norm: Gradient clipping threshold: the maximum norm of each weight tensor's gradient.
    """

    def __init__(
        self,
        policy: Policy,
        estimator: Estimator,
        *,
        learning_rate: Positive = 1e-3,
        clip_norm: Positive = 10.0,
    ) -> None:
        if not isinstance(estimator, SinglePath) or estimator.rollouts_per_state > 1:
            raise InvalidSetting(
                "Agent.optimizer = @BPTT needs one model rollout per initial state, so it cannot "
                "be used with SinglePath.twins = True, Vine or ModelFree. Use variants/bptt.gin."
            )
        super().__init__(policy, learning_rate, clip_norm)
        self._estimator = estimator

    @compiled
    def update(self, seed: tf.Tensor) -> dict[str, tf.Tensor]:
        """Generates a batch of rollouts and takes one step, in a single XLA program."""
        batch = self._estimator.generate_rollouts(seed)
        gradient = compute_pathwise_gradient(self._estimator, batch)
        return {"sampled_return": batch.compute_mean_return(), **self.apply_gradient(gradient)}
