"""Stores each real episode in a file, which is written once, when the episode ends."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from metrpo_tf.console import logger
from metrpo_tf.data.transitions import Episode, Transitions, count_steps
from metrpo_tf.storage import atomic_io
from metrpo_tf.tasks.task import Task

_FILE_OVERHEAD_BYTES = 5500  # An archive's headers and its partly filled last disk block.
_MAX_RESERVED_FILES = 4000
_FINISHED_SUFFIX, _UNFINISHED_SUFFIX, _REJECTED_SUFFIX = ".npz", ".jsonl", ".rejected"


class EpisodeFileStore:
    """The `EpisodeStore` of a run. An unfinished episode is read up to its last appended step."""

    def __init__(self, directory: Path) -> None:
        self.directory, self._reserve_path = directory, directory.parent / ".reserve"

    def list_indices(self) -> list[int]:
        finished = atomic_io.list_numbered(self.directory, _FINISHED_SUFFIX)
        return sorted(finished | atomic_io.list_numbered(self.directory, _UNFINISHED_SUFFIX))

    def get(self, index: int) -> Episode | None:
        """Returns episode `index`, or None if its file is missing or unreadable."""
        paths = self._get_path(index), self._get_path(index, _UNFINISHED_SUFFIX)
        try:
            return self[index] if any(path.exists() for path in paths) else None
        except atomic_io.ReadFailure as error:
            logger.warning(f"{error.message} Episode {index} is treated as not collected.")
            return None

    def __getitem__(self, index: int) -> Episode:
        """Returns episode `index`. A rejected episode has no steps, so training skips it."""
        episode = self._read_episode(index)
        if self._get_path(index, _REJECTED_SUFFIX).exists():
            episode = Episode._make(field[:0] for field in episode)
            episode.interrupted = True
        return episode

    def __setitem__(self, index: int, episode: Episode) -> None:
        """Writes a finished episode. If the write fails, frees the reserved space and retries."""
        arrays = episode._asdict()
        if episode.initial_action is not None:
            arrays["initial_action"] = episode.initial_action
        if episode.interrupted:
            arrays["interrupted"] = True
        try:
            atomic_io.write_arrays(self._get_path(index), arrays)
        except atomic_io.WriteFailure:
            if not self._reserve_path.exists():
                raise
            self.release_space()
            self[index] = episode
        self._get_path(index, _UNFINISHED_SUFFIX).unlink(missing_ok=True)

    def append_step(self, index: int, step: Transitions, initial_action: np.ndarray | None) -> None:
        """Appends one step to the unfinished episode `index`, and syncs it to the disk."""
        fields = step if initial_action is None else (*step, initial_action)
        line = json.dumps([np.asarray(field, float).tolist() for field in fields]) + "\n"
        atomic_io.append_bytes(self._get_path(index, _UNFINISHED_SUFFIX), line.encode())

    def reject_episodes(self, indices: Iterable[int]) -> None:
        """Excludes episodes from the training data, but keeps their files."""
        for index in indices:
            atomic_io.write_bytes(self._get_path(index, _REJECTED_SUFFIX), b"")

    def accept_rejected(self, first_index: int) -> None:
        """Undoes `reject_episodes` for every index >= `first_index`."""
        atomic_io.remove_numbered_after(self.directory, first_index - 1, _REJECTED_SUFFIX)

    def count_rejected_steps(self, first_index: int) -> int:
        """Returns the total length of the rejected episodes with an index >= `first_index`."""
        indices = atomic_io.list_numbered(self.directory, _REJECTED_SUFFIX)
        return count_steps(self._read_episode(index) for index in indices if index >= first_index)

    def reserve_space(self, task: Task, step_count: int) -> None:
        """Preallocates disk space for `step_count` steps, in case the disk fills in collection."""
        size = 4 * step_count * (2 * task.full_observation_size + task.action_size + 2)
        size += _FILE_OVERHEAD_BYTES * min(step_count, _MAX_RESERVED_FILES)
        if not self._reserve_path.exists() or self._reserve_path.stat().st_size < size:
            # Random bytes, because some file systems allocate no blocks for zeros.
            atomic_io.write_bytes(self._reserve_path, os.urandom(size))

    def release_space(self) -> None:
        self._reserve_path.unlink(missing_ok=True)

    def _read_episode(self, index: int) -> Episode:
        path, unfinished_path = self._get_path(index), self._get_path(index, _UNFINISHED_SUFFIX)
        with atomic_io.wrap_read_errors(path):
            if path.exists() or not unfinished_path.exists():
                arrays = atomic_io.read_arrays(path)
            else:
                # Any text after the last newline is a step that a crash truncated.
                rows = [*map(json.loads, unfinished_path.read_bytes().split(b"\n")[:-1])]
                columns = zip(Episode._fields, zip(*rows, strict=False), strict=False)
                arrays = {name: np.array(column, np.float32) for name, column in columns}
                if len(rows[0]) > len(Episode._fields):
                    arrays["initial_action"] = np.array(rows[0][-1], np.float32)
            episode = Episode._make(arrays[name] for name in Episode._fields)
        episode.initial_action = arrays.get("initial_action")
        episode.interrupted = "interrupted" in arrays
        return episode

    def _get_path(self, index: int, suffix: str = _FINISHED_SUFFIX) -> Path:
        return self.directory / f"{index}{suffix}"
