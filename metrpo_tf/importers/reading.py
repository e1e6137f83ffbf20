"""Conversion of the sheets of all files into one table of numbers."""

import contextlib
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from metrpo_tf.errors import UserError
from metrpo_tf.importers import formats, header, ordering, row_kinds, time_parsing
from metrpo_tf.importers.header import Sheet
from metrpo_tf.importers.number_parsing import Cells, DescribeRow, NumberColumn
from metrpo_tf.importers.row_kinds import RowKind
from metrpo_tf.importers.table import MAX_FILES, MAX_ROWS, Logs, Table, check_limit, fill_forward
from metrpo_tf.storage import atomic_io
from metrpo_tf.tasks.columns import Columns

_SAMPLE_ROWS, _MAX_UNIT_LENGTH = 200, 12


def read_table(paths: Sequence[Path], logs: Logs, roles: Columns) -> Table:
    """Returns the data rows of the files at `paths`, or of `logs.frame`, in stored order."""
    builder = _TableBuilder(logs, roles)
    if logs.frame is not None:
        builder.add_sheet(formats.read_frame(logs.frame, logs.name, builder.names, roles.time))
    for path in paths:
        with atomic_io.wrap_read_errors(path):
            for sheet in formats.read_sheets(path, logs, builder.names):
                builder.add_sheet(sheet)
    pa.default_memory_pool().release_unused()
    table = builder.build_table()
    if any(path.suffix.lower() in formats.WORKBOOK_SUFFIXES for path in paths) and not logs.period:
        time_parsing.convert_serial_days(table)
    return table


