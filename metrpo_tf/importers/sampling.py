"""Detection of the sampling period of a log, and of its gaps in time."""

import numpy as np

from metrpo_tf.errors import UserError
from metrpo_tf.importers import signals
from metrpo_tf.importers.resampling import resample_table
from metrpo_tf.importers.signals import compute_changes, estimate_quantile, split_windows
from metrpo_tf.importers.table import Logs, Table
from metrpo_tf.tasks.task import Task

_CLOCK_TICKS = 3600, 60, 1, 0.1, 0.01, 0.001
_WINDOW_STEPS, _PERIOD_TOLERANCE = 16, 0.08  # The tolerance is relative, for a window's median.
_MAX_OTHER_PERIOD_FRACTION, _MAX_GAP_FRACTION = 0.1, 0.25


def regularize_sampling(table: Table, task: Task, logs: Logs) -> tuple[float | None, np.ndarray]:
    """Resamples `table` if it has several rates. Returns the period and a gap mask `[N - 1]`."""
    if logs.period and table.times is None:
        raise UserError(f"Logs.period = {logs.period:g} requires Columns.time.")
    slow_periods = {} if table.has_exact_transitions else _find_slow_columns(table, task)
    if slow_periods and not logs.period:
        name = max(slow_periods, key=slow_periods.__getitem__)
        resample_table(table, task, slow_periods[name], name)
    if table.times is None:
        return None, np.zeros(len(table) - 1, bool)
    if not slow_periods:
        _undo_rounding(table, task)
    if not (period := logs.period):
        durations = _compute_durations(table)
        period, has_other_period = _find_periods(durations, table)
        other_period, unit = estimate_quantile(durations[has_other_period], 0.5), table.time_unit
        if has_other_period.mean() <= _MAX_OTHER_PERIOD_FRACTION:
            reason = f"a step with a period of {other_period:.4g}, not {period:.4g}{unit}"
            table.record_exclusion(
                np.append(False, has_other_period), reason, f"Excluded as {reason}"
            )
            if (
                is_gap := _find_gaps(durations, period) | has_other_period
            ).mean() > _MAX_GAP_FRACTION:
                raise UserError(
                    f"{is_gap.mean():.0%} of the steps in {table.name} differ from the median, "
                    f"{period:g}{unit}, by over half. Set Logs.period to resample the rows, or "
                    "omit Columns.time if they are evenly spaced."
                )
            return float(np.mean(durations, where=np.isfinite(durations) & ~is_gap)), is_gap
        short_period, period = sorted([period, other_period])
        table.notes.append(
            f"The period of {table.name} changes between {short_period:.4g}{unit} and {period:.4g}"
            f"{unit}, near row {table.row_numbers[2 + np.diff(has_other_period).argmax()]}."
        )
        if (ratio := period / short_period) < 1.5 or abs(ratio - round(ratio)) > 0.02:
            raise UserError(
                f"{table.notes[-1]} A model has one period. Use one part of the log, or set "
                f"Logs.period = {period:.4g} to interpolate all rows to that period."
            )
    resample_table(table, task, period)
    return period, _find_gaps(_compute_durations(table), period)


def _compute_durations(table: Table) -> np.ndarray:
    """Returns the duration `[N - 1]` of each step, with NaN between episodes."""
    assert table.times is not None
    durations = np.diff(table.times)
    durations[table.find_boundaries()] = np.nan
    return durations


def _find_gaps(durations: np.ndarray, period: float) -> np.ndarray:
    return (durations < period / 2) | (durations > 1.5 * period)


