"""Expansion of `Logs.path` to a list of files."""

import glob
import itertools
import re
from pathlib import Path

from metrpo_tf.errors import UserError
from metrpo_tf.importers.formats import READERS
from metrpo_tf.importers.table import MAX_BYTES, MAX_FILES, Logs, check_limit
from metrpo_tf.storage import atomic_io

HDF5_SUFFIXES, _TEXT_SUFFIXES = (".h5", ".hdf5"), (".txt", ".dat", ".log")
_SUFFIXES = *READERS, *HDF5_SUFFIXES
_HIDDEN_PATTERN = re.compile(r"(^|/)(\.|~\$)")  # Excel names its lock files ~$NAME.


def list_files(logs: Logs) -> list[Path]:
    """Returns each file of `logs` once. A Minari dataset is listed as its data directory."""
    files: dict[Path, Path] = {}
    for path in logs.paths:
        with atomic_io.wrap_read_errors(path):
            files |= {
                x.resolve(): x for match in _expand_glob(path) for x in _expand_directory(match)
            }
        check_limit(logs.name, len(files), MAX_FILES, "files")
    for path in files.values():
        if not (path.is_file() or path.is_dir()):
            raise UserError(f"{path} is not a regular file.")
        check_limit(path, path.stat().st_size, MAX_BYTES, "bytes")
    return [*files.values()]


def _expand_glob(path: Path) -> list[Path]:
    if path.exists():
        return [path]
    # Brackets in the name of an existing directory are not part of the pattern.
    root = next(parent for parent in path.parents if parent.exists())
    matches = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    if not matches:
        raise atomic_io.ReadFailure(f"Cannot read {path}: No such file or directory.")
    return sorted((root / match for match in matches), key=_get_natural_sort_key)


def _expand_directory(path: Path) -> list[Path]:
    for directory in path / "data", path.parent if path.name == "main_data.hdf5" else path:
        has_episodes = (directory / "main_data.hdf5").exists() or (directory / "0").is_dir()
        if has_episodes and (directory / "metadata.json").exists():
            return [directory]
    if not path.is_dir():
        return [path]
    # Text files next to tables are usually notes, and subdirectories are usually archives.
    for pattern, suffixes in itertools.product(["*", "**/*"], [_SUFFIXES, _TEXT_SUFFIXES]):
        files = [x for x in path.glob(pattern) if x.suffix.lower() in suffixes and x.is_file()]
        files = [x for x in files if not _HIDDEN_PATTERN.search(x.relative_to(path).as_posix())]
        if files := [file for file in files if file.stat().st_size]:
            return sorted(files, key=_get_natural_sort_key)
    raise UserError(f"The directory {path} has no CSV, .xlsx, Parquet, .npz or HDF5 file.")


def _get_natural_sort_key(path: Path) -> list[str]:
    """Returns a key that sorts run2 before run10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", str(path))]
