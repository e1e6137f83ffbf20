"""Statistics of a column's changes, and the test for a response to an input."""

import functools
from collections.abc import Iterable

import numpy as np

from metrpo_tf.importers.table import Table
from metrpo_tf.tasks.task import Task

JUMP_FACTOR = 10  # A jump exceeds this multiple of the 95th percentile of a column's changes.
MAX_SPIKE_ROWS = 3
_DIRECT_LAG_COUNT, _MAX_LAG = 3, 30  # In rows from the change of an input to the response.
_MIN_INPUT_CHANGE = 0.01  # As a fraction of the input's range.
_MAX_SAMPLES, _MAX_WINDOWS = 200_000, 10_000


def get_predicted_names(task: Task) -> list[str]:
    """Returns the names of the observation columns that the model predicts."""
    return [task.observation_names[column] for column in task.predicted_columns]


def get_input_names(task: Task) -> list[str]:
    """Returns the names of the plant's inputs: the actions and the external columns."""
    return [*task.action_names, *task.column_settings.external]


def compute_changes(values: np.ndarray) -> np.ndarray:
    """Returns the absolute differences `[N - 1]` of `values` `[N]`, with 0 for unknown ones."""
    with np.errstate(invalid="ignore", over="ignore"):
        changes = abs(np.diff(values))
    changes[~np.isfinite(changes)] = 0
    return changes


def split_windows(values: np.ndarray, size: int) -> np.ndarray:
    """Returns the complete, non-overlapping windows `[N // size, size]` of `values` `[N]`."""
    return values[: len(values) // size * size].reshape(-1, size)


def estimate_quantile(values: np.ndarray, quantile: float) -> float:
    """Returns a quantile of `values` `[B]`, or 0 if `B` is 0. A large array is subsampled."""
    if len(values) > _MAX_SAMPLES:
        values = np.random.default_rng(0).choice(values, _MAX_SAMPLES)
    return float(np.quantile(values, quantile)) if len(values) else 0.0


def estimate_filtered_change(values: np.ndarray) -> float:
    """Returns the 95th percentile of the changes of finite `values` `[N]`, after a median filter.

    The filter removes spikes, so that frequent spikes do not raise the result.
    """
    if (count := len(values) - 2 * MAX_SPIKE_ROWS - 1) <= 0:
        return 0.0
    starts = np.random.default_rng(0).choice(count, min(count, _MAX_WINDOWS), replace=False)
    windows = values[starts[:, None] + np.arange(2 * MAX_SPIKE_ROWS + 2)]
    changes = np.median(windows[:, 1:], 1) - np.median(windows[:, :-1], 1)
    return estimate_quantile(abs(changes), 0.95)


def compute_step_sizes(columns: Iterable[np.ndarray]) -> np.ndarray:
    """Returns the norm `[N - 1]` of the normalized changes of `columns`, each `[N]`."""
    changes = map(compute_changes, columns)
    normalized = (x / (estimate_quantile(x[x > 0], 0.75) or 1) for x in changes)
    return functools.reduce(np.hypot, normalized)


def is_piecewise_constant(values: np.ndarray) -> bool:
    """Returns whether `values` `[N]` often repeat exactly, unlike a noisy measurement."""
    return bool((values[1:] == values[:-1]).sum() > len(values) / 4)


class InputChanges:
    """The rows in which an action or an external column has an unusually large change."""

    def __init__(self, table: Table, task: Task) -> None:
        self._table, self._task = table, task

    def find_responses(self, steps: np.ndarray, is_large: np.ndarray | None = None) -> np.ndarray:
        """Returns a mask `[B]` of the steps that follow a change of an input.

        Args:
            steps: Step indices `[B]`. With the shape `[2, B]`, both steps of a pair must follow
                changes of the same input at the same lag, as the edges of a pulse response do.
            is_large: A mask `[N - 1]` of the steps with a large response. If None, only
                the first `_DIRECT_LAG_COUNT` lags match. Otherwise a change in the same row, or
                a longer lag (dead time), also matches if most changes of that input have a large
                response at that lag.
        """
        steps = np.atleast_2d(steps)
        is_response = np.zeros(steps.shape[1], bool)
        for rows, min_lag, is_drift in self._input_changes if steps.size else ():
            for lag in range(min_lag, max(_MAX_LAG, self._task.window.history + 1)):
                if not (is_match := np.isin(steps - lag, rows).all(0)).any():
                    continue
                is_direct = 0 <= lag < _DIRECT_LAG_COUNT and not is_drift
                fraction = 0 if is_large is None else is_large.take(rows + lag, mode="clip").mean()
                is_response |= is_match & (is_direct or fraction > 0.5)
        return is_response

    @functools.cached_property
    def _input_changes(self) -> list[tuple[np.ndarray, int, bool]]:
        """For each input: the rows of its changes, its minimum lag, and whether it only drifts."""
        results = []
        for name in get_input_names(self._task):
            values = self._table.columns[name]
            changes, samples = compute_changes(values), values[np.isfinite(values)]
            span = np.ptp(samples) if len(samples) else 0
            jump_size = JUMP_FACTOR * estimate_filtered_change(samples)
            threshold = min(2 * estimate_quantile(changes, 0.9), jump_size)
            steps = np.flatnonzero(changes > max(threshold, _MIN_INPUT_CHANGE * span))
            # An action that changes in the row of a jump may be the controller's reaction to it.
            is_external = name in self._task.column_settings.external
            min_lag = -1 if is_external or is_piecewise_constant(values) else 0
            # A slow signal with few digits changes in small steps of one size.
            sizes = changes[steps]
            is_drift = is_external and len(sizes) and sizes.max() < min(1.5 * sizes.min(), span / 4)
            results.append((steps + 1, min_lag, bool(is_drift)))
        return results
