"""The temporary run directory of a `Learner` that has no `root_dir`."""

import shutil
import sys
import tempfile
import weakref
from pathlib import Path

from metrpo_tf.console import logger


class TemporaryRun:
    """A directory that is deleted when `owner` is garbage-collected or the program exits.

    If it contains real steps, `keep` or an uncaught exception cancels the deletion.
    """

    def __init__(self, owner: object) -> None:
        self.root = Path(tempfile.mkdtemp(prefix="metrpo-")).resolve()
        self.message = f"The run's real steps are kept in root_dir={str(self.root)!r}."
        self._previous_exception, self._is_kept = getattr(sys, "last_value", None), False
        weakref.finalize(owner, self._remove_directory)

    def keep(self) -> bool:
        """If there are real steps, cancels the deletion, logs the path once, and returns True."""
        if not self._is_kept and any(self.root.glob("checkpoints/episodes/*.npz")):
            self._is_kept = True
            logger.warning(self.message)
        return self._is_kept

    def _remove_directory(self) -> None:
        # Python sets `last_value` when an uncaught exception ends the program or a notebook cell.
        if getattr(sys, "last_value", None) is not self._previous_exception:
            self.keep()
        if not self._is_kept:
            shutil.rmtree(self.root, ignore_errors=True)
