"""Parses a policy's `policy.json`, of any format version, without importing TensorFlow."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from metrpo_tf.tasks.history import Window
from metrpo_tf.tasks.readings import ValidRange
from metrpo_tf.tasks.space_serialization import deserialize_space
from metrpo_tf.tasks.spaces import ActionSpec, get_flat_bounds


class PolicySpec:
    """The inputs and outputs of a saved policy.

    Args:
        description: The contents of `policy.json`.

    Attributes:
        observation_space: The space of one observation.
        actions: The action space and its bounds.
        action_repeat: The number of environment steps for which each action must be held.
        window: The layout of the input `[W]`: the observation and any history.
        input_names: The names of the W input columns.
        used_indices: The indices of the input columns that the policy reads.
        valid_range: The valid range `[W]` of each input column.
        interface: The properties that a client of the policy depends on, by name.
    """

    def __init__(self, description: Mapping[str, Any]) -> None:
        observation, action = description["observation"], description["action"]
        column_names, history = observation["columns"], description.get("history", 0)
        self.observation_space = deserialize_space(observation["space"])
        self.actions = actions = ActionSpec(deserialize_space(action["space"]))
        self.action_repeat: int = description.get("action_repeat", 1)
        self.window = window = Window(len(column_names), actions.middle, history)
        self.input_names = window.generate_names(column_names, action["columns"])
        self.used_indices = window.get_column_indices(description["used_columns"], actions=True)

        has_scale = observation.get("has_scale", False)  # Format 1 gets the wide margin.
        observation_range = (
            ValidRange.from_observed_range(
                observation["lowest_seen"], observation["highest_seen"], has_scale
            )
            .include_declared(*get_flat_bounds(self.observation_space))
            .override(column_names, observation.get("valid_ranges", {}))
        )
        action_range = ValidRange.from_observed_range(actions.low, actions.high, True)
        bounds = window.build_initial_window(np.array(observation_range), np.array(action_range))
        self.valid_range = ValidRange(*bounds)

        self.interface: dict[str, object] = {
            "input columns": self.input_names,
            "action columns": action["columns"],
            "action bounds": np.round([actions.low, actions.high], 6).tolist(),
            "wrappers": description.get("wrappers", []),
            "action_repeat": self.action_repeat,
        }
        if column_names[0].startswith("observation"):  # Only the space identifies unnamed columns.
            self.interface["observation space"] = str(self.observation_space)
