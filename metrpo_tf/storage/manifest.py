"""A run's manifest, `run.json`: its format version, and the values that a resume must match."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from metrpo_tf.errors import UserError
from metrpo_tf.storage import atomic_io
from metrpo_tf.storage.migrations import FORMAT, check_format


class RunNotFound(UserError):
    """A directory that should contain a run does not."""


def check_run_exists(root: Path, parameter: str = "root_dir") -> None:
    """Raises `RunNotFound` if `root`, the value of the user's `parameter`, has no `config.gin`."""
    if not (root / "config.gin").exists():
        raise RunNotFound(f"No run found in {parameter}={root}: config.gin is missing.")


class RunManifest:
    def __init__(self, root: Path) -> None:
        self._root, self.path = root, root / "checkpoints/run.json"

    def write(self, entries: Mapping[str, object]) -> None:
        atomic_io.write_bytes(self.path, json.dumps({"format": FORMAT, **entries}).encode())

    def read(self) -> dict[str, Any]:
        """Returns the entries. Raises `UnsupportedFormat` if a newer release wrote them."""
        entries = atomic_io.read_json(self.path)
        check_format(entries["format"], self._root)
        return entries
