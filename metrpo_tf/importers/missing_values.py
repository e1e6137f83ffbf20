"""Detection of sentinels and dropouts, and forward filling of columns that are logged on change."""

import numpy as np
import pandas as pd

from metrpo_tf.importers import signals
from metrpo_tf.importers.signals import MAX_SPIKE_ROWS, compute_changes, estimate_quantile
from metrpo_tf.importers.table import INVALID, Logs, Table, fill_forward
from metrpo_tf.tasks.readings import NEGATIVE_SENTINELS, SENTINEL_MAGNITUDES
from metrpo_tf.tasks.task import Task

_SENTINELS = np.concatenate([SENTINEL_MAGNITUDES, -SENTINEL_MAGNITUDES, NEGATIVE_SENTINELS])
_OVERLOAD_MAGNITUDE = 1e20  # An instrument reports an overload as a value such as 9.9e37.
_OUTLIER_FACTOR = 5  # An outlier's distance from the other values, as a multiple of their range.
_MAX_JUMP_FRACTION = 0.025  # Of the steps.


def remove_invalid_values(table: Table, task: Task, logs: Logs) -> None:
    """Marks the values in `Logs.missing`, the values outside a valid range, and sentinels."""
    codes = pd.to_numeric(pd.Series(logs.missing, dtype=object), errors="coerce").dropna()
    for name, values in table.columns.items():
        is_invalid = abs(values) > np.finfo(np.float32).max
        for code in codes:
            is_invalid |= np.isclose(values, code, rtol=1e-7, atol=0)
        if is_invalid.any():
            values = table.columns[name] = np.where(is_invalid, INVALID, values)
        if name in task.column_settings.valid_ranges:
            low, high = task.column_settings.valid_ranges[name]
            is_outside = np.isfinite(values) & ((values < low) | (values > high))
            _mark_missing(table, name, is_outside, f"{name} outside {low:g} to {high:g}")
        elif name != table.terminated_name:
            _mark_sentinels(table, task, name)


def remove_dropouts(table: Table, task: Task) -> None:
    """Marks the observations that jump to an implausible value, unless an input explains it."""
    external = task.column_settings.external
    # External columns come first, so that their dropouts do not count as changes of an input.
    for name in sorted(task.observation_names, key=lambda name: name not in external):
        if not (is_sample := np.isfinite(table.columns[name])).any():
            continue
        samples = table.columns[name][is_sample]
        edges, is_dropout = _find_dropouts(samples, name in external)
        if name in task.column_settings.valid_ranges:
            is_dropout &= np.diff(edges) <= MAX_SPIKE_ROWS
        if name not in external and len(runs := np.flatnonzero(is_dropout)):
            jumps = np.flatnonzero(is_sample)[edges[1:-1]] - 1
            is_jump = np.isin(np.arange(len(table) - 1), jumps)
            steps = jumps.take([runs - 1, runs], mode="clip")  # Into and out of each run.
            is_dropout[runs] = ~signals.InputChanges(table, task).find_responses(steps, is_jump)
        if is_dropout.any():
            mask = np.zeros(len(table), bool)
            mask[is_sample] = np.repeat(is_dropout, np.diff(edges))
            level = samples[edges[is_dropout.argmax()]]
            _mark_missing(table, name, mask, f"A dropout of {name} (to {level:g})")


def hold_sparse_columns(table: Table, task: Task) -> None:
    """Fills the blank cells of columns that are logged on change, and of inputs at a lower rate."""
    input_names = signals.get_input_names(task)
    for name in *input_names, *signals.get_predicted_names(task):
        values = table.columns[name]
        if (is_blank := np.isnan(values)).all() or not is_blank.any():
            continue
        rows = np.flatnonzero(~is_blank)
        intervals = np.diff(rows, append=len(table))
        interval = int(np.median(intervals))
        is_periodic = len(rows) >= 30 and interval > 1 and (intervals == interval).mean() > 0.8
        is_sparse_input = name in input_names and (
            (intervals > 1).mean() >= 0.5
            or (is_blank.mean() >= 0.5 and _has_plateaus(values[rows], intervals[:-1] > 1))
        )
        has_deadband, heartbeat = _detect_deadband(values[rows], rows)
        if is_sparse_input or (has_deadband and not is_periodic):
            table.columns[name] = fill_forward(values, 3 * interval if is_periodic else heartbeat)
            count = is_blank.sum() - np.isnan(table.columns[name]).sum()
            rate = f"every {interval} rows" if is_periodic else "on change"
            table.notes.append(
                f"{name} is logged {rate}: {count:,} blank cells are forward-filled."
            )


