"""The copy of its logs that a run stores, so that it can resume without the source files."""

import hashlib
import itertools
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from metrpo_tf.data.transitions import Transitions, concatenate_steps, select_steps
from metrpo_tf.errors import UserError
from metrpo_tf.importers.sources import list_files
from metrpo_tf.importers.table import Logs
from metrpo_tf.storage import atomic_io


class StoredLogs(NamedTuple):
    """Logged episodes and the hash of their source. The defaults describe a run without logs."""

    episodes: tuple[Transitions, ...] = ()
    digest: str = ""

    @classmethod
    def load(cls, path: Path) -> Self:
        """Returns the logs stored at `path`, or the defaults if the file does not exist."""
        if not path.exists():
            return cls()
        arrays = atomic_io.read_arrays(path)
        with atomic_io.wrap_read_errors(path):
            bounds, digest = itertools.pairwise([0, *arrays.pop("ends")]), str(arrays.pop("digest"))
            episodes = [select_steps(Transitions(**arrays), slice(*x)) for x in bounds]
        return cls(tuple(episodes), digest)

    def save(self, path: Path) -> None:
        """Writes the logs to `path`, unless they are empty or the file exists."""
        if self.episodes and not path.exists():
            ends = np.cumsum([len(episode.reward) for episode in self.episodes])
            rows = concatenate_steps(self.episodes)._asdict()
            atomic_io.write_arrays(path, {**rows, "ends": ends, "digest": self.digest})


def compute_digest(logs: Logs) -> str | None:
    """Returns a hash of the content of `logs`, or None if their source no longer exists."""
    if logs.frame is not None:
        hashes = pd.util.hash_pandas_object(logs.frame.select_dtypes(["number", "bool"]))
        return hashlib.sha256(hashes.to_numpy().tobytes()).hexdigest()
    try:
        files = [x for path in list_files(logs) for x in sorted(path.rglob("*")) or [path]]
    except UserError:
        return None
    digests = []
    for path in filter(Path.is_file, files):
        with atomic_io.wrap_read_errors(path), path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    combined_digest = hashlib.sha256("".join(digests).encode()).hexdigest()
    return digests[0] if len(digests) == 1 else combined_digest
