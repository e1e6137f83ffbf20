"""Blocks Python imports from run directories, which may come from an untrusted source."""

import contextlib
import importlib.machinery
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from metrpo_tf.errors import UserError

# A project that trains with `--root_dir=.` may have its virtual environment in the run directory.
_TRUSTED_DIRECTORIES = Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parent


class UntrustedImport(UserError):
    """A module to be imported is inside a run directory."""


def find_run_directory(path: Path) -> Path | None:
    """Returns the run directory that is `path` or contains `path`, or None."""
    for directory in path, *path.parents:
        has_policy = (directory / "config.gin").exists() and any(directory.glob("policy/[0-9]*"))
        if has_policy or (directory / "checkpoints/run.json").exists():
            return directory
    return None


@contextlib.contextmanager
def block_run_directory_imports() -> Iterator[None]:
    """Within the block, importing a module from a run directory raises `UntrustedImport`."""
    sys.meta_path.insert(0, finder := _RunDirectoryFinder())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _RunDirectoryFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        # Include the working directory, even if it is not on `sys.path`, for a clearer error.
        spec = importlib.machinery.PathFinder.find_spec(name, path or [*sys.path, ""])
        if not (spec and spec.origin):
            return
        origin = Path(spec.origin).absolute()
        is_trusted = any(map(origin.is_relative_to, _TRUSTED_DIRECTORIES))
        if not is_trusted and (root := find_run_directory(origin.parent)):
            raise UntrustedImport(
                f"Refusing to import {origin}, which is inside the run directory {root}. If you "
                "trust that file, move it out of the run, and put its directory on PYTHONPATH."
            )
