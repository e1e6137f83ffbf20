"""Atomic writes and directory locks."""

import pytest

from metrpo_tf.storage import atomic_io


def test_failed_write_leaves_directory_unchanged(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(atomic_io.WriteFailure), atomic_io.write_atomically(path) as temporary_path:
        temporary_path.write_bytes(b"partial")
        raise OSError
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_lock_is_exclusive(tmp_path):
    second_lock = atomic_io.lock_directory(tmp_path, "")
    with (
        atomic_io.lock_directory(tmp_path, ""),
        pytest.raises(atomic_io.DirectoryLocked),
        second_lock,
    ):
        pass


def test_remove_numbered_after_compares_numerically(tmp_path):
    for name in "2.npz", "9.npz", "10.npz", "11.jsonl", "logs.npz":
        (tmp_path / name).touch()
    atomic_io.remove_numbered_after(tmp_path, 2, ".npz")
    assert {path.name for path in tmp_path.iterdir()} == {"2.npz", "11.jsonl", "logs.npz"}
