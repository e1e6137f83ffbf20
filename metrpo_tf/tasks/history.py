"""Frame stacking: an observation and the preceding steps as one flat vector."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from metrpo_tf.tasks.arrays import Array, namespace


class Window(NamedTuple):
    """The layout of a history window: `o[t], o[t-1], a[t-1], ..., o[t-history], a[t-history]`.

    A window has W columns. Steps before the start of an episode are padded with the first
    observation and the initial action, which is the action being applied when the episode began.
    If the initial action is not given, `default_action` is used.
    """

    frame_size: int  # F, the number of columns in one observation.
    default_action: np.ndarray  # [A], in the environment's units, like all actions here.
    history: int  # The number of earlier steps.

    @property
    def size(self) -> int:
        return self.frame_size + self.history * self._stride

    def build_initial_window(
        self, observation: np.ndarray, action: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns the windows `[..., W]` for observations `[..., F]` and actions `[..., A]`."""
        shape = *observation.shape[:-1], len(self.default_action)
        action = np.broadcast_to(self.default_action if action is None else action, shape)
        return np.concatenate([observation, *[observation, action] * self.history], -1)

    def shift_window(self, window: Array, action: Array, next_observation: Array) -> Array:
        """Advances windows `[..., W]` by actions `[..., A]` and next observations `[..., F]`."""
        if not self.history:
            return next_observation
        older_steps = window[..., self.frame_size : self.size - self._stride]
        parts = [next_observation, window[..., : self.frame_size], action, older_steps]
        return namespace(next_observation).concatenate(parts, -1)

    def build_episode_windows(
        self,
        observations: np.ndarray,
        actions: np.ndarray,
        initial_action: np.ndarray | None = None,
    ) -> np.ndarray:
        """Returns the windows `[T + 1, W]` of observations `[T + 1, F]` and actions `[T, A]`."""
        first_window = self.build_initial_window(observations[0], initial_action)
        padding = first_window[self.frame_size :].reshape(self.history, self._stride)
        steps = np.concatenate([padding, np.hstack([observations[:-1], actions])])
        earlier = steps[np.arange(len(observations))[:, None] + np.arange(self.history)[::-1]]
        return np.hstack([observations, earlier.reshape(len(observations), -1)])

    def get_column_indices(self, columns: Sequence[int], actions: bool = False) -> list[int]:
        """Returns the window indices of the frame columns `columns`, at every lag.

        If `actions` is True, the result also includes the indices of all action columns.
        """
        step_columns = [*columns, *(range(self.frame_size, self._stride) if actions else ())]
        offsets = range(self.frame_size, self.size, self._stride)
        return [*columns, *(offset + column for offset in offsets for column in step_columns)]

    def generate_names(self, observation: Sequence[str], action: Sequence[str]) -> list[str]:
        """Returns the W column names, such as `level[t-1]`, from observation and action names."""
        lags = range(1, self.history + 1)
        return [*observation, *(f"{x}[t-{lag}]" for lag in lags for x in (*observation, *action))]

    @property
    def _stride(self) -> int:
        return self.frame_size + len(self.default_action)