def _mark_missing(table: Table, name: str, mask: np.ndarray, reason: str) -> None:
    """Sets the cells of `mask` `[N]` to `INVALID`, and records an exclusion and a warning."""
    if mask.any():
        table.record_exclusion(mask, reason, f"{reason} is treated as a missing value")
        table.columns[name] = np.where(mask, INVALID, table.columns[name])


def _mark_sentinels(table: Table, task: Task, name: str) -> None:
    """Marks each conventional code that is far from the other values of the column `name`."""
    values = table.columns[name]
    is_finite = np.isfinite(values)
    is_error_code = is_finite & ((values <= -99) | (values >= 999))
    candidates = values[is_error_code].astype(np.float32)
    is_error_code[is_error_code] = np.isin(candidates, _SENTINELS) | (
        abs(candidates) >= _OVERLOAD_MAGNITUDE
    )
    if name == table.reward_name:
        is_error_code &= ~table.find_terminations() & (abs(values) >= 999)  # Penalties are valid.
    if not is_error_code.any() or not len(others := values[is_finite & ~is_error_code]):
        return
    low, high = others.min(), others.max()
    # The range of a few setpoints understates how far the next setpoint may be.
    scale = max(high - low, abs(high) * signals.is_piecewise_constant(others))
    for code in np.unique(values[is_error_code])[:100]:
        mask, distance = values == code, max(low - code, code - high)
        if name in task.action_names:
            index = task.action_names.index(name)
            low, high = task.actions.low[index], task.actions.high[index]
            is_sentinel = max(low - code, code - high) > 0.01 * (high - low)
        elif low == high and code > 0 and mask.mean() > 0.1 and (low == 0 or _count_runs(mask) > 2):
            is_sentinel = False  # A signal with two states, such as off and full scale.
        else:  # Codes with up to three digits are also common as valid values.
            is_sentinel = distance > (scale if -999 < code < 1000 else scale / 4) or code < 0 <= low
        if is_sentinel:
            _mark_missing(table, name, mask, f"{code:g} in {name}")


def _count_runs(mask: np.ndarray) -> int:
    return int(mask[0] + (mask[1:] & ~mask[:-1]).sum())


