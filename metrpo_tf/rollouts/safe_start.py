"""The safe start's `Constraint`, which keeps the policy near the behaviour-cloned controller."""

import numpy as np
import tensorflow as tf

from metrpo_tf.data.dataset import Dataset
from metrpo_tf.data.transitions import Transitions
from metrpo_tf.dynamics.world_model import WorldModel
from metrpo_tf.policy import Policy
from metrpo_tf.settings import Count, NonNegative, Positive, configurable

_BOUNDS_MARGIN = 0.1  # Relative to the width of a column's range.


@configurable
class SafeStart:
    """Behaviour constraint: reward penalties that keep the policy near the cloned controller.

    That controller produced the logs or the first collection. Only its dither identifies the effect
    of an action. The dither is the part of the actions that earlier states and actions do not
    predict; in an open-loop test, the part that the state does not predict. Both penalties are in
    standard deviations of the real rewards, and decay with new real steps. If the mean reward is
    positive, a rollout also ends when it leaves the observed range by 10% of its width.

    Args:
        doubt_penalty: Uncertainty penalty weight. It multiplies the relative excess of the members'
            disagreement over their disagreement on real transitions.
        reach: Behaviour-constraint radius: the deviation from the cloned controller that is not
            penalised, in standard deviations of the dither. The penalty is 1 at twice the radius.
            The radius is divided by 3 if the data have terminations.
        half_life: Penalty half-life, in real steps after the cloning. The allowed noise variance
            doubles over the same number of steps.
    """

    def __init__(
        self,
        world_model: WorldModel,
        data: Dataset,
        policy: Policy,
        *,
        doubt_penalty: NonNegative = 0.5,
        reach: Positive = 3.0,
        half_life: Count = 1000,
    ) -> None:
        self.spec, self._world_model = world_model.spec, world_model
        self._data, self._policy = data, policy
        self._uncertainty_weight, self._radius, self._half_life = doubt_penalty, reach, half_life
        # The cloned policy's parameters. Its standard deviations are those of the dither.
        self.controller = policy.create_parameter_copy()
        self.dither_fraction = tf.Variable(tf.ones([self.spec.action_size]), trainable=False)
        self._reward_scale = tf.Variable(0.0, trainable=False)
        self._penalty_weight = tf.Variable(1.0, trainable=False)
        self._no_bounds = tf.tile([[-1e38], [1e38]], [1, len(self.spec.layout.predicted)])
        self._state_bounds = tf.Variable(self._no_bounds, trainable=False)

    def set_controller(
        self, parameters: tf.Tensor, dither_fraction: np.ndarray, rows: Transitions
    ) -> None:
        """Stores the result of behaviour cloning.

        Args:
            parameters: The cloned policy's parameters `[P]`.
            dither_fraction: The fraction `[A]` of each action's standard deviation that is dither.
            rows: Real transitions `[B]`, whose rewards set the scale of the penalties.
        """
        self.controller.assign(parameters)
        self.dither_fraction.assign(dither_fraction)
        rewards = rows.reward.numpy()
        # The second term keeps the scale positive if the rewards are constant.
        self._reward_scale.assign(max(rewards.std(), 0.1 * abs(rewards.mean())))
        self._update_state_bounds(rows)

    def relax_penalties(self) -> tf.Tensor:
        """Decays the penalties, and returns the policy's maximum standard deviations `[A]`."""
        self._penalty_weight.assign(0.5 ** (self._data.online_step_count / self._half_life))
        if self._data.has_new_data:
            self._update_state_bounds(self._data.training.read_segments())
        return self._compute_dither_std() / tf.sqrt(self._penalty_weight)

    def is_violated(self, state: tf.Tensor) -> tf.Tensor:
        """Returns whether `[B]` states `[B, O]` are far enough out of range to end a rollout."""
        values, bounds = self.spec.layout.select_predicted(state), self._state_bounds
        return tf.reduce_any((values < bounds[0]) | (values > bounds[1]), -1)

    def compute_penalty(self, state: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """Returns the penalty `[B]` for states `[B, O]` and clipped actions `[B, A]`."""
        cloned_action = self.spec.actions.clip_unit(
            self._policy.compute_mean(state, self.controller)
        )
        deviation = abs(action - cloned_action) / self._compute_dither_std()
        radius = tf.where(self._data.terminal_states.size > 0, self._radius / 3, self._radius)
        excess = tf.nn.relu(deviation / radius - 1)
        disagreement = self._world_model.ensemble.compute_excess_disagreement(state, action)
        penalty = tf.reduce_mean(tf.square(excess), -1) + self._uncertainty_weight * disagreement
        return self._penalty_weight * self._reward_scale * penalty

    def state(self) -> dict[str, object]:
        return {
            "controller": self.controller,
            "dither_fraction": self.dither_fraction,
            "reward_scale": self._reward_scale,
            "weight": self._penalty_weight,
            "state_bounds": self._state_bounds,
        }

    def _update_state_bounds(self, rows: Transitions) -> None:
        low, high = self._data.ranges["observation"][:, self.spec.predicted_columns]
        margin = _BOUNDS_MARGIN * (high - low)
        # With negative rewards, ending a rollout early would increase its return.
        is_bounded = rows.reward.numpy().mean() > 0
        self._state_bounds.assign([low - margin, high + margin] if is_bounded else self._no_bounds)

    def _compute_dither_std(self) -> tf.Tensor:
        return tf.exp(self.controller[-self.spec.action_size :])
