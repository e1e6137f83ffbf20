"""The layout of a state vector: predicted columns, external columns and history."""

from collections.abc import Sequence

import numpy as np

from metrpo_tf.tasks.arrays import Array, namespace
from metrpo_tf.tasks.history import Window


class StateLayout:
    """The layout of a state: the O columns that the policy and the models receive.

    A state is a history window. If the task has external columns, the window is followed by a step
    index: the position in the real data from which a model rollout replays the external columns.
    The step index is masked in every network's input.

    Args:
        window: The history window over the F used columns.
        external: The indices of the external columns among those F.
    """

    def __init__(self, window: Window, external: Sequence[int]) -> None:
        self.window, self.external = window, [*external]
        self.predicted = [column for column in range(window.frame_size) if column not in external]
        self.step_index_columns = [window.size] if external else []
        self.size = window.size + len(self.step_index_columns)

    def select_newest_frame(self, states: Array) -> Array:
        """Returns the current observations `[..., F]` of states `[..., O]`."""
        frame_size = self.window.frame_size
        return states if self.size == frame_size else states[..., :frame_size]

    def select_predicted(self, states: Array) -> Array:
        """Returns the columns of states `[..., O]` that the models predict."""
        if not self.external:
            return self.select_newest_frame(states)
        return namespace(states).take(states, np.array(self.predicted), axis=-1)

    def build_next_state(
        self, states: Array, action: Array, predicted: Array, replayed: Array
    ) -> Array:
        """Returns the next states `[..., O]`.

        Args:
            states: The current states `[..., O]`.
            action: Actions `[..., A]` in the environment's units.
            predicted: The next values of the predicted columns.
            replayed: Rows of `Dataset.external_buffer`: the next values of the external columns,
                then the next step index. Ignored if there are no external columns.
        """
        if not self.external:
            return self.window.shift_window(states, action, predicted)
        ops, order = namespace(predicted), np.argsort(self.predicted + self.external)
        frame = ops.take(ops.concatenate([predicted, replayed], -1), order, axis=-1)
        window = self.window.shift_window(states, action, frame)
        return ops.concatenate([window, replayed[..., -1:]], -1)
