"""Measures excitation: whether logged actions vary enough, independently of the state."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from metrpo_tf.data.regression import LinearModels, sample_window_ends, standardize_columns
from metrpo_tf.data.transitions import Transitions, compute_continuation_mask
from metrpo_tf.tasks.spec import TaskSpec

MIN_DITHER_FRACTION, _MIN_OPEN_LOOP_FRACTION = 0.1, 0.01
_MIN_STD = 0.005  # As a fraction of the action's range.
_STATE_LAGS, _ACTION_LAGS, _NONLINEAR_FEATURES = 2, 20, 32


class Excitation(NamedTuple):
    """The fraction of an action's standard deviation that is independent of the state.

    Under feedback control, only the dither counts: the noise that earlier rows do not predict. An
    open-loop signal, such as a step or a multisine, counts even if its own past predicts it.
    """

    name: str
    fraction: float
    is_open_loop: bool

    @property
    def is_sufficient(self) -> bool:
        return self.is_open_loop or self.fraction >= MIN_DITHER_FRACTION

    def describe(self) -> str:
        """Returns a summary such as "valve 23.0% (dither)"."""
        status = "open loop" if self.is_open_loop else "dither"
        if not self.is_sufficient:
            status = f"too little; the minimum is {MIN_DITHER_FRACTION:.0%}"
        return f"{self.name} {self.fraction:.1%} ({status})"


def measure_excitation(
    task: TaskSpec, observation: np.ndarray, action: np.ndarray, is_connected: np.ndarray
) -> list[Excitation]:
    """Returns the excitation of each action.

    Args:
        task: Supplies the names and bounds of the actions.
        observation: `[N, F]`, in time order.
        action: `[N, A]`, in the environment's units.
        is_connected: `[N - 1]`, True where a row and the next row form a transition.
    """
    is_connected = is_connected & np.isfinite(action[:-1]).all(1) & np.isfinite(action[1:]).all(1)
    lags = int(min(_ACTION_LAGS, is_connected.sum() / (1 + (~is_connected).sum()) / 2))
    width = (1 + _STATE_LAGS) * observation.shape[1] + (1 + lags) * action.shape[1]
    rows = sample_window_ends(is_connected, lags, width + _NONLINEAR_FEATURES)
    rows = rows[np.isfinite(action[rows]).all(1) & np.isfinite(observation[rows]).all(1)]
    if len(rows) < 2:
        return [Excitation(name, 0.0, False) for name in task.action_names]
    state_lags = range(min(lags, _STATE_LAGS) + 1)
    variables: dict[Hashable, np.ndarray] = {
        ("action", lag): task.actions.to_unit(action[rows - lag]) for lag in range(lags + 1)
    }
    variables |= {("state", lag): observation[rows - lag] for lag in state_lags}
    variables["nonlinear"] = _compute_random_features(observation[rows])
    models = unsaturated = LinearModels(variables)
    # Saturation is nonlinear, so a linear model would mistake it for dither.
    is_unsaturated = np.all([abs(variables["action", lag]) < 0.999 for lag in state_lags], (0, 2))
    if max(len(rows) / 4, 3 * width) < is_unsaturated.sum() < len(rows):
        unsaturated = LinearModels({key: x[is_unsaturated] for key, x in variables.items()})

    indices = models.indices
    current_state = indices["state", 0] + indices["nonlinear"]
    states = [index for lag in state_lags for index in indices["state", lag]]
    recent_actions = [index for lag in state_lags[1:] for index in indices["action", lag]]
    excitations = []
    for column, name in enumerate(task.action_names):
        target, *past = (indices["action", lag][column] for lag in range(lags + 1))
        other_actions = [index for index in indices["action", 0] if index != target]
        past_residual, recent_residual, joint_residual = (
            models.compute_residual_fraction([target], features)[0]
            for features in (past, recent_actions + states, past + states)
        )
        # Under feedback, the states improve on a prediction from the action's own past. Any extra
        # regressor improves the fit of an almost deterministic signal, so a residual below 0.02
        # must fall by 20% instead of 5%.
        has_feedback = recent_residual < 0.8 * past_residual
        has_feedback |= past_residual > max(joint_residual / 0.95, 0.02)
        fit, features = models, current_state + other_actions
        if has_feedback:
            fit = unsaturated
            features = [*{*states, *current_state, *recent_actions, *other_actions}]
        residual_std = fit.compute_residual_fraction([target], features)[0] * fit.std[target]
        fraction = min(residual_std / max(models.std[target], 2 * _MIN_STD), 1)
        is_open_loop = bool(not has_feedback and fraction >= _MIN_OPEN_LOOP_FRACTION)
        excitations.append(Excitation(name, float(fraction), is_open_loop))
    return excitations


def measure_open_loop_fractions(task: TaskSpec, rows: Transitions) -> np.ndarray:
    """Returns each action's excitation `[A]`, or 0 for an action that is not open loop.

    `rows` are consecutive transitions `[B]` from a `Dataset`.
    """
    rows = Transitions._make(map(np.asarray, rows))
    frames = task.layout.select_newest_frame(rows.observation)
    is_connected = compute_continuation_mask(rows).numpy()[:-1] > 0
    action = task.actions.from_unit(rows.action)
    excitations = measure_excitation(task, frames, action, is_connected)
    return np.array([x.fraction * x.is_open_loop for x in excitations], np.float32)


def _compute_random_features(observation: np.ndarray) -> np.ndarray:
    """Returns random tanh features `[B, n]` of observations `[B, F]`, for nonlinear fits."""
    rng, z_scores = np.random.default_rng(0), standardize_columns(observation)
    count = min(_NONLINEAR_FEATURES, len(observation) // 20)
    weights = rng.normal(size=(z_scores.shape[1], count)) / np.sqrt(z_scores.shape[1])
    return np.tanh(z_scores @ weights + rng.normal(size=count))
