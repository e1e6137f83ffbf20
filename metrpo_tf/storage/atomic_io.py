"""Atomic file operations: after a crash or a power loss, a path has its old or its new content."""

import contextlib
import io
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import numpy as np

from metrpo_tf.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

_TEMPORARY_PREFIX = ".metrpo-tmp-"


class WriteFailure(UserError):
    """A write failed, for example because the disk is full."""


class ReadFailure(UserError):
    """A file is missing or corrupt."""


class DirectoryLocked(UserError):
    """Another process holds the lock on a run's or a sweep's directory."""


@contextlib.contextmanager
def wrap_write_errors(path: Path, *other_errors: type[Exception]) -> Iterator[None]:
    """Converts `OSError` and `other_errors` into a `WriteFailure` that names `path`."""
    error_types: tuple[type[Exception], ...] = OSError, *other_errors
    try:
        yield
    except error_types as error:
        raise WriteFailure(f"Cannot write {path}: {_get_reason(error)}.") from error


@contextlib.contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Converts any exception except a `UserError` into a `ReadFailure` that names `path`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Parsers raise many different types for a corrupt file.
        raise ReadFailure(f"Cannot read {path}: {_get_reason(error)}.") from error


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or directory, then syncs it and renames it to `path`."""
    temporary_path = _create_temporary_path(path)
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            for entry in *temporary_path.rglob("*"), temporary_path:
                _sync_path(entry)
            temporary_path.replace(path)
        finally:
            _delete_path(temporary_path)
        _sync_path(path.parent)


@contextlib.contextmanager
def lock_directory(directory: Path, error_message: str, timeout: float = 0) -> Iterator[None]:
    """Creates `directory` and holds an exclusive lock on it.

    Raises:
        DirectoryLocked: With `error_message`, if the lock is not free within `timeout` seconds.
    """
    with wrap_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        try:
            acquired_lock = filelock.FileLock(directory / ".lock").acquire(timeout)
        except filelock.Timeout as error:
            raise DirectoryLocked(error_message) from error
    with acquired_lock:
        yield


def remove_path(path: Path) -> None:
    """Removes a file or directory atomically, by renaming it before the deletion."""
    with wrap_write_errors(path):
        _delete_path(path.replace(_create_temporary_path(path)))


def remove_temporary_files(directory: Path) -> None:
    """Deletes the temporary files of killed writers. The caller must hold the directory's lock."""
    with wrap_write_errors(directory):
        for path in directory.glob(f"{_TEMPORARY_PREFIX}*"):
            _delete_path(path)


def write_bytes(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def append_bytes(path: Path, content: bytes) -> None:
    """Appends `content` and syncs it. A partial write is truncated, so later appends are valid."""
    if not path.exists():
        return write_bytes(path, content)
    with wrap_write_errors(path), path.open("ab", buffering=0) as file:
        original_size = file.seek(0, os.SEEK_END)
        try:
            while content:
                content = content[file.write(content) :]
            os.fsync(file.fileno())
        except BaseException:
            file.truncate(original_size)
            raise


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Writes array-like values to an `.npz` archive, without pickle."""
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, **arrays)
    write_bytes(path, content.getvalue())


def write_table(path: Path, table: "pd.DataFrame") -> None:
    """Writes a CSV file. Text that a spreadsheet would run as a formula is escaped with `'`."""
    escaped_table = table.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    write_bytes(path, escaped_table.to_csv(index=False).encode())


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Reads every array of an `.npz` archive, which verifies all of its checksums."""
    with wrap_read_errors(path), path.open("rb") as file:
        return dict(np.lib.npyio.NpzFile(file, allow_pickle=False))


def read_json(path: Path) -> dict[str, Any]:
    with wrap_read_errors(path):
        return json.loads(path.read_bytes())


def list_numbered(directory: Path, suffix: str = "") -> dict[int, Path]:
    """Returns the entries named `<number><suffix>`, by number in ascending order."""
    paths = (x for x in directory.glob("*") if x.stem.isdecimal() and x.suffix == suffix)
    return dict(sorted((int(path.stem), path) for path in paths))


def remove_numbered_after(directory: Path, last_number: int, suffix: str = "") -> None:
    """Removes the entries of `list_numbered` above `last_number`, highest first."""
    for number, path in reversed(list_numbered(directory, suffix).items()):
        if number > last_number:
            remove_path(path)


def _get_reason(error: Exception) -> str:
    reason = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return reason.splitlines()[0].rstrip(".")


def _create_temporary_path(path: Path) -> Path:
    """Returns a unique sibling of `path` with its suffix, from which writers infer the format."""
    return path.with_name(f"{_TEMPORARY_PREFIX}{uuid.uuid4().hex}{path.suffix}")


def _delete_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _sync_path(path: Path) -> None:
    if os.name == "posix":  # Windows cannot fsync a directory or a read-only descriptor.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
