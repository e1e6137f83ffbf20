"""The layout of a run directory."""

import contextlib
import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from metrpo_tf.errors import UserError
from metrpo_tf.storage import atomic_io
from metrpo_tf.storage.checkpoints import Checkpoints
from metrpo_tf.storage.episode_store import EpisodeFileStore
from metrpo_tf.storage.manifest import RunManifest
from metrpo_tf.storage.policy_versions import PolicyVersions
from metrpo_tf.storage.rollback import RollbackPoints


class CorruptRun(UserError):
    """Files that a run needs are missing or unreadable."""


class RunDirectory:
    """Reads and writes a run. An iteration is finished once its checkpoint, its last file, exists.

    Args:
        root: The run's `root_dir`.
        lock_timeout: Seconds for which `lock` waits if another process holds the lock.
    """

    def __init__(self, root: str | Path, lock_timeout: float = 0) -> None:
        self.root, self._lock_timeout = Path(root).expanduser(), lock_timeout
        self.config_path = self.root / "config.gin"
        self.metrics_path = self.root / "metrics.csv"
        self.tensorboard = self.root / "tensorboard"
        self._state_dir = self.root / "checkpoints"
        self.logs_path = self._state_dir / "logs.npz"
        self.manifest = RunManifest(self.root)
        self.episodes = EpisodeFileStore(self._state_dir / "episodes")
        self.checkpoints = Checkpoints(self._state_dir, self.episodes)
        self.rollback = RollbackPoints(self._state_dir / "rollback")
        self.policies = PolicyVersions(self.root / "policy")

    def contains_run(self) -> bool:
        """Returns whether a run was started here. Raises `CorruptRun` if only part of one is."""
        if self.config_path.exists() and self.manifest.path.exists():
            return True
        paths = self.config_path, self.metrics_path, self.tensorboard, self.policies.directory
        for path in *paths, *self._state_dir.glob("[!.]*"):
            if path.exists() and path != self.manifest.path:
                raise CorruptRun(
                    f"Incomplete run in {self.root}: it has {path.relative_to(self.root)}, but "
                    "config.gin or checkpoints/run.json is missing. Use another root_dir."
                )
        return False

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """Holds the run's exclusive lock. Raises `DirectoryLocked` if another process has it."""
        message = f"Another process is training in root_dir={self.root}, and holds its lock."
        return atomic_io.lock_directory(self.root, message, self._lock_timeout)

    def write_configuration(self, config_text: str, manifest: Mapping[str, object]) -> None:
        """Writes `config.gin` and the manifest. A kill between the writes leaves a valid state."""
        if not self.config_path.exists():
            self.manifest.write(manifest)  # A directory with only a manifest counts as empty.
        atomic_io.write_bytes(self.config_path, config_text.encode())
        self.manifest.write(manifest)

    def write_metrics(self, rows: Sequence[Mapping[str, object]]) -> None:
        """Replaces `metrics.csv`. Its columns are the union of the rows' keys."""
        text = io.StringIO()
        writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
        atomic_io.write_bytes(self.metrics_path, text.getvalue().encode())

    def read_metrics(self, last_iteration: int) -> list[dict[str, str]]:
        """Returns the rows of `metrics.csv` up to and including `last_iteration`."""
        if not self.metrics_path.exists():
            return []
        with atomic_io.wrap_read_errors(self.metrics_path):
            rows = csv.DictReader(self.metrics_path.read_text(encoding="utf-8-sig").splitlines())
            return [row for row in rows if int(row["iteration"]) <= last_iteration]

    def rewind_to_iteration(self, iteration: int) -> None:
        """Deletes the policies, metrics and checkpoints after `iteration`. Keeps all episodes."""
        last_policy = self.policies.get_last_number()
        later_checkpoints = self.checkpoints.list_after(iteration)
        # At most two iterations may be lost: an unfinished one, and one with a corrupt checkpoint.
        if last_policy > iteration + 2 or (last_policy and len(later_checkpoints) > 1):
            raise CorruptRun(
                f"{self.root} has a policy of iteration {last_policy}, but no readable recent "
                "checkpoint. To retrain from its stored episodes, move policy/ away and resume."
            )
        rows = self.read_metrics(iteration)
        self.rollback.delete_after(iteration)
        atomic_io.remove_numbered_after(self.policies.directory, iteration)
        if rows:
            self.write_metrics(rows)
        elif self.metrics_path.exists():
            atomic_io.remove_path(self.metrics_path)
        for path in later_checkpoints:
            atomic_io.remove_path(path)
        stores = self.episodes, self.policies, self.rollback
        for path in self.root, self._state_dir, *(store.directory for store in stores):
            atomic_io.remove_temporary_files(path)
