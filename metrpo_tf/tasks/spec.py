"""A task as plain data and pure functions, with no live environment."""

import dataclasses
from collections.abc import Callable, Sequence

import gymnasium as gym
import numpy as np

from metrpo_tf.errors import UserError
from metrpo_tf.tasks.arrays import Array, namespace
from metrpo_tf.tasks.history import Window
from metrpo_tf.tasks.spaces import MAX_COLUMNS, ActionSpec, get_observation_size
from metrpo_tf.tasks.state_layout import StateLayout

# Maps observations `[B, F]`, actions `[B, A]` in environment units and next observations to `[B]`.
TransitionFunction = Callable[[Array, Array, Array], Array]


@dataclasses.dataclass(eq=False)
class TaskSpec:
    """The description of a task that the networks, the world model and exports depend on.

    Attributes:
        observation_space: The space of full observations, before columns are selected.
        action_space: A bounded `Box` of floats.
        observation_names: A name for each column of the flattened observation.
        action_names: A name for each column of the flattened action.
        columns: The indices `[F]` of the observation columns that are used for learning.
        horizon: The maximum episode length.
        history: The number of earlier observations and actions in a state.
        external_names: The names of the exogenous columns, which the models do not predict.
        hidden_columns: The indices, among the F columns, that are model outputs but not inputs.
        reward: The reward function, or None if the reward is learned.
        termination: The termination function, or None if termination is learned.
    """

    observation_space: gym.Space
    action_space: gym.Space
    observation_names: list[str]
    action_names: list[str]
    columns: np.ndarray
    horizon: int
    history: int = 0
    external_names: Sequence[str] = ()
    hidden_columns: Sequence[int] = ()
    reward: TransitionFunction | None = None
    termination: TransitionFunction | None = None

    def __post_init__(self) -> None:
        self.full_observation_size = get_observation_size(self.observation_space)
        self.actions = ActionSpec(self.action_space)
        self.action_size = len(self.actions.low)
        self.window = Window(self.full_observation_size, self.actions.middle, self.history)
        if self.window.size > MAX_COLUMNS:
            raise UserError(
                f"Task.history = {self.history} gives a window of {self.window.size:,} columns; "
                f"the limit is {MAX_COLUMNS:,}."
            )
        self.used_names = [self.observation_names[column] for column in self.columns]
        external = [i for i, name in enumerate(self.used_names) if name in self.external_names]
        if len(external) == len(self.columns):
            raise UserError("Columns.external lists every observation column: none is predicted.")
        self.layout = StateLayout(self.window._replace(frame_size=len(self.columns)), external)
        self.observation_size = self.layout.size
        self.predicted_columns = self.columns[self.layout.predicted]  # In the full observation.
        visible = [x for x in range(len(self.columns)) if x not in self.hidden_columns]
        self.visible_columns = self.layout.window.get_column_indices(visible, actions=True)
        self.used_window_columns = self.window.get_column_indices(self.columns.tolist(), True)
        # `Dataset` assigns step indices when it stores steps. Until then column 0 is a placeholder.
        placeholders = [0] * len(self.layout.step_index_columns)
        self._state_columns = np.array(self.used_window_columns + placeholders)

    def describe_column(self, column: int) -> str:
        """Returns the label, for messages, of a column of the flattened observation."""
        name = self.observation_names[column]
        return f"observation column {column}" + f" ({name})" * (name != f"observation[{column}]")

    def select_columns(self, observations: Array) -> Array:
        """Returns the used columns `[..., F]` of flattened observations."""
        return namespace(observations).take(observations, self.columns, axis=-1)

    def select_state_columns(self, windows: Array) -> Array:
        """Returns the states `[..., O]` for windows `[..., W]` of full observations."""
        return namespace(windows).take(windows, self._state_columns, axis=-1)
