"""Trains one run of a sweep in a subprocess, whose entry point is `python -m` on this module."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

import metrpo_tf
from metrpo_tf import process

CONFIG_FILE, LOG_FILE = "sweep.gin", "sweep.log"


def run_job(
    root_dir: Path, cores: int, retries: int, variables: Mapping[str, str], lock_timeout: float = 0
) -> str | None:
    """Trains the run that `sweep.gin` in `root_dir` configures, with its output in `sweep.log`.

    Args:
        root_dir: The run directory.
        cores: The number of compute threads.
        retries: How many times to resume a run that a signal other than SIGINT has killed. A run
            that exits with an error is not retried, since the error would recur.
        variables: Additional environment variables of the subprocess.
        lock_timeout: The seconds to wait if another process has locked `root_dir`.

    Returns:
        The error message if the run failed, and otherwise None.
    """
    if not (root_dir / CONFIG_FILE).exists():
        return f"The worker cannot find {root_dir / CONFIG_FILE}. Put --root_dir on shared storage."
    import_path = str(Path(metrpo_tf.__file__).parents[1])
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), import_path])),
        "TF_NUM_INTRAOP_THREADS": str(cores),
        "OMP_NUM_THREADS": str(cores),
        **variables,
    }
    command = sys.executable, "-P", "-m", __name__, str(root_dir), str(lock_timeout)
    for _ in range(retries + 1):
        with (root_dir / LOG_FILE).open("a+b") as log:
            start_offset = log.tell()
            with subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment
            ) as child:
                status = child.wait()
            if status >= 0:
                log.seek(start_offset)
                return _parse_error(log.read().decode(errors="replace"), status) if status else None
        if status == -signal.SIGINT:
            break
    return f"Killed by signal {-status}: {signal.strsignal(-status)}."


def _parse_error(output: str, status: int) -> str:
    """Returns the launcher's error message, or else the line that names the exception."""
    _, marker, message = f"\n{output}".rpartition("\nError: ")
    # Gin appends indented lines to an exception's message.
    last_line = next((x for x in reversed(output.splitlines()) if x[:1].strip()), "")
    return message.strip() if marker else f"Exit status {status}. Last output: {last_line}"


def _train_run(root_dir: str, lock_timeout: str) -> None:
    from metrpo_tf.training.command import train

    train(
        root_dir,
        [str(Path(root_dir, CONFIG_FILE))],
        start_time=process.START_TIME,
        warn_about_unused=False,
        lock_timeout=float(lock_timeout),
    )


def _terminate_on_parent_exit() -> None:
    """Sends SIGTERM to this process when its parent exits. An orphan would keep its run locked."""
    os.read(sys.stdin.fileno(), 1)  # Returns when the pipe closes, however the parent exits.
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_terminate_on_parent_exit, daemon=True).start()
    process.launch(_train_run)
