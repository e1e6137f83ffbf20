"""Sorting of the rows of all files by time, and removal of duplicate rows."""

import itertools

import numpy as np

from metrpo_tf.importers.table import Table


def order_rows(table: Table) -> None:
    """Reverses newest-first files, sorts the files by time, and removes duplicate rows."""
    is_file_start = np.append(True, table.file_indices[1:] != table.file_indices[:-1])
    if table.times is None:
        table.add_episode_starts(is_file_start)
        return
    start_times = {}
    for start, stop in itertools.pairwise([*np.flatnonzero(is_file_start), len(table)]):
        rows = range(start, stop)[:: -1 if is_descending(table.times[start:stop]) else 1]
        start_times[rows] = np.fmin.reduce(table.times[start:stop], initial=np.inf)
    ranges = sorted(start_times, key=start_times.__getitem__)
    if is_reversed := any(rows.step < 0 for rows in ranges):
        table.notes.append("The newest row is first, so the rows are read in reverse.")
    if is_reversed or ranges != [*start_times]:
        indices = [np.arange(rows.start, rows.stop, rows.step, dtype=np.int32) for rows in ranges]
        table.select_rows(np.concatenate(indices))
    table.remove_rows(_find_duplicates(table), "duplicates of earlier rows")


def is_descending(times: np.ndarray) -> bool:
    """Returns whether over 90% of the changes of `times` `[N]` are decreases."""
    return (times[1:] < times[:-1]).sum() > 9 * (times[1:] > times[:-1]).sum()


def _find_duplicates(table: Table) -> np.ndarray:
    """Returns a mask `[N]` of the runs of rows that repeat earlier rows (overlapping exports)."""
    assert (times := table.times) is not None
    is_repeat = np.append(False, times[1:] <= np.fmax.accumulate(times)[:-1])
    if not len(repeats := np.flatnonzero(is_repeat)):
        return is_repeat
    originals = np.flatnonzero(~is_repeat & np.isfinite(times))
    originals = originals[np.searchsorted(times[originals], times[repeats])]
    columns = times, table.episode_ids, *table.columns.values()
    is_equal = np.all([(x[repeats] == x[originals]) | np.isnan(x[repeats]) for x in columns], 0)
    run_starts = np.flatnonzero(np.diff(repeats, prepend=-2) > 1)
    run_lengths = np.diff(run_starts, append=len(repeats))
    is_repeat[repeats] = np.repeat(np.logical_and.reduceat(is_equal, run_starts), run_lengths)
    # If the clock is coarser than the period, a plant in steady state also repeats rows.
    is_tie = times[repeats] == times[repeats - 1]
    if is_tie.any() and is_equal[is_tie].mean() < 0.9:
        is_repeat[repeats[is_tie]] = False
    return is_repeat
