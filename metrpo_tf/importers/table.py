"""The settings of the log reader, and the table of numbers that it produces."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Self, TypeAlias

import numpy as np
import pandas as pd

from metrpo_tf.errors import UserError
from metrpo_tf.settings import Natural, Positive, configurable

MAX_BYTES, MAX_ROWS, MAX_FILES = 2 * 10**9, 10**7, 10**4
INVALID = np.inf  # Marks a bad reading. Unlike a blank cell (NaN), it is never forward-filled.
_MAX_LISTED_ROWS = 5

LogSource: TypeAlias = str | Path | Sequence[str | Path] | pd.DataFrame


class _FrameLabel(str):
    """Passes a DataFrame through gin, which stores only the label in a run's configuration."""

    frame: pd.DataFrame

    def __deepcopy__(self, memo: object) -> Self:
        return self


def to_path_setting(source: LogSource | None) -> str | list[str] | None:
    """Converts a `logs=` argument to a value for `Logs.path`, with absolute paths."""
    if isinstance(source, pd.DataFrame):
        label = _FrameLabel("the DataFrame")
        label.frame = source.copy()
        return label
    paths: Sequence = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(path, str | os.PathLike | None) for path in paths):
        raise UserError(f"logs must be a path, a list of paths or one DataFrame: {source!r:.80}")
    resolved = [str(Path(path).expanduser().resolve()) for path in paths if path]
    return resolved if len(resolved) > 1 else next(iter(resolved), None)


@configurable
class Logs:
    """The offline dataset: its location, and overrides for the inferred file format.

    `Columns` gives the roles of the columns.

    Args:
        path: Data source. A CSV, `.xlsx`, Parquet, `.npz` or HDF5 file, a Minari dataset, a
            directory, a glob, or a list of these.
        separator: CSV delimiter. By default, the character between the header's column names. A
            value of several characters is a regular expression.
        decimal: Decimal mark. If it is '.' and `thousands` is None, it is inferred from the cells.
        thousands: Thousands separator, or '' if there is none.
        title_rows: Number of rows to skip before searching for the header.
        encoding: Text encoding of CSV files. A UTF-16 byte-order mark takes precedence.
        missing: Missing-value markers, in addition to an empty cell, NaN, NA and similar text.
        time_format: `strptime` format of the time column. By default, it is inferred.
        period: Resampling period, in seconds or in the unit of a numeric time column.
        row_offsets: Row offset of each column that is logged one row late (1) or early (-1), such
            as {'heater': 1}. An offset of 0 disables the alignment check for that column.
    """

    def __init__(
        self,
        *,
        path: str | Sequence[str] | None = None,
        separator: str | None = None,
        decimal: str = ".",
        thousands: str | None = None,
        title_rows: Natural = 0,
        encoding: str = "utf-8-sig",
        missing: Sequence[str] = (),
        time_format: str | None = None,
        period: Positive | None = None,
        row_offsets: dict[str, Literal[-1, 0, 1]] | None = None,
    ) -> None:
        if len(decimal) != 1 or decimal in (thousands or ""):
            raise UserError(
                f"Logs.decimal={decimal!r} must be one character, and must differ from "
                f"Logs.thousands={thousands!r}."
            )
        self.frame = path.frame if isinstance(path, _FrameLabel) else None
        paths = [path] if isinstance(path, str) else path or ()
        self.paths = [Path(entry).expanduser() for entry in paths if entry]
        self.path = next(iter(self.paths), None)
        self.name = f"{self.path}" + f" and {len(self.paths) - 1} more" * (len(self.paths) > 1)
        self.separator, self.decimal, self.thousands = separator, decimal, thousands
        self.title_rows, self.encoding, self.missing = title_rows, encoding, [*missing]
        self.time_format, self.period, self.row_offsets = time_format, period, row_offsets or {}


class Exclusion(NamedTuple):
    """Rows that are excluded for one reason: their file indices `[B]` and row numbers `[B]`."""

    reason: str
    file_indices: np.ndarray
    row_numbers: np.ndarray


