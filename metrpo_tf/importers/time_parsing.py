"""Conversion of timestamps to seconds.

A timestamp is split into a time of day and a date, so that each distinct date is parsed only once.
"""

import contextlib
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from metrpo_tf.errors import UserError
from metrpo_tf.importers.header import Header
from metrpo_tf.importers.number_parsing import DescribeRow, match_pattern, to_mask, to_text
from metrpo_tf.importers.table import Logs, Table

_HOUR, _DAY = 3600, 86_400
_DEFAULT_DATE = pd.Timestamp("1900-01-01").timestamp()  # The date of a bare time, as in strptime.
_SPREADSHEET_EPOCH = pd.Timestamp("1899-12-30").timestamp()
_COMPACT_DATE = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
_DATE_PATTERN = rf"{_COMPACT_DATE}|\d+[-./]\w+[-./]\d+"
_TIMESTAMP_PATTERN = (
    r"(?i)^(?:(?P<date>.*?)(?:[\s,_T]+|\s-\s))??(?P<hour>\d{1,5}):(?P<minute>[0-5]?\d(?:[.,]\d+)?)"
    r"(?::(?P<second>[0-6]?\d(?:[.,]\d+|:\d{3})?))?\s*(?:(?P<meridiem>[AP])\.?M\b\.?)?"
    r"\s*(?P<zone_suffix>\D.*|\d{4})?$"
)
# These give the usual separators to forms such as 20260302T143000 and 02.03.2026 14.30.
_REWRITES = {
    r"(\d{8})(\d{4})": r"\1 \2",
    rf"({_DATE_PATTERN})[\sT_-]+(\d\d?)[-._:]?(\d\d)[-._:]?(\d\d)(\D|$)": r"\1 \2:\3:\4\5",
    rf"({_DATE_PATTERN})[\sT_-]+(\d\d?)[-._:]?(\d\d)$": r"\1 \2:\3",
}
_ZONE_PATTERN = re.compile(r"([A-Z]{1,5})? ?(?:([-+])(\d\d?):?(\d\d)?(?: \D+)?)?(?: ?(\d{4}))?")
# Hours from UTC. Any other abbreviation is read as UTC, so a change of zone appears as a gap.
_ZONE_HOURS = {
    **{"WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "MEZ": 1, "MESZ": 2, "EET": 2, "EEST": 3},
    **{"AST": -4, "ADT": -3, "EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6},
    **{"PST": -8, "PDT": -7, "AKST": -9, "AKDT": -8, "NST": -3.5, "NDT": -2.5},
    **{"ACST": 9.5, "ACDT": 10.5, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13},
}
_UNAMBIGUOUS_FORMATS = "%Y %m %d", "%Y%m%d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d"
_FORMATS_BY_ORDER = {
    "day first": ("%d %m %Y", "%d %m %y", "%d %m"),
    "month first": ("%m %d %Y", "%m %d %y", "%m %d"),
    "year first": ("%y %m %d",),
}
_TWO_FIELD_KEY = " |"  # The date key of a bare time such as 14:30, which may be hh:mm or mm:ss.
_FORMAT_ADVICE = "Set the format, as in Logs.time_format = '%d.%m.%Y %H:%M:%S'."


def is_numeric_time(cells: pd.Series, logs: Logs) -> bool:
    """Returns whether a time column `[B]` has plain numbers. A number like 20260302 is a date."""
    cell = str(next(iter(cells.dropna()[:1]), 0)).strip()
    is_number = bool(re.fullmatch(r"[-+−]?[\d,. ]*\d(e.?\d+)?", cell, re.IGNORECASE))
    is_date = re.fullmatch(rf"\d+\.\d\d?\.\d.*|{_COMPACT_DATE}( .*|\d{{4}}|\d{{6}})?", cell)
    return is_number and not (is_date or logs.time_format or cells.dtype.kind in "mM")


def find_date_column(rows: pd.DataFrame, time_index: int, header: Header) -> int | None:
    """Returns the index of the column with the dates of a time column that has bare times."""
    if match_pattern(to_text(rows[time_index]), r"^\s*\d\d?:\d\d").any():
        for index in rows:
            is_near = abs(index - time_index) == 1 or header.cells[index].lower() == "date"
            pattern = rf"^\s*({_DATE_PATTERN})( 00:00:00)?\s*$"
            if is_near and match_pattern(to_text(rows[index]), pattern).all():
                return index
    return None


def join_date(block: pd.DataFrame, time_index: int, date_index: int | None) -> pd.Series:
    """Returns the time column `[B]`, prefixed with the date column if there is one."""
    if date_index is None:
        return block[time_index]
    dates, times = (to_text(block[index]).to_pandas() for index in (date_index, time_index))
    return dates.str.strip().str.removesuffix(" 00:00:00") + " " + times


def convert_serial_days(table: Table) -> None:
    """Converts numeric times to seconds if they are days, as in a spreadsheet's serial numbers."""
    if table.times is not None and not table.time_unit:
        seconds = _DAY * table.times[np.isfinite(table.times)]
        # With multiples of 24, the unit might equally be hours, minutes or seconds.
        if np.allclose(seconds, seconds.round(), 0, 1e-4) and (seconds.round() % 24).any():
            table.times, table.time_unit = (_DAY * table.times).round() + _SPREADSHEET_EPOCH, " s"
            table.notes.append("The time column is read as a number of days.")


def parse_timestamps(cells: pd.Series, logs: Logs) -> np.ndarray:
    """Returns the seconds `[B]` of one block of timestamps `[B]`."""
    parser, zeros = TimestampParser("", logs), np.zeros(len(cells), int)
    seconds, codes = parser.parse_block(cells, str)
    parser.add_dates(Table("", {}, [""], zeros, zeros, zeros, times=seconds), codes)
    return seconds


class TimestampParser:
    """Parses the time column of all files, since a later date may show the order of its fields."""

    def __init__(self, name: str, logs: Logs) -> None:
        self._name, self._time_format = name, logs.time_format or ""
        self._missing = pa.array(["", *logs.missing], pa.large_string())
        self._codes: dict[str, int] = {}  # By the key "date|zone". Code 0 means no date to add.
        self._first_cells: list[str] = []  # A description of the first cell with each code.

    def parse_block(
        self, cells: pd.Series, describe_row: DescribeRow
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns seconds `[B]`, and the codes `[B]` of the dates that `add_dates` adds to them."""
        codes = np.zeros(len(cells), np.int32)
        if cells.dtype.kind in "mM":
            return _to_seconds(cells), codes
        if cells.dtype.kind == "f" and (cells.dropna() % 1 == 0).all():
            cells = cells.astype("Int64")
        text, seconds = to_text(cells), np.full(len(cells), np.nan)
        # A cell that does not match the format, such as 24:00, falls through to the general parser.
        with contextlib.suppress(ValueError):
            if not self._time_format:
                pc.cast(text[:50], pa.timestamp("ns"))  # A failing cast is slow on many cells.
                return _to_seconds(pc.cast(text, pa.timestamp("ns")).to_pandas()), codes
            stripped = pc.utf8_trim_whitespace(text).to_pandas()
            dates = pd.to_datetime(stripped, format=self._time_format, utc=True, errors="coerce")
            seconds = _to_seconds(dates)
        text = pc.utf8_trim(pc.utf8_normalize(text, "NFKC"), ' \t"')
        is_done = to_mask(pc.is_in(text.fill_null(""), self._missing)) | np.isfinite(seconds)
        if len(indices := np.flatnonzero(~is_done)):
            seconds[indices], keys = _split_timestamps(text.take(indices))
            key_indices, distinct_keys = pd.factorize(keys.to_pandas())
            first_indices = indices[np.unique(key_indices, return_index=True)[1]]
            for key, index in zip(distinct_keys, first_indices, strict=True):
                if key not in self._codes:
                    self._codes[key] = len(self._codes) + 1
                    cell = str(text[index])[:60]
                    self._first_cells.append(f"{describe_row(index)} has {cell!r} for {self._name}")
            codes[indices] = np.array([self._codes[key] for key in distinct_keys])[key_indices]
        return seconds, codes

    def add_dates(self, table: Table, codes: np.ndarray) -> None:
        """Adds the dates of the `codes` `[N]` to `table.times`, in place."""
        assert (times := table.times) is not None
        table.time_unit, is_minute_second_format = " s", self._time_format.startswith("%M")
        if code := self._codes.get(_TWO_FIELD_KEY):
            if not self._time_format:
                # A time of day has neither fractional minutes nor more than 24 hours.
                is_minute_second_format = ((times % 60 > 0) | (times > _DAY))[codes == code].any()
                table.notes.append(
                    f"{self._first_cells[code - 1]}, which is read as "
                    f"{'%M:%S' if is_minute_second_format else '%H:%M'}. "
                    "Logs.time_format overrides this."
                )
            times[codes == code] /= 60 if is_minute_second_format else 1
        if self._codes:
            times += self._resolve_dates(table, times, codes)[codes]
        # Bare times wrap around at midnight, and mm:ss wraps around after an hour.
        period = _HOUR if is_minute_second_format else _DAY
        if np.nanmax(abs(times[:: len(times) // 1000 + 1] - _DEFAULT_DATE), initial=0) <= period:
            times[np.isfinite(times)] = np.unwrap(times[np.isfinite(times)], period=period)

    def _resolve_dates(self, table: Table, times: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Returns the seconds of each date code, with the field order that best fits the rows."""
        first_field = "".join(re.findall("%([dmy])", self._time_format)[:1])
        orders = [order for order in _FORMATS_BY_ORDER if order.startswith(first_field)]
        candidates = {order: _parse_dates([*self._codes], order) for order in orders}
        if not (valid := {k: x for k, x in candidates.items() if np.isfinite(x).all()}):
            is_invalid = min((np.isnan(x[1:]) for x in candidates.values()), key=np.sum)
            raise UserError(
                f"{self._first_cells[is_invalid.argmax()]}, which is not a date or time in the "
                f"format of the other cells. {_FORMAT_ADVICE}"
            )
        # With day and month swapped, the step across midnight would last a month.
        rows = np.flatnonzero(codes[1:] != codes[:-1])
        rows = rows[table.file_indices[rows] == table.file_indices[rows + 1]]

        def count_jumps(dates: np.ndarray) -> tuple[int, int]:
            steps = dates[codes[rows + 1]] - dates[codes[rows]] + times[rows + 1] - times[rows]
            reversal_count = min((steps < 0).sum(), (steps > 0).sum())
            return reversal_count, (np.diff(np.sort(dates[1:])) > 1.5 * _DAY).sum()

        scores = {order: count_jumps(dates) for order, dates in valid.items()}
        best, *tied = [order for order in valid if scores[order] == min(scores.values())]
        if best == "day first" and "month first" in tied:
            self._report_ambiguity(table, np.array([valid[best][1:], valid["month first"][1:]]))
        return valid[best]

    def _report_ambiguity(self, table: Table, dates: np.ndarray) -> None:
        """Reports two interpretations `[2, codes]`. Raises if the file order depends on them."""
        if not (is_different := dates[0] != dates[1]).any():
            return
        code = is_different.argmax()
        interpretations = " or ".join(
            f"{pd.Timestamp(x, unit='s'):%d %B %Y}" for x in dates[:, code]
        )
        message = f"{self._first_cells[code]}, which is ambiguous: {interpretations}."
        if len(table.file_names) > 1 and np.ptp(dates.argsort(kind="stable"), 0).any():
            raise UserError(f"{message} The order of the files depends on it. {_FORMAT_ADVICE}")
        table.notes.append(f"{message} Both give the same steps; the first is shown.")


def _to_seconds(times: pd.Series) -> np.ndarray:
    """Converts dates or durations `[B]` to seconds. A date with a zone is converted to UTC."""
    durations = np.asarray(pa.array(times))
    if durations.dtype.kind == "M":
        durations = durations - np.datetime64(0, "s")
    return durations / np.timedelta64(1, "s")


def _split_timestamps(text: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Returns the seconds since midnight `[B]` and the "date|zone" keys `[B]` of `text`."""
    if (parts := pc.extract_regex(text, _TIMESTAMP_PATTERN)).null_count:
        for pattern, replacement in _REWRITES.items():
            text = pc.replace_substring_regex(text, f"^(?:DT#)?{pattern}", replacement)
        parts = pc.extract_regex(text, _TIMESTAMP_PATTERN)
    date, *clock, meridiem, zone_suffix = (field.fill_null("") for field in parts.flatten())
    hour, minute, second = (
        pc.cast(pc.utf8_lpad(pc.replace_substring_regex(x, "[,:]", "."), 1, "0"), "f8").to_numpy()
        for x in clock
    )
    hour = np.where(
        match_pattern(meridiem, "."), hour % 12 + 12 * match_pattern(meridiem, "p"), hour
    )
    date = pc.if_else(parts.is_valid(), date, text)  # A bare date means midnight.
    keys = pc.binary_join_element_wise(date, zone_suffix, pa.scalar("|", text.type))
    keys = pc.if_else(match_pattern(text, r"^\d+:[\d.,]+$"), _TWO_FIELD_KEY, keys)
    return _HOUR * hour + 60 * minute + second, keys


def _parse_dates(keys: list[str], order: str) -> np.ndarray:
    """Returns 0 for code 0, then the midnight of each "date|zone" key in seconds, or NaN."""
    dates, offsets = [], []
    for date, _, zone_suffix in (key.rpartition("|") for key in keys):
        zone = _ZONE_PATTERN.fullmatch(zone_suffix)
        name, sign, hours, minutes, year = zone.groups("") if zone else [""] * 5
        offset = float(sign + (hours or "0")) + float(sign + (minutes or "0")) / 60
        offsets.append(_HOUR * (offset if sign else _ZONE_HOURS.get(name, 0)) if zone else np.nan)
        date = re.sub(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*", "", f"{date} {year}")
        words = [word[:3] if word.isalpha() else word for word in re.findall(r"[^\W_]+", date)]
        if words[1:] == ["day"] and words[0].isdecimal():  # A duration, as pandas writes it.
            offsets[-1], words = -_DAY * float(words[0]), []
        dates.append(" ".join(words) if words or re.search(r"^\s*$|day", date) else "?")
    texts = pd.Series(dates, dtype=object)
    seconds = np.where(texts == "", _DEFAULT_DATE, np.nan)
    for date_format in *_FORMATS_BY_ORDER[order], *_UNAMBIGUOUS_FORMATS:
        parsed = _to_seconds(pd.to_datetime(texts, format=date_format, errors="coerce"))
        seconds = np.where(np.isnan(seconds), parsed, seconds)
    return np.append(0, seconds - offsets)
