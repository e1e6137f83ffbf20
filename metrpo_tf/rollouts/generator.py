"""Model rollouts: trajectories of the policy in the world model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from metrpo_tf.device import compiled
from metrpo_tf.dynamics.sampling import Sampling, Seeds, step_rand
from metrpo_tf.dynamics.world_model import ModelStep, WorldModel
from metrpo_tf.policy import Policy
from metrpo_tf.protocols import Constraint
from metrpo_tf.randomness import sample_integers, sample_normal, split_seed
from metrpo_tf.rollouts.bonus import DisagreementBonus
from metrpo_tf.settings import Function, RowCount, configurable


class Rollouts(NamedTuple):
    """A batch of model rollouts. After a rollout ends, its state repeats and its rewards are 0."""

    observation: tf.Tensor  # [T + 1, B, O]
    action: tf.Tensor  # [T, B, A], as sampled, before clipping
    reward: tf.Tensor  # [T, B]
    alive: tf.Tensor  # [T + 1, B], 1 where the rollout continues from that state, and 0 elsewhere
    diverged: tf.Tensor  # [B], whether a non-finite value ended the rollout


# Maps a step index, states `[B, O]` and unclipped actions `[B, A]` to the predicted transition.
StepFunction = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], ModelStep]


@configurable
class Imagination:
    """Model rollout generator, which both policy optimisation and policy validation use.

    Args:
        sampling: Ensemble sampling mode (propagation method): the function that gets a step's
            outcome from the members. `dynamics/sampling.py` defines the built-in ones.
        horizon: Rollout length T, in steps. By default the task's horizon. If it is set, 3 steps
            are added for each step of `Task.history`, so that delayed effects are included.
    """

    def __init__(
        self,
        world_model: WorldModel,
        policy: Policy,
        constraints: Sequence[Constraint] = (),
        bonus: DisagreementBonus | None = None,
        *,
        sampling: Function = step_rand,
        horizon: RowCount | None = None,
    ) -> None:
        self.world_model, self.policy, self._constraints = world_model, policy, constraints
        self._spec, self._sampling, self._bonus = world_model.spec, sampling, bonus
        self.horizon = horizon + 3 * self._spec.history if horizon else self._spec.horizon

    @compiled
    def generate_rollouts(
        self,
        initial_states: tf.Tensor,
        seed: tf.Tensor,
        noise_scale: tf.Tensor | float = 1.0,
        parameters: tf.Tensor | None = None,
        sampling: Sampling | None = None,
        horizon: int | None = None,
        noise_shift: tf.Tensor | float = 0.0,
    ) -> Rollouts:
        """Runs the policy in the world model.

        Args:
            initial_states: States `[B, O]`.
            seed: It alone determines the choice of members and their noise.
            noise_scale: Multiplies the standard normal action noise `[T, B, A]`. With 0, the
                policy takes its mean actions.
            parameters: Policy parameters `[P]`. By default the current ones.
            sampling: Overrides the configured sampling mode.
            horizon: Overrides the configured rollout length.
            noise_shift: Is added to the scaled action noise.
        """
        horizon = horizon or self.horizon
        predict_step = self.build_step_function(seed, horizon, sampling)
        shape = [horizon, initial_states.shape[0], self._spec.action_size]
        noise = noise_scale * sample_normal(shape, split_seed(seed, 3)[1]) + noise_shift
        parameters = self.policy.get_parameters() if parameters is None else parameters

        def run_step(previous: Rollouts, time: tf.Tensor) -> Rollouts:
            distribution = self.policy.build_distribution(previous.observation, parameters)
            action = distribution.mean() + distribution.stddev() * noise[time]
            step = predict_step(time, previous.observation, action)
            was_alive = previous.alive > 0
            is_finite = tf.math.is_finite(tf.reduce_sum(step.next_state, -1) + step.reward)
            is_valid = was_alive & is_finite
            return Rollouts(
                tf.where(is_valid[:, None], step.next_state, previous.observation),
                action,
                tf.where(is_valid, step.reward, 0.0),
                tf.cast(is_valid & ~step.terminated, tf.float32),
                previous.diverged | (was_alive & ~is_finite),
            )

        ones = tf.ones(initial_states.shape[:1])
        initializer = Rollouts(initial_states, noise[0], ones, ones, ones < 0)
        steps = tf.scan(run_step, tf.range(horizon), initializer)
        return steps._replace(
            observation=tf.concat([[initial_states], steps.observation], 0),
            alive=tf.concat([[ones], steps.alive], 0),
            diverged=steps.diverged[-1],
        )

    def generate_noise_variants(
        self, initial_states: tf.Tensor, seed: tf.Tensor, scales: tf.Tensor, shifts: tf.Tensor
    ) -> Rollouts:
        """Generates N blocks of B rollouts, which differ only in their action noise.

        Block n has `noise_scale=scales[n]` and `noise_shift=shifts[n]`. The blocks are
        concatenated along the batch axis.
        """
        *steps, diverged = tf.map_fn(
            lambda pair: self.generate_rollouts(initial_states, seed, pair[0], noise_shift=pair[1]),
            (scales, shifts),
            fn_output_signature=Rollouts(tf.float32, tf.float32, tf.float32, tf.float32, tf.bool),
        )
        observation, action, reward, alive = (tf.concat(tf.unstack(x), 1) for x in steps)
        return Rollouts(observation, action, reward, alive, tf.reshape(diverged, [-1]))

    def compute_training_rewards(self, rollouts: Rollouts) -> tf.Tensor:
        """Returns the rewards `[T, B]` with the exploration bonus and constraint penalties."""
        steps = rollouts.observation[:-1], rollouts.action, rollouts.reward, rollouts.alive[:-1]
        state, action, reward, alive = (tf.reshape(x, [-1, *x.shape[2:]]) for x in steps)
        reward -= tf.math.multiply_no_nan(self.compute_penalty(state, action), alive)
        if self._bonus:
            reward += self._bonus.compute_bonus(state, self._spec.actions.clip_unit(action), alive)
        return tf.reshape(reward, rollouts.reward.shape)

    def compute_penalty(self, state: tf.Tensor, action: tf.Tensor) -> tf.Tensor | float:
        """Returns the constraints' total penalty `[B]` for states `[B, O]` and actions `[B, A]`."""
        clipped_action = self._spec.actions.clip_unit(action)
        return sum((x.compute_penalty(state, clipped_action) for x in self._constraints), 0.0)

    def build_step_function(
        self, seed: tf.Tensor, horizon: int, sampling: Sampling | None = None
    ) -> StepFunction:
        """Returns the step function of the rollouts that `generate_rollouts` makes from `seed`."""
        rollout_seed, _, step_seed = split_seed(seed, 3)
        # Sampling all seeds at once is faster than deriving them at each step.
        step_seeds = sample_integers([horizon, 2, 2], step_seed, 2**31 - 1)

        def predict_step(time: tf.Tensor, state: tf.Tensor, action: tf.Tensor) -> ModelStep:
            action = self._spec.actions.clip_unit(action)
            seeds = Seeds(rollout_seed, *tf.unstack(step_seeds[time]))
            step = self.world_model.predict_step(state, action, seeds, sampling or self._sampling)
            terminated = step.terminated
            for constraint in self._constraints:
                terminated |= constraint.is_violated(step.next_state)
            return step._replace(terminated=terminated)

        return predict_step
