"""Detection of the header, which is the row that contains the configured column names."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from metrpo_tf.errors import UserError

MAX_TITLE_ROWS = 1000
_UNIT_SUFFIX = re.compile(r"\s*(\(.*\)|\[.*\]|(,| /| in) ?\S{1,8})$")
_NUMBER_OR_DATE = re.compile(r"[-+]?[.,]?\d[\d\s.,;|:/eETZ+-]*")


class Header(NamedTuple):
    """A row of a file, and the indices of the cells that match each configured name."""

    row_index: int
    cells: list[str]
    matches: dict[str, list[int]]

    @property
    def column_indices(self) -> dict[str, int]:
        """The index of the first cell that matches each name."""
        return {name: indices[0] for name, indices in self.matches.items()}


class Sheet(NamedTuple):
    """One table of a file. The columns of each block are labelled by their index in the header."""

    name: str
    header: Header
    blocks: Iterator[pd.DataFrame]
    first_row_number: int = 1
    prefers_decimal_point: bool = True  # If True, 1.650 is not ambiguous.


def normalize_name(name: str) -> str:
    """Removes differences in letter case, white space and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().strip("\ufeff# ").split())


def split_unit(cell: str) -> tuple[str, str]:
    """Splits a header cell such as `room (°C)` into the name and the unit, which may be empty."""
    name = _UNIT_SUFFIX.sub("", cell := cell.strip()[:200])
    return name, cell[len(name) :].strip()


def match_names(cells: Iterable[object], names: Sequence[str], row_index: int = 0) -> Header:
    """Matches exact names first, then names in another letter case, then names with a unit."""
    texts = ["" if cell is None else str(cell).strip() for cell in cells]
    normalized = [*map(normalize_name, texts)]
    matches: dict[str, list[int]] = {}
    for spellings in texts, normalized, [split_unit(text)[0] for text in normalized]:
        matched = {index for indices in matches.values() for index in indices}
        unmatched: dict[str, list[int]] = {}
        for index in sorted({*range(len(texts))} - matched):
            unmatched.setdefault(spellings[index], []).append(index)
        for name in names:
            spelling = name if spellings is texts else normalize_name(name)
            if name not in matches and spelling in unmatched:
                matches[name] = unmatched.pop(spelling)
    return Header(row_index, texts, matches)


def find_header(rows: Iterable[Sequence[object]], names: Sequence[str]) -> Header:
    """Returns the first row with the most `names`, or the first non-blank row if none has any."""
    best = Header(0, [], {})
    for row_index, cells in zip(range(MAX_TITLE_ROWS), rows, strict=False):
        header = match_names(cells, names, row_index)
        if len(header.matches) > len(best.matches) or not any(best.cells):
            best = header
        if len(best.matches) == len(names):
            break
    return best


def check_header(header: Header, names: Sequence[str], file_name: str) -> None:
    """Raises a `UserError` unless each of `names` is in `header` exactly once."""
    if not (cells := [cell[:60] for cell in header.cells if cell]):
        raise UserError(f"{file_name} is empty.")
    if not header.matches and all(map(_NUMBER_OR_DATE.fullmatch, cells)):
        raise UserError(
            f"{file_name} has no header row: it starts with the values {cells[:8]}. Add a first "
            f"row with the column names, which must include {[*names][:30]}."
        )
    for name in names:
        if name not in header.matches:
            similar = difflib.get_close_matches(name, cells, 1)
            hint = f" Did you mean {similar[0]!r}?" if similar else ""
            raise UserError(f"{file_name} has no column {name!r}. It has {cells[:30]}.{hint}")
        if len(numbers := [index + 1 for index in header.matches[name]]) > 1:
            raise UserError(f"{file_name} has the column {name!r} twice: as columns {numbers}.")


def find_time_columns(header: Header) -> list[int]:
    """Returns the indices of the columns that have a conventional name for the time."""
    pattern = r"(t|ts|time|date|date.?time|time.?stamp|step|seconds)(_s|_ms|_utc| ?[(\[].*)?"
    return [i for i, cell in enumerate(header.cells) if re.fullmatch(pattern, cell.lower())]
