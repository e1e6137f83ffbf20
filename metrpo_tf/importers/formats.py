"""Readers that yield each file format in blocks of rows, so that unused columns take no memory."""

import itertools
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from metrpo_tf.errors import UserError
from metrpo_tf.importers.csv_files import read_csv
from metrpo_tf.importers.header import Header, Sheet, find_header, find_time_columns, match_names
from metrpo_tf.importers.table import MAX_BYTES, MAX_ROWS, Logs, check_limit

_BLOCK_CELLS = 400_000
WORKBOOK_SUFFIXES = ".xlsx", ".xlsm"
_UNSUPPORTED_SUFFIXES = ".xls", ".ods", ".pkl", ".pickle", ".npy", ".mat", ".zip", ".feather"


def read_sheets(path: Path, logs: Logs, names: Sequence[str]) -> Iterator[Sheet]:
    """Yields the tables of a file. Each must be consumed before the next is requested."""
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise UserError(f"{path}: {suffix} files are not supported. Use CSV, .xlsx or Parquet.")
    return READERS.get(suffix, read_csv)(path, logs, names)


def read_frame(frame: pd.DataFrame, name: str, names: Sequence[str], time: str | None) -> Sheet:
    """Returns `frame` with its index as columns. An unnamed `DatetimeIndex` is named `time`."""
    if isinstance(frame.index, pd.DatetimeIndex) and time and not frame.index.name:
        frame = frame.rename_axis(None if match_names(frame.columns, [time]).matches else time)
    if {*frame.index.names} - {None, *frame.columns} or isinstance(frame.index, pd.DatetimeIndex):
        frame = frame.reset_index(allow_duplicates=True)
    blocks = _slice_rows(frame.set_axis(range(frame.shape[1]), axis=1))
    return Sheet(name, match_names(frame.columns, names), blocks)


def check_archive_size(path: Path) -> None:
    """Applies the size limit to the uncompressed content of a zip file."""
    with zipfile.ZipFile(path) as archive:
        check_limit(path, sum(member.file_size for member in archive.filelist), MAX_BYTES, "bytes")


def _get_block_size(column_count: int) -> int:
    return max(_BLOCK_CELLS // max(column_count, 8), 100)


def _slice_rows(frame: pd.DataFrame) -> Iterator[pd.DataFrame]:
    size = _get_block_size(frame.shape[1])
    return (frame.iloc[start : start + size] for start in range(0, len(frame), size))


def _batch_rows(rows: Iterator[Sequence[object]], column_count: int) -> Iterator[pd.DataFrame]:
    while batch := [*itertools.islice(rows, _get_block_size(column_count))]:
        yield pd.DataFrame(batch, dtype=object)


def _read_workbook(path: Path, logs: Logs, names: Sequence[str]) -> Iterator[Sheet]:
    """Yields the visible worksheets that have the most `names`."""
    import openpyxl

    check_archive_size(path)
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # About unsupported styles.
        headers = {}
        for worksheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            if worksheet.sheet_state == "visible":
                worksheet.reset_dimensions()  # Some programs store wrong dimensions.
                rows = worksheet.iter_rows(min_row=logs.title_rows + 1, values_only=True)
                headers[worksheet] = find_header(rows, names)
        for worksheet, header in headers.items():
            if len(header.matches) == max(len(other.matches) for other in headers.values()):
                name = f"{path}" + f" (sheet {worksheet.title})" * (len(headers) > 1)
                row_number, width = logs.title_rows + header.row_index + 2, len(header.cells)
                rows = worksheet.iter_rows(min_row=row_number, max_col=width, values_only=True)
                yield Sheet(name, header, _batch_rows(rows, width), row_number)


def _read_parquet(path: Path, logs: Logs, names: Sequence[str]) -> Iterator[Sheet]:
    import pyarrow.parquet

    with path.open("rb") as file:  # Given a path, pyarrow would also accept a remote address.
        parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**16)
        check_limit(path, parquet.metadata.num_rows, MAX_ROWS, "rows")
        header = match_names((schema := parquet.schema_arrow).names, names)
        dates = [i for i, field in enumerate(schema) if pyarrow.types.is_temporal(field.type)]
        indices = _select_columns(header, dates)
        columns = [schema[index].name for index in indices]
        batches = parquet.iter_batches(_get_block_size(len(columns)), columns=columns)
        blocks = (x.to_pandas(ignore_metadata=True).set_axis(indices, axis=1) for x in batches)
        yield Sheet(str(path), header, blocks)


def _read_npz(path: Path, logs: Logs, names: Sequence[str]) -> Iterator[Sheet]:
    check_archive_size(path)
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        header = match_names(archive.files, names)
        arrays = {index: archive[archive.files[index]] for index in _select_columns(header, [])}
    shapes = {name: arrays[index].shape for name, index in header.column_indices.items()}
    shape = next(iter(shapes.values()), (0,))
    if len({*shapes.values()}) > 1 or shape[1:] not in ((), (1,)) or not shape:
        raise UserError(f"The arrays of {path} must be flat and of equal length: {shapes}.")
    columns = {index: x.ravel() for index, x in arrays.items() if x.shape == shape}
    yield Sheet(str(path), header, _slice_rows(pd.DataFrame(columns, copy=False)))


def _select_columns(header: Header, date_indices: Sequence[int]) -> list[int]:
    """Returns the indices of the configured columns, and of those that may show the row order."""
    return sorted({*header.column_indices.values(), *date_indices, *find_time_columns(header)})


# The reader of each file suffix. A file with any other suffix is read as CSV.
READERS = {
    **dict.fromkeys([".csv", ".tsv", ".gz"], read_csv),
    **dict.fromkeys(WORKBOOK_SUFFIXES, _read_workbook),
    **dict.fromkeys([".parquet", ".pq"], _read_parquet),
    ".npz": _read_npz,
}
