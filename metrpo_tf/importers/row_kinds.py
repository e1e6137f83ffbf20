"""Separation of data rows from units, repeated headers, statistics and footers."""

import enum
import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from metrpo_tf.errors import UserError
from metrpo_tf.importers.header import Sheet, match_names
from metrpo_tf.importers.number_parsing import Cells, DescribeRow, match_pattern, to_text
from metrpo_tf.importers.table import MAX_FILES, Table

_EDGE_ROWS = 30  # Statistics and footers are within this many rows of either end of a sheet.
_STATISTIC_PATTERN = (
    r"^\W*((grand )?totals?|sum|summe|gesamt|average|avg|mean|min|max|minimum|maximum|count"
    r"|median|std\w*|unique|top|freq|\d+%)\W*$"
)
_WORDS_PATTERN, _TIME_PATTERN = r"^\D*\pL\D*$", r"^\s*[-+]?\d|^\w{3,9},? .*\d:\d\d"


class RowKind(enum.IntEnum):
    """The content of a row below the header."""

    DATA, BLANK, TEXT, HEADER, SUMMARY = range(5)


_REASONS = {
    RowKind.TEXT: "text without numbers, such as units",
    RowKind.HEADER: "a repeated header",
    RowKind.SUMMARY: "statistics, a footer or a truncated line",
}


def classify_rows(
    sheet: Sheet,
    block: pd.DataFrame,
    columns: Sequence[Cells],
    time_index: int | None,
    is_at_edge: tuple[bool, bool],
    describe_row: DescribeRow,
) -> np.ndarray:
    """Returns the `RowKind` `[B]` of each row of a block.

    Args:
        sheet: The sheet that the block is from.
        block: B rows.
        columns: The numeric columns of the block.
        time_index: The index of the time column, if there is one.
        is_at_edge: Whether the block is the first of the sheet, and whether it is the last.
        describe_row: Gives a row's location for error messages.
    """
    kinds = np.zeros(len(block), np.int8)
    has_no_number = ~np.any([column.is_number for column in columns], 0)
    if len(indices := np.flatnonzero(has_no_number)):
        rows = block.iloc[indices]
        is_text = ~np.all([(x.is_blank | x.is_invalid)[indices] for x in columns], 0)
        if time_index is not None:
            times = to_text(rows[time_index])
            is_text |= match_pattern(times, r"\S")
            is_text |= np.any([x.is_invalid[indices] for x in columns], 0)
            is_text &= ~match_pattern(times, _TIME_PATTERN)
        kinds[indices[is_text]] = RowKind.TEXT
        is_blank = ~np.any([match_pattern(to_text(rows[x]), r"\S") for x in rows], 0)
        kinds[indices[is_blank]] = RowKind.BLANK
        for index in indices[is_text][: 10 * MAX_FILES]:
            matches = match_names(block.iloc[index], [*sheet.header.matches]).matches
            if matches == sheet.header.matches:
                kinds[index] = RowKind.HEADER
            elif len(matches) == len(sheet.header.matches):
                raise UserError(
                    f"{describe_row(index)} repeats the header with the columns in another order. "
                    "Split the file at that row."
                )
    head, tail = np.arange(len(block))[:_EDGE_ROWS], np.arange(len(block))[::-1][:_EDGE_ROWS]
    edges = (head, kinds != RowKind.DATA), (tail, has_no_number)
    for edge, is_skipped in itertools.compress(edges, is_at_edge):
        is_summary = is_skipped[edge] | _find_labels(block.iloc[edge], time_index)
        edge = edge[np.logical_and.accumulate(is_summary)]
        kinds[edge[kinds[edge] == RowKind.DATA]] = RowKind.SUMMARY
    return kinds


def remove_non_data_rows(table: Table, kinds: np.ndarray) -> None:
    """Removes the rows whose `RowKind` `[N]` is not `DATA`, and records the reasons."""
    if not len(indices := np.flatnonzero(kinds)):
        return
    for kind, reason in _REASONS.items():
        table.record_exclusion(kinds == kind, reason)
    if (is_listed := kinds > RowKind.BLANK).any():
        table.notes.append(f"Rows without data, skipped: {table.describe_rows(is_listed)}.")
    if table.times is None:
        # A text or empty row may replace a sample, and there is no time to show the gap.
        is_start = np.zeros(len(table), bool)
        runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
        is_double_spaced = len(runs) > 0.9 * (len(table) - len(indices)) - 1
        gap_kinds = [RowKind.TEXT] if is_double_spaced else [RowKind.TEXT, RowKind.BLANK]
        last_data = np.flatnonzero(kinds == RowKind.DATA)[-1]
        for run in runs:
            is_start[run[-1]] = kinds[run].max() in gap_kinds and 0 < run[0] < last_data
        if is_start.any():
            rows = table.describe_rows(is_start)
            table.notes.append(f"Text or empty rows end an episode, as there are no times: {rows}.")
        table.add_episode_starts(is_start)
    table.select_rows(kinds == RowKind.DATA)


def _find_labels(rows: pd.DataFrame, time_index: int | None) -> np.ndarray:
    """Returns a mask `[B]` of the rows with a unique label in the first or the time column."""
    has_label = np.zeros(len(rows), bool)
    for index in {rows.columns[0], time_index} - {None}:
        text = to_text(rows[index])
        is_label = match_pattern(text, _STATISTIC_PATTERN)
        if index == time_index or match_pattern(text, r"\d").mean() > 0.5:
            is_label |= match_pattern(text, _WORDS_PATTERN)
        has_label |= is_label & ~text.to_pandas().duplicated(keep=False).to_numpy()
    return has_label