@dataclasses.dataclass
class Table:
    """The configured columns of all files as arrays `[N]`, with a record of each change to them."""

    name: str
    columns: dict[str, np.ndarray]
    file_names: list[str]
    file_indices: np.ndarray
    row_numbers: np.ndarray  # As a spreadsheet shows them.
    episode_ids: np.ndarray  # Each change of the value starts an episode.
    reward_name: str | None = None
    terminated_name: str | None = None
    episode_name: str | None = None
    times: np.ndarray | None = None
    time_unit: str = ""  # " s" for timestamps, and empty for plain numbers.
    has_exact_transitions: bool = False  # The source stores the next observation of each step.
    notes: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    exclusions: list[Exclusion] = dataclasses.field(default_factory=list)

    def __len__(self) -> int:
        return len(self.row_numbers)

    def select_rows(self, index: np.ndarray) -> None:
        """Keeps the rows of a mask or an index array. One column is copied at a time."""
        for name in self.columns:
            self.columns[name] = self.columns[name][index]
        for field in "file_indices", "row_numbers", "episode_ids", "times":
            if (values := getattr(self, field)) is not None:
                setattr(self, field, values[index])

    def remove_rows(self, mask: np.ndarray, reason: str) -> None:
        """Removes the rows of `mask` `[N]`, and records an exclusion and a note."""
        if mask.any():
            self.record_exclusion(mask, reason)
            self.notes.append(f"Rows skipped as {reason}: {self.describe_rows(mask)}.")
            self.select_rows(~mask)

    def find_boundaries(self) -> np.ndarray:
        """Returns a mask `[N - 1]` of the steps from one episode to the next."""
        return self.episode_ids[1:] != self.episode_ids[:-1]

    def add_episode_starts(self, is_start: np.ndarray) -> None:
        """Starts an additional episode at each row of the mask `is_start` `[N]`."""
        is_start = is_start | np.append(False, self.find_boundaries())
        self.episode_ids = np.cumsum(is_start, dtype=np.float32)

    def find_terminations(self) -> np.ndarray:
        """Returns a mask `[N]` of the rows whose action led to a terminal state."""
        flags = self.columns.get(self.terminated_name or "", np.zeros(len(self), bool))
        return (flags > 0) & (flags != INVALID)

    def find_complete_rows(self, names: Iterable[str]) -> np.ndarray:
        """Returns a mask `[N]` of the rows that have a value in each of the columns `names`."""
        return functools.reduce(np.logical_and, (np.isfinite(self.columns[x]) for x in names))

    def record_exclusion(self, mask: np.ndarray, reason: str, warning: str = "") -> None:
        """Records why the rows of `mask` `[N]` are excluded, and adds any `warning` about them."""
        if mask.any():
            self.exclusions += [Exclusion(reason, self.file_indices[mask], self.row_numbers[mask])]
            if warning:
                self.warnings.append(f"{warning}: {self.describe_rows(mask)}.")

    def find_excluded_rows(self) -> np.ndarray:
        """Returns a mask `[N]` of the rows that have a recorded exclusion."""
        if not self.exclusions:
            return np.zeros(len(self), bool)
        sources: list[Table | Exclusion] = [self, *self.exclusions]
        keys, *excluded = ((x.file_indices.astype(np.int64) << 32) + x.row_numbers for x in sources)
        return pd.Series(keys, copy=False).isin(np.concatenate(excluded)).to_numpy()

    def describe_row(self, index: int) -> str:
        """Returns the row number and the file of the row at `index`."""
        return f"Row {self.row_numbers[index]} of {self.file_names[self.file_indices[index]]}"

    def describe_rows(self, mask: np.ndarray) -> str:
        """Returns the number of rows in `mask` `[N]`, and the first few row numbers."""
        indices = np.flatnonzero(mask)
        labels = ", ".join(map(self.label_row, indices[:_MAX_LISTED_ROWS]))
        suffix = " and more" * (len(indices) > _MAX_LISTED_ROWS)
        return f"{len(indices):,} (row {labels}{suffix})" if labels else "none"

    def label_row(self, index: int) -> str:
        """Returns the row number at `index`, with the file's name if there are several files."""
        file_name = Path(self.file_names[self.file_indices[index]]).name
        return f"{self.row_numbers[index]}" + f" of {file_name}" * (len(self.file_names) > 1)


def fill_forward(values: np.ndarray, max_rows: int | None = None) -> np.ndarray:
    """Replaces each NaN of `values` `[N]` by the previous value, for at most `max_rows` rows."""
    return pd.Series(values, copy=False).ffill(limit=max_rows).to_numpy(copy=True)


def check_limit(name: str | Path, count: int, limit: int, unit: str) -> None:
    """Raises a `UserError` if the source `name` has a `count` of `unit` above `limit`."""
    if count > limit:
        raise UserError(f"{name} exceeds the limit of {limit:,} {unit}.")
