"""Detects that the reward or the dynamics have changed since the stored steps were collected."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from metrpo_tf.data.dataset import Dataset
from metrpo_tf.data.transitions import Transitions, concatenate_steps, select_steps
from metrpo_tf.dynamics.world_model import WorldModel
from metrpo_tf.errors import UserError

_ROW_COUNT, _MIN_ROWS, _MIN_QUANTILE_ROWS = 1000, 3, 30
_ERROR_RATIO = 10.0  # A new step is mispredicted if its error is this multiple of the stored ones'.
# Minimum errors for a misprediction, in standard deviations of the stored values.
_MIN_REWARD_ERROR, _MIN_REWARD_ERROR_FEW_ROWS, _MIN_DYNAMICS_ERROR = 0.25, 5.0, 0.02
_MAX_FITTED_ERROR = 0.1  # The median error of a well-fitted reward model, in the same unit.


class InconsistentSteps(UserError):
    """New real steps contradict the stored ones."""


class _Comparison(NamedTuple):
    """Values `[B, C + 1]`: the change in each of C predicted state columns, then the reward."""

    real: np.ndarray
    predicted: np.ndarray

    @property
    def error(self) -> np.ndarray:
        return abs(self.real - self.predicted)


def check_consistency(
    model: WorldModel, data: Dataset, episodes: Sequence[Transitions], check_dynamics: bool
) -> None:
    """Raises `InconsistentSteps` if `model` grossly mispredicts new, in-distribution steps.

    Args:
        model: The world model, fitted to `data`.
        data: The stored steps.
        episodes: The new real episodes, which are not yet in `data`.
        check_dynamics: If False, only the reward is checked.
    """
    spec = model.spec
    converted = [data.convert_episode(episode) for episode in episodes if len(episode.reward)]
    if not (converted and data.training.size):
        return
    new = _compare_in_distribution(model, data, concatenate_steps(converted))
    if len(new.real) < _MIN_ROWS:
        return
    stored = _compare_predictions(model, data.training.read_evenly(_ROW_COUNT))
    is_unmasked = ~np.isin(spec.layout.predicted, data.masked_columns)
    tests = _generate_tests(stored, new, data.ranges["reward"][:, 0], is_unmasked, check_dynamics)
    for column, is_mispredicted, max_fraction in tests:
        if is_mispredicted.mean() > max_fraction:
            name = "the reward"
            if column >= 0:
                label = spec.describe_column(spec.predicted_columns[column])
                name = f"the change of {label}"
            real, predicted = (field[is_mispredicted, column] for field in new)
            errors = abs(real - predicted)
            row = np.argsort(errors)[len(errors) // 2]
            raise InconsistentSteps(
                f"The new steps contradict the stored ones in {name}. On {len(real)} of "
                f"{len(is_mispredicted)} new in-distribution steps, the median prediction error is "
                f"{errors[row]:.3g}, against {np.median(stored.error[:, column]):.3g} on the "
                f"stored steps. Example: real={real[row]:.6g}, predicted={predicted[row]:.6g}."
            )


def check_reward_scale(stored: Sequence[Transitions], new: Sequence[Transitions]) -> None:
    """Raises `InconsistentSteps` if the reward magnitudes of `stored` and `new` differ grossly.

    It replaces `check_consistency` in the first iteration, before any model has been fitted.
    """
    stored_magnitudes, new_magnitudes = (
        abs(np.concatenate([[], *(x.reward for x in episodes)])) for episodes in (stored, new)
    )
    if min(len(stored_magnitudes), len(new_magnitudes)) < _MIN_QUANTILE_ROWS:
        return
    stored_median, new_median = np.median(stored_magnitudes), np.median(new_magnitudes)
    has_grown = new_median > _ERROR_RATIO * stored_magnitudes.max() > 0
    has_shrunk = stored_median > _ERROR_RATIO * new_magnitudes.max() > 0
    if has_grown or has_shrunk:
        raise InconsistentSteps(
            "The new steps contradict the stored ones in the reward. The median reward magnitude "
            f"is {new_median:.3g}, against {stored_median:.3g} on the stored steps."
        )


def _generate_tests(
    stored: _Comparison,
    new: _Comparison,
    reward_range: np.ndarray,
    is_unmasked: np.ndarray,
    check_dynamics: bool,
) -> Iterator[tuple[int, np.ndarray, float]]:
    """Yields (column index, mask `[B]` of mispredicted new rows, their maximum allowed fraction).

    The index -1 is the reward.
    """
    std = np.maximum(stored.real.std(0), 1e-3 * abs(stored.real.mean(0)))
    columns = np.flatnonzero(is_unmasked & (std[:-1] > 0))
    has_many_rows = len(new.real) >= _MIN_QUANTILE_ROWS
    min_error = _MIN_REWARD_ERROR if has_many_rows else _MIN_REWARD_ERROR_FEW_ROWS
    # Members that fit the reward poorly also agree on wrong predictions, so the ratio is higher.
    is_fitted = np.median(stored.error[:, -1]) < _MAX_FITTED_ERROR * std[-1]
    ratio = _ERROR_RATIO if is_fitted else 5 * _ERROR_RATIO

    def mark_mispredicted_rewards(quantile: float) -> np.ndarray:
        # Mispredicted dynamics, as on a plant that has drifted, cause reward errors too.
        drift = np.quantile(new.error[:, columns] / std[columns], quantile, 0).max(initial=0)
        stored_error = np.quantile(stored.error[:, -1], quantile)
        return new.error[:, -1] > max(ratio * stored_error, max(min_error, 2 * drift) * std[-1])

    yield -1, mark_mispredicted_rewards(0.5), 0.5
    if not has_many_rows:
        return
    # A good policy's rewards may be mostly zero, which hides a change of sign or scale.
    is_outside = (new.real[:, -1] < reward_range[0]) | (new.real[:, -1] > reward_range[1])
    yield -1, is_outside & mark_mispredicted_rewards(0.9), 0.1
    if reward_range[0] * reward_range[1] >= 0:  # All stored rewards have the same sign.
        yield -1, is_outside & (new.real[:, -1] * reward_range.sum() < 0), 0.5
    # A new policy can cause errors on most steps, but only changed dynamics on nearly all.
    thresholds = np.maximum(_ERROR_RATIO * np.median(stored.error, 0), _MIN_DYNAMICS_ERROR * std)
    for column in columns if check_dynamics else ():
        yield int(column), new.error[:, column] > thresholds[column], 0.9


def _compare_in_distribution(model: WorldModel, data: Dataset, rows: Transitions) -> _Comparison:
    """Compares the rows that are within the observation range of `data`, where members agree."""
    row_count = min(len(rows.reward), _ROW_COUNT)
    indices = np.linspace(0, len(rows.reward), row_count, endpoint=False, dtype=int)
    rows = select_steps(rows, np.resize(indices, _ROW_COUNT))  # A fixed shape compiles only once.
    low, high = model.spec.select_columns(data.ranges["observation"])
    frame = model.spec.layout.select_newest_frame(rows.observation)
    mask = ((frame >= low) & (frame <= high)).all(1) & (np.arange(_ROW_COUNT) < row_count)
    mask &= model.ensemble.compute_excess_disagreement(rows.observation, rows.action).numpy() == 0
    return _Comparison._make(field[mask] for field in _compare_predictions(model, rows))


def _compare_predictions(model: WorldModel, rows: Transitions) -> _Comparison:
    rows, width = Transitions._make(map(tf.constant, rows)), len(model.spec.layout.predicted)
    real, predicted = model.ensemble.compute_targets_and_predictions(rows)
    transition = rows.observation, rows.action, rows.next_observation
    reward = model.compute_reward(*transition, predicted[:, -1])
    return _Comparison(
        np.column_stack([real[:, :width], rows.reward]).astype(np.float64),
        np.column_stack([predicted[:, :width], reward]).astype(np.float64),
    )
