"""The world model: the learned system, independent of any policy, dataset or environment."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from metrpo_tf.data.transitions import RingBuffer
from metrpo_tf.dynamics.reward import LearnedReward
from metrpo_tf.dynamics.sampling import Sampling, Seeds
from metrpo_tf.dynamics.termination import LearnedTermination
from metrpo_tf.protocols import DynamicsEnsemble
from metrpo_tf.tasks.spec import TaskSpec


class ModelStep(NamedTuple):
    next_state: tf.Tensor  # [B, O]
    reward: tf.Tensor  # [B]
    terminated: tf.Tensor  # [B], bool


@dataclasses.dataclass(frozen=True, eq=False)
class WorldModel:
    """Predicts transitions from states `[B, O]` and actions `[B, A]`, scaled to [-1, 1].

    Attributes:
        spec: The task. Its reward and termination functions, if any, replace the learned ones.
        ensemble: The dynamics models.
        termination: The learned termination model, for a task that has no termination function.
        external_buffer: The recorded external columns by step index, for a task that has any.
        reward_model: The learned reward model. With none, the ensemble predicts the reward.
    """

    spec: TaskSpec
    ensemble: DynamicsEnsemble
    termination: LearnedTermination | None = None
    external_buffer: RingBuffer | None = None
    reward_model: LearnedReward | None = None

    def predict_step(
        self, state: tf.Tensor, action: tf.Tensor, seeds: Seeds, sampling: Sampling
    ) -> ModelStep:
        """Predicts one transition. The mode `sampling` combines the members' predictions."""
        outcome = sampling(self.ensemble, state, action, seeds)
        next_state = self.build_next_state(state, action, outcome)
        reward = self.compute_reward(state, action, next_state, outcome[:, -1])
        terminated = self.predict_termination(state, action, next_state)
        return ModelStep(next_state, tf.cast(reward, tf.float32), terminated)

    def build_next_state(
        self, state: tf.Tensor, action: tf.Tensor, outcome: tf.Tensor
    ) -> tf.Tensor:
        """Builds next states `[..., O]` from outcomes `[..., D]`, history and external columns."""
        layout, buffer = self.spec.layout, self.external_buffer
        env_action = self.spec.actions.from_unit(action)
        external = buffer.read_by_index(state[..., -1]) if buffer else None
        predicted = outcome[..., : len(layout.predicted)]
        return layout.build_next_state(state, env_action, predicted, external)

    def compute_reward(
        self, state: tf.Tensor, action: tf.Tensor, next_state: tf.Tensor, learned: tf.Tensor
    ) -> tf.Tensor:
        """Returns the reward function's values `[B]`, else the model's, else `learned` `[B]`."""
        if self.spec.reward:
            return self.spec.reward(*self._convert_to_task_units(state, action, next_state))
        if self.reward_model:
            return self.reward_model.predict_reward(state, action, next_state)
        return learned

    def predict_termination(
        self, state: tf.Tensor, action: tf.Tensor, next_state: tf.Tensor
    ) -> tf.Tensor:
        """Returns whether `[B]` each transition terminates its episode."""
        if self.spec.termination:
            arguments = self._convert_to_task_units(state, action, next_state)
            return tf.cast(self.spec.termination(*arguments), tf.bool)
        if self.termination:
            return self.termination.predict_termination(next_state)
        return tf.zeros(state.shape[:1], tf.bool)

    def _convert_to_task_units(
        self, state: tf.Tensor, action: tf.Tensor, next_state: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns a `TransitionFunction`'s arguments: no history, and unscaled actions."""
        select_frame = self.spec.layout.select_newest_frame
        return select_frame(state), self.spec.actions.from_unit(action), select_frame(next_state)
