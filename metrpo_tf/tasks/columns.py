"""The names and roles of a plant's columns."""

from collections.abc import Sequence
from typing import Annotated

import gymnasium as gym
import numpy as np
from annotated_types import Len, Predicate

from metrpo_tf.errors import UserError
from metrpo_tf.settings import Function, Number, configurable
from metrpo_tf.tasks.space_serialization import generate_column_names
from metrpo_tf.tasks.spaces import ActionSpec, get_observation_size


def _check_order(bounds: Sequence[float]) -> bool:
    if not bounds[0] < bounds[1]:
        raise ValueError("each lower bound must be below its upper bound")
    return True


_Bounds = dict[str, Annotated[Sequence[Number], Len(2, 2), Predicate(_check_order)]]


@configurable
class Columns:
    """Data schema: the names and roles of a plant's columns.

    A log has one row for each time step, with the observation and the action taken in response.
    With an environment, the names label its flattened observation and action, in order.

    Args:
        observations: Observation column names, in the order of the policy's input.
        external: Exogenous inputs. The observation columns, such as setpoints, that model rollouts
            replay from the data and do not predict.
        actions: Action column names, in the order of the policy's output, each mapped to its
            `(low, high)` bounds.
        valid_ranges: Sensor ranges. Maps an observation column name to `(low, high)`. A reading
            outside that range is treated like NaN: it is missing in a log, an error in collection
            and in a control loop, and gives a NaN action in an export. Overrides the range
            inferred from the data. This checks sensors, and does not constrain the policy.
        reward: Reward column name, or a reward function as for `Task.reward`. The column holds the
            reward for the action in the same row.
        time: Timestamp column name. The values are dates or numbers, and a gap ends an episode.
        episode: Episode id column name. Each change of its value starts a new episode.
        terminated: Termination flag column name. The value is 1 if the action in the same row led
            to a terminal state, such as a fall.
    """

    def __init__(
        self,
        *,
        observations: Sequence[str] = (),
        external: Sequence[str] = (),
        actions: _Bounds | None = None,
        valid_ranges: _Bounds | None = None,
        reward: str | Function | None = None,
        time: str | None = None,
        episode: str | None = None,
        terminated: str | None = None,
    ) -> None:
        self.observations, self.external, self.actions = [*observations], [*external], actions or {}
        self.valid_ranges = valid_ranges or {}
        self.reward = reward if isinstance(reward, str) else None
        self.reward_function = reward if callable(reward) else None
        self.time, self.episode, self.terminated = time, episode, terminated
        for names in [*observations, *self.actions], external:
            if duplicates := [name for name in names if names.count(name) > 1]:
                raise UserError(f"Columns lists the name {duplicates[0]!r} twice.")
        if unknown := [name for name in external if name not in observations]:
            raise UserError(f"Columns.external: {unknown[0]!r} is not in Columns.observations.")

    def build_spaces(self) -> tuple[gym.spaces.Box, gym.spaces.Box]:
        """Returns the observation and action spaces of a plant that has no environment."""
        if not (self.observations and self.actions):
            raise UserError(
                "No environment is set: pass --env, or a preset that sets Task.env. For logs or a "
                "control loop, set Columns.observations and Columns.actions instead."
            )
        low, high = np.array([*self.actions.values()], np.float64).T
        observations = gym.spaces.Box(-np.inf, np.inf, (len(self.observations),))
        return observations, gym.spaces.Box(low, high, dtype=np.float64)

    def resolve_names(
        self, env_id: str, observation_space: gym.Space, action_space: gym.Space
    ) -> tuple[list[str], list[str]]:
        """Returns the column names of the flattened observation and of the flattened action.

        Raises:
            UserError: If the number of names or the action bounds do not match the spaces.
        """
        observation_size, spec = get_observation_size(observation_space), ActionSpec(action_space)
        for role, size in ("observations", observation_size), ("actions", len(spec.low)):
            if (count := len(getattr(self, role))) not in (0, size):
                raise UserError(f"Columns.{role} has {count} names, but {env_id} has {size}.")
        for name, low, high in zip(self.actions, spec.low, spec.high, strict=False):
            if not np.allclose(bounds := self.actions[name], (low, high), rtol=1e-5, atol=0):
                raise UserError(
                    f"Columns.actions gives {name!r} the bounds {tuple(bounds)}, but the action "
                    f"space of {env_id} has the bounds ({low:g}, {high:g})."
                )
        return (
            self.observations or generate_column_names(observation_space, "observation"),
            [*self.actions] or generate_column_names(action_space, "action"),
        )
