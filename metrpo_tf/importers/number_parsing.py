"""Conversion of cells to numbers. The decimal mark is the one that makes all cells valid."""

import contextlib
import re
from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from metrpo_tf.errors import UserError
from metrpo_tf.importers.table import INVALID, Logs

_BLANK = ["", "nan", "-nan", "nat", "na", "n/a", "#n/a", "<na>", "null", "none"]
_INVALID_PATTERN = r"^(#.*[!?]|#+|[-–—?]+|[-+]?inf(inity)?)$"  # Such as a spreadsheet's #DIV/0!.
_REWRITES = [
    ("^(true|yes|on)$", "1"),
    ("^(false|no|off)$", "0"),
    ("−", "-"),
    (r"^\((.*)\)$|^(.*\d)-$", r"-\1\2"),
    *[(r"(\d)[ '’](\d{3})", r"\1\2")] * 2,  # Twice, since the matches overlap in 1 234 567.
]

TEXT_DTYPE = pd.StringDtype("pyarrow")
DescribeRow = Callable[[int], str]  # Maps the index of a row in its block to "Row 7 of log.csv".


def to_text(cells: pd.Series) -> pa.Array:
    """Converts `cells` `[B]` to Arrow strings, with nulls for missing values."""
    array = pa.array(cells.astype(TEXT_DTYPE), pa.large_string())
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def to_mask(flags: pa.Array) -> np.ndarray:
    """Converts Arrow booleans `[B]` to a NumPy mask, with False for nulls."""
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def match_pattern(text: pa.Array, pattern: str) -> np.ndarray:
    """Returns a mask `[B]` of the strings that contain the regular expression, in any case."""
    return to_mask(pc.match_substring_regex(text, pattern, ignore_case=True))


class Cells:
    """One column `[B]` of a block, with masks of its blank, invalid and numeric cells."""

    def __init__(self, cells: pd.Series, logs: Logs) -> None:
        self.original, self._logs, self._text, self._values = cells, logs, None, None
        if pd.api.types.is_numeric_dtype(cells):
            self._values = cells.to_numpy(np.float64, na_value=np.nan)
        else:
            self._text = pc.ascii_trim(to_text(cells), " ")
            with contextlib.suppress(pa.ArrowInvalid):
                pc.cast(self._text[:50], pa.float64())  # A failing cast is slow on many cells.
                self._values = pc.cast(self._text, pa.float64()).to_numpy(zero_copy_only=False)
        if self._values is not None:  # Plain numbers need no text processing.
            self.is_blank, self.is_invalid = np.isnan(self._values), np.zeros(len(cells), bool)
            self.is_number = ~self.is_blank
            return
        text = pc.utf8_lower(pc.utf8_trim(pc.utf8_normalize(self._text, "NFKC"), ' \t"'))
        missing = pa.array([entry.strip().lower() for entry in logs.missing], text.type)
        self.is_blank = to_mask(pc.is_in(text.fill_null(""), pa.array(_BLANK)))
        self.is_invalid = match_pattern(text, _INVALID_PATTERN) | to_mask(pc.is_in(text, missing))
        for pattern, replacement in _REWRITES if match_pattern(text, r"[^-\d.,]|-$").any() else ():
            text = pc.replace_substring_regex(text, pattern, replacement)
        self._text, marks = text, re.escape(".," + logs.decimal + (logs.thousands or ""))
        self.is_number = match_pattern(text, rf"^[-+]?[{marks}]?\d[\d{marks}]*(e[-+]?\d+)?$")

    def parse_values(self, mark: str) -> np.ndarray:
        """Returns the values `[B]` with the decimal mark `mark`, and NaN for other cells."""
        text, thousands = self._text, self._logs.thousands
        if self._values is not None and (
            text is None or mark == "." or not to_mask(pc.match_substring(text, ".")).any()
        ):
            return self._values
        if thousands is None:
            thousands = {".": ",", ",": "."}.get(mark, "")
        elif thousands:  # A configured separator is accepted in any position.
            text = pc.replace_substring(text, thousands, "")
        grouped = rf"|[1-9]\d{{0,2}}({re.escape(thousands)}\d{{3}})+" if thousands else ""
        pattern = rf"^[-+]?(\d*{grouped})({re.escape(mark)}\d*)?(e[-+]?\d+)?$"
        text = pc.if_else(match_pattern(text, pattern) & self.is_number, text, None)
        text = pc.replace_substring(text, thousands, "") if thousands else text
        return pc.cast(pc.replace_substring(text, mark, "."), "f8").to_numpy(zero_copy_only=False)


class NumberColumn:
    """Accumulates one column of one sheet, for each decimal mark that fits all cells so far."""

    def __init__(self, name: str, logs: Logs, prefers_decimal_point: bool) -> None:
        self._name, self._prefers_point, self._ambiguity = name, prefers_decimal_point, ""
        is_configured = logs.decimal != "." or logs.thousands is not None
        # The decimal marks share one buffer until their values differ.
        self.buffers = dict.fromkeys(logs.decimal if is_configured else ".,", bytearray())

    def add_block(self, cells: Cells, is_data: np.ndarray, describe_row: DescribeRow) -> None:
        """Appends the values of `cells` `[B]`, with NaN for the rows outside the mask `is_data`."""

        def describe_cell(index: int) -> str:
            cell = str(cells.original.iloc[index])[:60]
            return f"{describe_row(index)} has {cell!r} for {self._name}"

        is_value = is_data & ~cells.is_blank & ~cells.is_invalid
        values = {mark: cells.parse_values(mark) for mark in self.buffers}
        failures = {mark: np.isnan(values[mark]) & is_value for mark in values}
        self.buffers = {mark: x for mark, x in self.buffers.items() if not failures[mark].any()}
        if not self.buffers:
            raise UserError(
                f"{describe_cell(min(failures.values(), key=np.sum).argmax())}, which is not a "
                "number in the format of the other cells. If it marks a missing value, add it to "
                "Logs.missing. Logs.decimal and Logs.thousands set the format."
            )
        is_unchecked = len(self.buffers) == 2 and not self._ambiguity
        if is_unchecked and (is_different := (values["."] != values[","]) & is_value).any():
            index = is_different.argmax()
            self._ambiguity = (
                f"{describe_cell(index)}, which is ambiguous: {values['.'][index]:g} with a "
                f"decimal point, or {values[','][index]:g} with a decimal comma. Set "
                "Logs.thousands = ',' for the first, or Logs.decimal = ',' for the second."
            )
            comma_buffer = self.buffers.pop(",")
            if not self._prefers_point or "," in str(cells.original.iloc[index]):
                self.buffers[","] = comma_buffer.copy()
        for mark in [*self.buffers][: 2 if self._ambiguity else 1]:
            block = np.where(is_value, values[mark], np.nan)
            block[cells.is_invalid & is_data] = INVALID
            self.buffers[mark] += block.data

    def build_values(self, sheet_marks: set[str]) -> np.ndarray:
        """Returns the column `[N]`. `sheet_marks` are the decimal marks of unambiguous columns."""
        marks = sheet_marks if len(self.buffers) == 2 and self._ambiguity else [*self.buffers][:1]
        if len(marks) != 1:
            raise UserError(self._ambiguity)
        return np.frombuffer(self.buffers[next(iter(marks))])