class _TableBuilder:
    """Converts sheets block by block, so that only the configured columns stay in memory."""

    def __init__(self, logs: Logs, roles: Columns) -> None:
        self._logs, self._roles = logs, roles
        numeric = [*roles.observations, *roles.actions, roles.reward, roles.terminated]
        self.names = [*dict.fromkeys(filter(None, [*numeric, roles.time, roles.episode]))]
        self._values: dict[str, list[np.ndarray]] = {name: [] for name in numeric if name}
        # A bytearray grows in place. Concatenating a list of blocks would double the memory.
        self._times, self._date_codes = bytearray(), bytearray()
        self._episode_ids, self._kinds = bytearray(), bytearray()
        self._row_numbers: list[np.ndarray] = []
        self._file_names: list[str] = []
        self._notes: list[str] = []
        self._units: dict[str, tuple[str, str]] = {}  # Each column's unit, and where it is stated.
        self._timestamps = time_parsing.TimestampParser(roles.time or "", logs)
        self._episode_codes: dict[str, int] = {}
        self._has_numeric_times: bool | None = None

    def add_sheet(self, sheet: Sheet) -> None:
        """Appends the rows of `sheet`, unless it has no data rows."""
        header.check_header(sheet.header, self.names, sheet.name)
        logs, roles, indices = self._logs, self._roles, sheet.header.column_indices
        columns = {x: NumberColumn(x, logs, sheet.prefers_decimal_point) for x in self._values}
        time_column = NumberColumn(roles.time or "", logs, sheet.prefers_decimal_point)
        time_index, date_index = indices.get(roles.time or ""), None
        row_number = sheet.first_row_number
        blocks = itertools.chain((block for block in sheet.blocks if len(block)), [None])
        for block, next_block in itertools.pairwise(blocks):
            assert block is not None
            check_limit(logs.name, len(self._kinds) + len(block), MAX_ROWS + MAX_FILES, "rows")

            def describe_row(index: int, start: int = row_number) -> str:
                return f"Row {start + index} of {sheet.name}"

            is_first, is_last = row_number == sheet.first_row_number, next_block is None
            cells = {name: Cells(block[indices[name]], logs) for name in columns}
            kinds = row_kinds.classify_rows(
                sheet, block, [*cells.values()], time_index, (is_first, is_last), describe_row
            )
            is_data = kinds == RowKind.DATA
            if is_first and is_last and not is_data.any():
                self._notes.append(f"{sheet.name} has no data rows, and is skipped.")
                return
            for index in [-1] * is_first + [*np.flatnonzero(kinds == RowKind.HEADER)]:
                self._check_units(sheet, block, kinds, index, describe_row(index))
            for name, column in columns.items():
                column.add_block(cells[name], is_data, describe_row)
            sample = block.iloc[np.flatnonzero(is_data)[:_SAMPLE_ROWS]] if is_first else None
            if time_index is not None:
                if sample is not None:
                    date_index = time_parsing.find_date_column(sample, time_index, sheet.header)
                times = time_parsing.join_date(block, time_index, date_index)
                self._add_times(times, is_data, time_column, describe_row)
            elif sample is not None and not roles.episode:
                _check_row_order(sheet, sample, logs)
            if roles.episode:
                self._add_episode_ids(block[indices[roles.episode]].where(is_data))
            self._kinds += kinds.data
            row_number += len(block)

        marks = {"".join(x.buffers) for x in (*columns.values(), time_column)} - {".,"}
        for name, column in columns.items():
            self._values[name].append(column.build_values(marks))
        if self._has_numeric_times:
            self._times += time_column.build_values(marks).data
        self._row_numbers.append(np.arange(sheet.first_row_number, row_number, dtype=np.int32))
        self._file_names.append(sheet.name)
        for name, index in indices.items():
            cell = sheet.header.cells[index]
            if header.normalize_name(name) != header.normalize_name(cell):
                self._notes.append(f"The column {cell!r} is read as {name!r}.")

    def build_table(self) -> Table:
        """Returns the table of the data rows of all sheets."""
        roles, row_counts = self._roles, [*map(len, self._row_numbers)]
        kinds = np.frombuffer(self._kinds, np.int8)
        if kinds.all():
            raise UserError(f"{self._logs.name} has a header but no data rows.")
        table = Table(
            self._logs.name,
            {name: _concatenate_and_clear(parts) for name, parts in self._values.items()},
            self._file_names,
            np.repeat(np.arange(len(row_counts), dtype=np.uint16), row_counts),
            _concatenate_and_clear(self._row_numbers),
            np.frombuffer(self._episode_ids or bytes(4 * len(kinds)), np.float32),
            roles.reward,
            roles.terminated,
            roles.episode,
            notes=[*dict.fromkeys(self._notes)],
        )
        if roles.time:
            table.times = np.frombuffer(self._times)
            table.times[np.isinf(table.times)] = np.nan
            if not self._has_numeric_times:
                self._timestamps.add_dates(table, np.frombuffer(self._date_codes, np.int32))
            if not np.isfinite(table.times).any():
                raise UserError(f"The column {roles.time!r} of {table.name} is empty.")
        if roles.episode:
            table.episode_ids = np.nan_to_num(fill_forward(table.episode_ids), nan=-1)
        row_kinds.remove_non_data_rows(table, kinds)
        return table

    def _check_units(
        self, sheet: Sheet, block: pd.DataFrame, kinds: np.ndarray, index: int, location: str
    ) -> None:
        """Compares the units in or below a header with those of the earlier headers.

        `index` is the header's row in `block`, or -1 for the header of `sheet`.
        """
        cells = sheet.header.cells if index < 0 else block.iloc[index]
        has_units_row = RowKind.TEXT in kinds[index + 1 : index + 2]
        for name in self._values:
            column = sheet.header.matches[name][0]
            _, unit = header.split_unit(cells[column])
            if not unit and has_units_row and pd.notna(cell := block[column].iat[index + 1]):
                unit = str(cell).strip()
            if 0 < len(_normalize_unit(unit)) <= _MAX_UNIT_LENGTH:
                first_unit, first_location = self._units.setdefault(name, (unit, location))
                if _normalize_unit(unit) != _normalize_unit(first_unit):
                    raise UserError(
                        f"The column {name!r} has two units: {first_unit!r} ({first_location}) and "
                        f"{unit!r} ({location}). Convert the values, and write the same unit."
                    )

    def _add_times(
        self, cells: pd.Series, is_data: np.ndarray, column: NumberColumn, describe_row: DescribeRow
    ) -> None:
        cells = cells if is_data.all() else cells.where(is_data)
        if self._has_numeric_times is None:
            self._has_numeric_times = time_parsing.is_numeric_time(cells, self._logs)
        if self._has_numeric_times:
            column.add_block(Cells(cells, self._logs), is_data, describe_row)
        else:
            seconds, codes = self._timestamps.parse_block(cells, describe_row)
            self._times += seconds.data
            self._date_codes += codes.data

    def _add_episode_ids(self, cells: pd.Series) -> None:
        indices, labels = pd.factorize(cells)
        known = self._episode_codes
        codes = [known.setdefault(str(x).strip().removesuffix(".0"), len(known)) for x in labels]
        self._episode_ids += np.array([*codes, np.nan], np.float32)[indices].data


def _normalize_unit(unit: str) -> str:
    """Removes the differences between spellings such as `°C`, `degC` and `[C]`."""
    return re.sub(r"^in |deg(rees?)?|[^\w%]|[_º]", "", unit.casefold())


def _concatenate_and_clear(parts: list[np.ndarray]) -> np.ndarray:
    """Concatenates `parts`, and clears the list to free its memory."""
    values = parts[0] if len(parts) == 1 else np.concatenate(parts)
    parts.clear()
    return values


def _check_row_order(sheet: Sheet, rows: pd.DataFrame, logs: Logs) -> None:
    """Raises a `UserError` if an unused time column of `rows` is in descending order."""
    for index in sorted({*rows} - {*sheet.header.column_indices.values()}):
        cells, times = rows[index], np.zeros(len(rows))
        if not time_parsing.is_numeric_time(cells, logs):
            with contextlib.suppress(UserError):  # The column has other text.
                times = time_parsing.parse_timestamps(cells, logs)
        elif index in header.find_time_columns(sheet.header):
            numbers = pd.to_numeric(cells.astype(str).str.replace(",", "."), errors="coerce")
            times = numbers.to_numpy(np.float64)
        if ordering.is_descending(times) and (np.diff(times) < 0).sum() > 2:
            name = sheet.header.cells[index]
            raise UserError(
                f"The unused time column {name!r} of {sheet.name} is descending. Set Columns.time "
                f"= {name!r} to read the rows in time order, or rename it if it is not the time."
            )
