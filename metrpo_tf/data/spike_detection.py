"""Detects observation columns with sparse spikes, which the dynamics models cannot reproduce."""

import numpy as np

_MIN_UNCHANGED_FRACTION = 0.25  # Of the steps, for a column to be marked.
# Hysteresis on the fraction of a column's variance that a linear model does not explain.
_CLEAR_THRESHOLD, _MARK_THRESHOLD = 0.1, 0.4
# Of a column's squared changes, the fraction in steps after which it is constant.
_MIN_ABRUPT_FRACTION = 1e-3


class SpikeDetector:
    """Marks columns that are often constant and then change unpredictably, like contact forces.

    A Gaussian model does not generate such spikes, so a policy with these inputs would encounter
    spikes only on the real system. A column is not marked if it is a linear function of the
    previous observation and action, which exempts setpoints, modes and stored actions. Nor is it
    marked if it comes to rest gradually, like the velocity of an object after an impact.
    """

    def __init__(self, observation_size: int, action_size: int) -> None:
        self.marked = np.zeros(observation_size, bool)
        self._unchanged_counts = np.zeros(observation_size)
        self._squared_changes, self._abrupt_changes = np.zeros([2, observation_size])
        self._origin: np.ndarray | None = None
        self._moments = np.zeros([1 + 2 * observation_size + action_size] * 2)

    def update(
        self, observation: np.ndarray, action: np.ndarray, next_observation: np.ndarray
    ) -> None:
        """Updates `marked` from consecutive steps: observations `[B, F]` and actions `[B, A]`."""
        table = np.column_stack([observation, action, next_observation]).astype(np.float64)
        if self._origin is None:
            self._origin = table[0]  # Subtracted, so that a large offset loses no precision.
        table = np.column_stack([np.ones(len(table)), table - self._origin])
        self._moments += table.T @ table
        squared_change = np.subtract(next_observation, observation, dtype=np.float64) ** 2
        is_unchanged = squared_change == 0
        self._unchanged_counts += is_unchanged.sum(0)
        self._squared_changes += squared_change.sum(0)
        is_same_episode = observation[1:] == next_observation[:-1]
        self._abrupt_changes += (squared_change[:-1] * is_unchanged[1:] * is_same_episode).sum(0)

        count, sums, size = self._moments[0, 0], self._moments[0, 1:], len(self.marked)
        scatter = self._moments[1:, 1:] - np.outer(sums, sums) / count
        scale = np.sqrt(scatter.diagonal().clip(1e-300))
        correlation = scatter / np.outer(scale, scale)
        gram, cross = correlation[:-size, :-size], correlation[:-size, -size:]
        slopes = np.linalg.solve(gram + 1e-3 * np.eye(len(gram)), cross)
        unexplained = correlation.diagonal()[-size:] - (slopes * cross).sum(0)
        threshold = np.where(self.marked, _CLEAR_THRESHOLD, _MARK_THRESHOLD)
        is_often_constant = self._unchanged_counts > _MIN_UNCHANGED_FRACTION * count
        stops_abruptly = self._abrupt_changes > _MIN_ABRUPT_FRACTION * self._squared_changes
        self.marked = (unexplained > threshold) & is_often_constant & stops_abruptly