def _find_dropouts(values: np.ndarray, is_external: bool) -> tuple[np.ndarray, np.ndarray]:
    """Splits finite `values` `[S]` into R runs at their jumps, and classifies each run.

    A dropout is a run of one implausible value. It is either a spike, after which the signal
    returns, or a longer run of an error code.

    Returns:
        The indices `[R + 1]` of the runs' boundaries, and a mask `[R]` of the dropouts.
    """
    typical_change = signals.estimate_filtered_change(values)
    is_noisy, changes = typical_change > 0, compute_changes(values)
    jumps = np.flatnonzero(changes > signals.JUMP_FACTOR * typical_change)
    edges = np.concatenate([[0], jumps + 1, [len(values)]])
    level, maximum = (x.reduceat(values, edges[:-1]) for x in (np.minimum, np.maximum))
    before, after = values.take([edges[:-1] - 1, edges[1:]], mode="clip")
    is_constant, is_short = level == maximum, np.diff(edges) <= MAX_SPIKE_ROWS
    is_spike = is_constant & is_short & (abs(after - before) < abs(level - before) / 4)
    is_repeated = pd.Series(np.diff(edges)).groupby(level).transform("sum").to_numpy() > 3
    # Frequent jumps are part of the signal, unless they are spikes to one value.
    if len(jumps) - 2 * (is_spike & is_repeated).sum() > _MAX_JUMP_FRACTION * len(values):
        is_spike &= abs(level - before) > signals.JUMP_FACTOR * estimate_quantile(changes, 0.95)
    # A noisy measurement never holds a value exactly. An external input may hold a positive one.
    is_error_code = is_noisy & ((level <= -99) | ((level >= 99) & (not is_external)))
    is_error_code = (
        (is_error_code | (level <= -999) | (level >= 1e9)) & is_constant & is_repeated & ~is_spike
    )
    if not (is_other := ~is_spike & ~is_error_code).any():
        return edges, is_other

    low, high = level[is_other].min(), maximum[is_other].max()
    distance, span = np.maximum(low - level, level - high), high - low
    min_distance = span if is_noisy else _OUTLIER_FACTOR * max(span, abs(high)) or np.inf
    is_error_code &= (distance > min_distance) | (is_noisy & (level < 0) & (low >= 0))
    # In a piecewise constant column, a pulse is valid, and so is 0 if the column also holds it.
    is_zero = (level == 0) & (is_noisy or abs(level[is_other]).min() > 1)
    is_drop = is_noisy & (abs(level) < abs(before)) & (distance > span)
    is_outlier = (span > 0) & (distance > _OUTLIER_FACTOR * span) & (abs(level) >= 99)
    is_outlier &= before != 0  # A contact force is 0 between its spikes.
    is_sentinel = is_noisy & (np.isin(level, _SENTINELS) | ((level <= -99) & (low >= 0)))
    return edges, is_error_code | (is_spike & (is_zero | is_drop | is_outlier | is_sentinel))


def _has_plateaus(samples: np.ndarray, is_gap: np.ndarray) -> bool:
    """Returns whether the gaps `[S - 1]` between `samples` `[S]` are plateaus and not outages.

    A plateau is at a limit of the signal, or lies between two ramps that it connects.
    """
    changes, is_finite = compute_changes(samples), np.isfinite(samples)
    if is_gap.sum() < 2 or not is_finite.any() or (samples[1:] == samples[:-1]).any():
        return False
    is_at_limit = np.isin(samples[:-1], [samples[is_finite].min(), samples[is_finite].max()])
    is_reversal = np.diff(samples[1:] > samples[:-1]) & ~is_gap[1:] & ~is_gap[:-1]
    is_connected = changes <= 2 * estimate_quantile(changes[~is_gap], 0.95)
    return (is_at_limit | (is_connected & (is_reversal.mean() < 0.1)))[is_gap].mean() > 0.8


def _detect_deadband(samples: np.ndarray, rows: np.ndarray) -> tuple[bool, int | None]:
    """Detects a column that is logged when it has changed by a deadband, or at a heartbeat.

    Args:
        samples: The logged values `[S]`.
        rows: Their row indices `[S]`.

    Returns:
        Whether the column has a deadband, and its heartbeat interval in rows if it has one.
    """
    changes, intervals = compute_changes(samples), np.diff(rows)
    is_gap = intervals > 1
    long_interval = estimate_quantile(intervals[is_gap], 0.9)
    deadband = estimate_quantile(changes[(changes > 0) & (intervals < long_interval)], 0.1)
    # At a fixed rate, a value may repeat in any sample. On change, it repeats only at a heartbeat.
    spacings = np.diff(rows[1:][(changes < deadband / 2) & np.isfinite(samples[1:])])
    spacing = estimate_quantile(spacings, 0.1) if len(spacings) >= 4 else np.inf
    if spacing <= 0.8 * long_interval or estimate_quantile(intervals, 0.1) > 0.8 * long_interval:
        return False, None
    step_count = (is_gap & (changes > 0.9 * deadband) & (changes < 1.5 * deadband)).sum()
    has_deadband = step_count >= max(20, 0.15 * is_gap.sum())
    has_heartbeat = spacing < np.inf and (has_deadband or (changes == 0).sum() > len(spacings) / 2)
    return has_deadband, int(spacing) if has_heartbeat else None
