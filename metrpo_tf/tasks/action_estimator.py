"""Estimates the action that is being applied when a policy takes over a running plant."""

from typing import NamedTuple, Self

import numpy as np

from metrpo_tf.tasks.spaces import ActionSpec

_RIDGE_PENALTY = 1e-3  # A setpoint and the reading that tracks it are nearly collinear.


class ActionEstimator(NamedTuple):
    """Ridge regression of recorded actions on their observations, in the environment's units."""

    weights: np.ndarray  # [F, A]
    bias: np.ndarray  # [A]

    @classmethod
    def fit(cls, observations: np.ndarray, actions: np.ndarray) -> Self:
        """Fits the regression to observations `[B, F]` and actions `[B, A]`."""
        mean, std = observations.mean(0, np.float64), observations.std(0, np.float64)
        scale = np.where(np.ptp(observations, axis=0) > 0, std, np.inf)
        inputs, mean_action = (observations - mean) / scale, actions.mean(0, np.float64)
        gram = inputs.T @ inputs + _RIDGE_PENALTY * len(inputs) * np.eye(len(mean))
        weights = np.linalg.solve(gram, inputs.T @ (actions - mean_action)) / scale[:, None]
        return cls(weights, mean_action - mean @ weights)

    def estimate_action(self, observations: np.ndarray, actions: ActionSpec) -> np.ndarray:
        """Returns actions `[..., A]`, clipped to their bounds, for observations `[..., F]`."""
        estimate = (observations @ self.weights + self.bias).clip(actions.low, actions.high)
        return estimate.astype(np.float32)
