"""Numbered policies in TensorFlow Serving's layout: a run's `policy/`, or an export's `--out`."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TypeVar

from metrpo_tf.errors import UserError
from metrpo_tf.storage import atomic_io
from metrpo_tf.storage.manifest import RunManifest, check_run_exists

# Paths relative to a version's directory.
DESCRIPTION_PATH = "assets.extra/policy.json"
LITERT_FILENAME = "model.tflite"

_Result = TypeVar("_Result")


class PolicyNotFound(UserError):
    """The run has no policy, or no evaluated policy to select as the best."""


class PolicyVersions:
    """A directory of policy versions. One process may add and prune them while others read."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @classmethod
    def from_run(cls, root: Path) -> "PolicyVersions":
        """Returns the policies of the run in `root`, which must exist in a supported format."""
        check_run_exists(root)
        if (manifest := RunManifest(root)).path.exists():
            manifest.read()
        return cls(root / "policy")

    def get_last_number(self) -> int:
        """Returns the highest version number, or 0 if there is no version."""
        return max(atomic_io.list_numbered(self.directory), default=0)

    def select_version(self, which: str = "last") -> Path:
        """Returns the path of the "last" version, or of the "best" by real evaluation return."""
        if which not in ("last", "best"):
            raise UserError(f"which={which!r} is invalid: expected 'last' or 'best'.")
        if not (paths := atomic_io.list_numbered(self.directory)):
            raise PolicyNotFound(f"No policy found in {self.directory}: no iteration has finished.")
        if (number := max(paths) if which == "last" else _find_best_number(paths)) is None:
            raise PolicyNotFound(
                f"which='best' requires an evaluation return, but no policy in {self.directory} "
                "has been evaluated. Run.eval_episodes and Run.eval_every control evaluation."
            )
        return paths[number]

    def read(self, which: str, reader: Callable[[Path], _Result]) -> _Result:
        """Calls `reader` on a version's path. Retries if a trainer prunes it during the call."""
        while True:
            path = self.select_version(which)
            try:
                result = reader(path)
            except Exception:
                if path.exists() or path.is_symlink():
                    raise
            else:
                if path.exists():
                    return result

    def prune(self, keep: int, protected: Collection[int] = ()) -> None:
        """Removes all versions except the newest `keep`, the `protected`, and the best older one.

        The best older one remains even if a newer one is better, since a resume may delete that.
        """
        older_paths = dict(list(atomic_io.list_numbered(self.directory).items())[:-keep])
        for number in older_paths.keys() - {_find_best_number(older_paths), *protected}:
            atomic_io.remove_path(older_paths[number])


def _find_best_number(paths: Mapping[int, Path]) -> int | None:
    """Returns the version with the highest evaluation return. The newest wins a tie."""
    candidates = []
    for number, path in paths.items():
        with contextlib.suppress(atomic_io.ReadFailure):  # Pruned concurrently, or corrupt.
            if (
                eval_return := atomic_io.read_json(path / DESCRIPTION_PATH)["eval_return"]
            ) is not None:
                candidates.append((eval_return, number))
    return max(candidates)[1] if candidates else None
