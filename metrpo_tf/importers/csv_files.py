"""A CSV reader that yields blocks of text cells."""

import codecs
import contextlib
import csv
import gzip
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from metrpo_tf.errors import UserError
from metrpo_tf.importers.header import MAX_TITLE_ROWS, Header, Sheet, find_header
from metrpo_tf.importers.number_parsing import TEXT_DTYPE, match_pattern, to_text
from metrpo_tf.importers.table import MAX_BYTES, MAX_ROWS, Logs, check_limit

_BLOCK_BYTES, _MAX_BLOCK_CELLS, _SEPARATORS = 2**20, 5 * 10**7, ",;\t| "


def read_csv(path: Path, logs: Logs, names: Sequence[str]) -> Iterator[Sheet]:
    """Yields the single table of a CSV file, which may be compressed with gzip."""
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    with open_file(path, "rb") as binary:
        is_utf16 = binary.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        _check_size(path, iter(lambda: binary.read(_BLOCK_BYTES), b""))
    encoding = "utf-16" if is_utf16 else logs.encoding
    # A byte in another encoding is harmless in a title, a unit or an unused column.
    with open_file(path, "rt", encoding=encoding, errors="replace") as file:
        lines = [*itertools.islice(file, logs.title_rows, logs.title_rows + MAX_TITLE_ROWS)]
        separator, header = _find_separator(lines, logs, names)
        if len(header.matches) < len(names) and re.search("[\0\ufffd]", "".join(header.cells)):
            raise UserError(
                f"{path} is not text in the encoding {encoding!r}. Save it as CSV in UTF-8, or set "
                "Logs.encoding, for example to 'cp1252'."
            )
        remaining = iter(lines)
        next(itertools.islice(_split_lines(remaining, separator), header.row_index, None), None)
        max_index = max(header.column_indices.values(), default=0)
        texts = _read_whole_rows("".join(remaining), file, separator, max_index)
        row_number = logs.title_rows + header.row_index + 2
        blocks = _parse_blocks(texts, separator, len(header.cells), path, row_number)
        yield Sheet(str(path), header, blocks, row_number, separator == ",")


def _check_size(path: Path, chunks: Iterable[bytes]) -> None:
    """Raises a `UserError` if a file exceeds a limit, before any of it is parsed."""
    byte_count = line_count = 0
    for chunk in chunks:
        line_end = ord("\n" if b"\n" in chunk else "\r")
        count = int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == line_end))
        check_limit(path, byte_count := byte_count + len(chunk), MAX_BYTES, "bytes")
        check_limit(path, (line_count := line_count + count) - MAX_TITLE_ROWS, MAX_ROWS, "rows")
        check_limit(path, 0 if count else len(chunk), _BLOCK_BYTES - 1, "bytes in a row")


def _find_separator(lines: list[str], logs: Logs, names: Sequence[str]) -> tuple[str, Header]:
    """Returns the separator that splits a row into the most `names`, and that row."""
    headers = {}
    for separator in [logs.separator] if logs.separator else _SEPARATORS:
        headers[separator] = Header(0, [], {})
        uncommented = (line.removeprefix("# ") for line in lines)  # As numpy.savetxt writes them.
        with contextlib.suppress(csv.Error):  # With this separator, a quote is not closed.
            headers[separator] = find_header(_split_lines(uncommented, separator), names)
        if len(headers[separator].matches) == len(names):
            break
    return max(headers.items(), key=lambda item: len(item[1].matches))


def _split_lines(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    if len(separator) > 1:  # A regular expression.
        return (re.split(separator, line.strip()) for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _read_whole_rows(text: str, file: TextIO, separator: str, min_separators: int) -> Iterator[str]:
    """Yields `text` and the rest of `file` in blocks, none of which ends inside a quoted cell.

    A quote that would merge two complete rows, each with at least `min_separators`, is a stray
    quote and becomes an apostrophe.
    """
    while text or (text := file.read(_BLOCK_BYTES) + file.readline()):
        if not (next_text := file.read(_BLOCK_BYTES) + file.readline()):
            text = _replace_truncated_line(text, separator)
        if '"' in text:
            lines, is_open = text.split("\n"), False
            next_lines = [*lines[1:-1], next_text.partition("\n")[0], ""]
            for index, line in enumerate(lines):
                if line.count('"') % 2:
                    pair = filter(str.strip, [line, next_lines[index]])
                    is_complete = all(x.count(separator) >= min_separators for x in pair)
                    is_opening = re.search(f'(^|{re.escape(separator)}) *"[^"]*("")*[^"]*$', line)
                    if is_open or (is_opening and not is_complete):
                        is_open = not is_open
                    else:
                        lines[index] = "'".join(line.rsplit('"', 1))
            text = "\n".join(lines)
            if is_open:
                if not next_text or len(text) >= 2 * _BLOCK_BYTES:
                    raise UserError(f"{file.name} has a quote that is never closed.")
                text += next_text
                continue
        yield text
        text = next_text


def _replace_truncated_line(text: str, separator: str) -> str:
    """Replaces a last line that lacks cells and a line break, since a value may be incomplete."""
    head, _, last_line = text.rpartition("\n")
    counts = [*map(len, _split_lines([head.rpartition("\n")[2], last_line], separator))]
    is_truncated = last_line.strip() and counts[-1] < counts[0] and not head.count('"') % 2
    # The replacement is a text-only row, which `classify_rows` excludes and reports.
    return head + "\ntruncated" if is_truncated else text


def _parse_blocks(
    texts: Iterable[str], separator: str, width: int, path: Path, row_number: int
) -> Iterator[pd.DataFrame]:
    for block in (_parse_rows(text, separator, width) for text in texts):
        for column in block.columns[width:]:
            if (is_long := match_pattern(to_text(block[column]), r"\S")).any():
                raise UserError(
                    f"Row {row_number + is_long.argmax()} of {path} has more cells than the "
                    f"header, which has {width}. Put quotes around cells with {separator!r}."
                )
        yield block if block.shape[1] == width else block.iloc[:, :width]
        row_number += len(block)


def _parse_rows(text: str, separator: str, width: int) -> pd.DataFrame:
    """Returns the cells of `text`, in at least `width` columns.

    Arrow is fast, but cannot pad or trim rows, so the `csv` module parses rows of unequal length.
    """
    if len(separator) == 1 and separator != " ":
        content, types = text.encode(), dict.fromkeys(map(str, range(width)), pa.large_string())
        with contextlib.suppress(pa.ArrowInvalid):
            table = pyarrow.csv.read_csv(
                pa.BufferReader(content),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(content) + 1, column_names=[*types]
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=separator, newlines_in_values=True, ignore_empty_lines=False
                ),
                pyarrow.csv.ConvertOptions(column_types=types, strings_can_be_null=True),
            )
            arrays = map(pd.arrays.ArrowStringArray, table.columns)
            return pd.DataFrame(dict(enumerate(arrays)), copy=False)
    rows = [*_split_lines(io.StringIO(text), separator)]
    check_limit("A block of rows", len(rows) * max(map(len, rows)), _MAX_BLOCK_CELLS, "cells")
    columns = itertools.zip_longest(*rows, [""] * width, fillvalue="")
    block = pd.DataFrame(dict(enumerate(columns)), dtype=TEXT_DTYPE)[:-1]
    return block.where(block != "")
