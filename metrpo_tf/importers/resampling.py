"""Resampling of a table to one period, which is never shorter than that of a predicted column."""

import numpy as np

from metrpo_tf.errors import UserError
from metrpo_tf.importers.signals import estimate_quantile, get_predicted_names
from metrpo_tf.importers.table import MAX_ROWS, Table, check_limit
from metrpo_tf.tasks.task import Task

_MAX_INTERVAL = 1.5  # In periods. No value is held or interpolated over a longer interval.
_TIME_TOLERANCE = 1e-3  # In periods.


def resample_table(table: Table, task: Task, period: float, reference: str | None = None) -> None:
    """Replaces the rows of `table` by one row per period. No value crosses a gap.

    Args:
        table: The table, which is modified in place.
        task: Its roles decide whether a column is held, interpolated or averaged.
        period: In the unit of `table.times`, or in rows if there are no times.
        reference: A column with that period, whose sample times become the new rows. By default,
            the rows are evenly spaced from the start of each segment without a gap.
    """
    if table.times is not None:
        table.remove_rows(~np.isfinite(table.times), "rows without a time")
    # The clock never decreases, and has a gap wherever an episode ends.
    steps = np.ones(len(table) - 1) if table.times is None else np.diff(table.times)
    steps[(steps < 0) | table.find_boundaries() | table.find_terminations()[:-1]] = 100 * period
    clock, tolerance = np.append(0, np.cumsum(steps)), _TIME_TOLERANCE * period
    if reference:
        grid = clock[~np.isnan(table.columns[reference])]
    else:
        grid = _build_grid(table, task, clock, period)
    rows = np.searchsorted(clock, grid + tolerance) - 1
    is_gap = np.diff(grid) > _MAX_INTERVAL * period
    columns = {}
    for name, values in table.columns.items():
        if name == table.terminated_name:
            terminal_rows = np.searchsorted(grid, clock[table.find_terminations()] + tolerance) - 1
            columns[name] = np.isin(np.arange(len(grid)), terminal_rows)
        elif np.isnan(values).all():
            columns[name] = values[rows]
        elif name in task.column_settings.external:
            columns[name] = _Signal(clock, values, period).hold_value(grid)
        elif name in task.observation_names:
            columns[name] = _Signal(clock, values, period).interpolate_value(grid)
        else:
            ends = np.append(np.where(is_gap, grid[:-1], grid[1:]), grid[-1])
            columns[name] = _Signal(clock, values, period).compute_mean(grid, ends)
    table.select_rows(rows)
    table.columns = {name: values.astype(np.float32) for name, values in columns.items()}
    if table.times is None:
        table.add_episode_starts(np.append(False, is_gap))
    else:
        table.times += grid - clock[rows]
    unit = " rows" if table.times is None else table.time_unit
    table.notes.append(
        f"The rows are resampled to {period:.4g}{unit}, the period of {reference or 'the model'}, "
        "with the mean action and reward of each step. Run the policy at that period."
    )


def _build_grid(table: Table, task: Task, clock: np.ndarray, period: float) -> np.ndarray:
    """Returns evenly spaced times `[M]` in each gapless segment of the first predicted column."""
    for name in reversed(get_predicted_names(task)):
        if not len(times := clock[~np.isnan(table.columns[name])]):
            raise UserError(f"The column {name!r} of {table.name} is empty.")
        if (interval := estimate_quantile(np.diff(times), 0.5)) > 1.1 * period:
            raise UserError(
                f"Logs.period = {period:g} is shorter than the median sampling interval of {name}, "
                f"{interval:.4g}{table.time_unit}. Upsampling is not supported."
            )
    is_gap = np.diff(times) > _MAX_INTERVAL * period
    starts, stops = times[np.append(True, is_gap)], times[np.append(is_gap, True)]
    counts = 1 + np.floor((stops - starts) / period + _TIME_TOLERANCE).astype(int)
    check_limit(f"{table.name}, after resampling,", counts.sum(), MAX_ROWS, "rows")
    indices = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.repeat(starts, counts) + period * indices


class _Signal:
    """The non-blank samples of a column. Each method returns NaN where no sample is near."""

    def __init__(self, times: np.ndarray, values: np.ndarray, period: float) -> None:
        self._times, self._tolerance = times[~np.isnan(values)], _TIME_TOLERANCE * period
        self._values = np.where(np.isinf(values), np.nan, values)[~np.isnan(values)].astype(float)
        self._intervals = np.diff(self._times, append=np.inf)
        self._max_age = _MAX_INTERVAL * max(period, estimate_quantile(self._intervals[:-1], 0.5))

    def hold_value(self, times: np.ndarray) -> np.ndarray:
        """Returns the zero-order hold `[M]` at `times` `[M]`."""
        index, age = self._find_previous_sample(times)
        return np.where(abs(age) <= self._max_age, self._values[index], np.nan)

    def interpolate_value(self, times: np.ndarray) -> np.ndarray:
        """Returns the linear interpolation `[M]` at `times` `[M]`."""
        index, age = self._find_previous_sample(times)
        interpolated = np.interp(times, self._times, self._values, left=np.nan)
        interpolated[self._intervals[index] > self._max_age] = np.nan
        return np.where(abs(age) <= self._tolerance, self._values[index], interpolated)

    def compute_mean(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Returns the mean `[M]` of the zero-order hold from `starts` `[M]` to `ends` `[M]`."""
        first, first_age = self._find_previous_sample(starts)
        last, last_age = self._find_previous_sample(ends, -1)
        is_invalid = np.isnan(self._values) | (self._intervals > self._max_age)
        durations = np.where(is_invalid, 0, self._intervals)
        areas = np.append(0, np.cumsum(np.nan_to_num(self._values) * durations))
        with np.errstate(invalid="ignore"):  # The age is infinite before the first sample.
            area = areas[last] + self._values[last] * last_age
            area = area - areas[first] - self._values[first] * first_age
        mean = area / np.maximum(ends - starts, self._tolerance)
        invalid_counts, start_values = np.append(0, np.cumsum(is_invalid)), self.hold_value(starts)
        mean[(invalid_counts[last] > invalid_counts[first]) | np.isnan(start_values)] = np.nan
        return np.where(last > first, mean, start_values)

    def _find_previous_sample(self, times: np.ndarray, side: int = 1) -> tuple[np.ndarray, ...]:
        """Returns the index and age of the last sample at (if `side` is 1) or before `times`."""
        index = np.searchsorted(self._times, times + side * self._tolerance) - 1
        return index.clip(0), np.where(index < 0, np.inf, times - self._times[index])
