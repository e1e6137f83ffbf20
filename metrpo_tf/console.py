"""The library's logger. `logging.getLogger("metrpo_tf").setLevel(logging.ERROR)` silences it."""

import logging
import sys

import tqdm


class _ConsoleHandler(logging.Handler):
    """Writes progress to stdout and warnings to stderr, without breaking a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        stream = sys.stderr if is_warning else sys.stdout
        tqdm.tqdm.write("Warning: " * is_warning + self.format(record), stream)
        stream.flush()


logger = logging.getLogger("metrpo_tf")
logger.addHandler(_ConsoleHandler())
logger.setLevel(logger.level or logging.INFO)
logger.propagate = False  # absl installs a root handler, which would print each line twice.