def _find_periods(durations: np.ndarray, table: Table) -> tuple[float, np.ndarray]:
    """Returns the main period, and a mask `[N - 1]` of the steps in segments with another one."""
    is_finite, has_other_period = np.isfinite(durations), np.zeros(len(durations), bool)
    durations = durations if is_finite.all() else durations[is_finite]
    if (period := estimate_quantile(durations, 0.5)) <= 0:
        raise UserError(
            f"Most rows of {table.name} are not later than the previous row, or start an episode. "
            "If the rows of several plants alternate, sort them by plant. If the timestamps lack "
            "seconds, export them with seconds, or omit Columns.time."
        )
    windows = split_windows(durations, _WINDOW_STEPS)
    if len(windows) < 2 or np.ptp(durations) < _PERIOD_TOLERANCE * period:
        return period, has_other_period
    medians = np.median(windows, 1)
    main_period = float(np.quantile(medians, 0.5, method="lower"))
    jitter = estimate_quantile(compute_changes(durations), 0.75)
    tolerance = _PERIOD_TOLERANCE * main_period + jitter
    # Lost samples also raise a median, but then the steps of the window differ from each other.
    is_deviant = abs(medians - main_period) > tolerance
    is_deviant[is_deviant] = (abs(windows[is_deviant] - main_period) > tolerance / 2).mean(1) > 0.9
    if main_period <= 0 or not is_deviant.any():
        return period, has_other_period
    is_near = np.convolve(np.append(is_deviant, False), [1, 1, 1], "same") > 0
    is_near = np.repeat(is_near, _WINDOW_STEPS)[: len(durations)]
    has_other_period[is_finite] = (
        is_near & (abs(durations - main_period) > tolerance / 2) & (durations > 0)
    )
    return main_period, has_other_period


def _find_slow_columns(table: Table, task: Task) -> dict[str, float]:
    """Returns the period of each predicted column that has blank rows between regular samples."""
    periods = {}
    for name in signals.get_predicted_names(task):
        if (is_blank := np.isnan(table.columns[name])).any():
            rows = np.flatnonzero(~is_blank)
            intervals = np.diff(rows if table.times is None else table.times[rows])
            period = estimate_quantile(intervals[np.isfinite(intervals)], 0.5)
            is_regular = abs(intervals - period) < period / 4
            if (is_regular & (np.diff(rows) > 1)).any() and is_regular.mean() > 0.75:
                periods[name] = period
    return periods


def _undo_rounding(table: Table, task: Task) -> None:
    """Spaces the times evenly if they have a fixed period but were written with too few digits.

    Rounded times stay within one clock tick of a straight line. Times with lost samples do not.
    """
    durations = _compute_durations(table)
    sample = durations[:100_000][np.isfinite(durations[:100_000])]
    ticks = [x for x in _CLOCK_TICKS if np.allclose(sample, x * np.round(sample / x), 0, 1e-5)]
    if not (len(sample) and ticks):
        return
    median = round(np.quantile(sample, 0.5, method="lower") / (tick := ticks[0]))
    if not 0 <= median <= 2:  # With a longer period, rounding is within the tolerance for jitter.
        return
    is_near = (durations > max(median - 1.5, -0.5) * tick) & (durations < (median + 1.5) * tick)
    counts = np.round(durations[is_near] / tick).astype(np.float32)
    if (deviation_count := (counts != median).sum()) < max(5, len(counts) / 200):
        return
    mean, deviations_per_window = counts.mean(dtype=np.float64), min(deviation_count, 16)
    size = deviations_per_window * len(counts) // deviation_count
    drift = np.cumsum(split_windows(counts, size) - np.float32(mean), 1)
    if np.median(np.ptp(drift, 1)) > np.sqrt(deviations_per_window) / 2:
        return
    # If the rows of several plants alternate, rows one tick apart are more alike than neighbours.
    for name in signals.get_predicted_names(task) if mean < 0.75 else ():
        values, stride = table.columns[name], round(1 / mean)
        if compute_changes(values[::stride]).mean() < 0.8 * compute_changes(values).mean():
            return
    table.times += np.append(0, np.cumsum(np.where(is_near, mean * tick - durations, 0)))
    table.notes.append(
        f"The times are rounded to {tick:g}{table.time_unit}, so the rows are treated as evenly "
        f"spaced, with a period of {mean * tick:.4g}{table.time_unit}."
    )
