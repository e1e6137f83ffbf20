"""Rollback points: snapshots of the policy that was deployed before each `ControlLoop.improve`."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from metrpo_tf.errors import UserError
from metrpo_tf.storage import atomic_io


class RollbackPoints:
    """Stores `Policy.create_snapshot` results by iteration. Their SavedModels are never pruned."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def list_paths(self) -> dict[int, Path]:
        """Returns each point's file by iteration, oldest first."""
        return atomic_io.list_numbered(self.directory, ".npz")

    def add(
        self, iteration: int, snapshot: Mapping[str, np.ndarray], has_acted: bool, keep: int | None
    ) -> None:
        """Saves a point and prunes older ones.

        Args:
            iteration: The iteration that produced the policy.
            snapshot: The policy's parameters and normaliser.
            has_acted: Whether the policy has controlled the plant. The newest such point is kept.
            keep: The number of newest points to keep. With None, all are kept.
        """
        arrays = {**snapshot, "has_acted": has_acted}
        atomic_io.write_arrays(self.directory / f"{iteration}.npz", arrays)
        paths = [*self.list_paths().values()]
        if keep and len(paths) > keep:
            acted_paths = [path for path in paths if atomic_io.read_arrays(path)["has_acted"]]
            for path in {*paths[:-keep]} - {*acted_paths[-1:]}:
                atomic_io.remove_path(path)

    def read_previous(self, iteration: int) -> tuple[int, dict[str, np.ndarray]]:
        """Returns the iteration and the snapshot of the newest point before `iteration`."""
        paths = {number: path for number, path in self.list_paths().items() if number < iteration}
        if not paths:
            raise UserError(f"rollback() found no policy from before iteration {iteration}.")
        return max(paths), atomic_io.read_arrays(paths[max(paths)])

    def delete_after(self, iteration: int) -> None:
        atomic_io.remove_numbered_after(self.directory, iteration, ".npz")
