"""Process setup for the launchers: flags, signals, error reporting and TensorFlow's logging."""

import gc
import inspect
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

from absl import app, logging

from metrpo_tf.errors import UserError
from metrpo_tf.import_guard import find_run_directory

START_TIME = time.perf_counter()


def launch(launcher: Callable[..., None]) -> None:
    """Parses the flags and calls `launcher`. TensorFlow must not have been imported yet."""

    def run_launcher(arguments: list[str]) -> None:
        if arguments[1:] and not inspect.signature(launcher).parameters:
            sys.exit(f"Error: unexpected argument {arguments[1]!r}. Pass flags as --name=value.")
        # Python's handler would wait for a compiled call to return. All file writes are atomic.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        if not find_run_directory(Path.cwd()):
            sys.path.append(str(Path.cwd()))  # For user modules. Last, so that it shadows nothing.
        gc.set_threshold(50_000)  # At the default of 700, GC is 14% of TensorFlow's import time.
        configure_tensorflow_logging()
        try:
            launcher(*arguments[1:])
        except UserError as error:
            sys.exit(f"Error: {error.message}")
        except (OSError, MemoryError) as error:  # A system failure, such as a full disk.
            sys.exit(f"Error: {str(error) or 'out of memory'}")

    app.run(run_launcher)


def configure_tensorflow_logging() -> None:
    """Selects Keras' backend, and silences TensorFlow unless `TF_CPP_MIN_LOG_LEVEL` is set."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # oneDNN prints a notice at every log level, and compiled graphs do not use it.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    logging.set_verbosity(logging.ERROR)
    warnings.filterwarnings("ignore", module="tensorflow|tf_keras")

    import mujoco

    mujoco.set_mju_user_warning(_show_mujoco_warning)


def _show_mujoco_warning(message: str) -> None:
    # Gymnasium's own models use attributes that MuJoCo has deprecated.
    if "deprecated" not in message:
        warnings.warn(f"MuJoCo: {message}", stacklevel=1)
