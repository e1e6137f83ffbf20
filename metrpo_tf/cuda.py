"""Explains why TensorFlow finds no GPU on a machine that has an NVIDIA driver."""

import ctypes
import functools
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys

from metrpo_tf.console import logger
from metrpo_tf.errors import UserError

_LIST_GPUS_PROGRAM = "import tensorflow as tf; tf.config.list_physical_devices('GPU')"
_LOADER_ERROR_PATTERN = (
    r"Could not (?:load dynamic library|find cuda).*|Cannot dlopen.*|failed call to cuInit.*"
)


def check_cpu_fallback() -> None:
    """Warns if there is an NVIDIA driver but TensorFlow finds no GPU.

    Raises:
        UserError: Instead of the warning, if the `gpu` extra is installed.
    """
    if not (reason := describe_missing_gpu()):
        return
    problem = f"This machine has an NVIDIA driver, but TensorFlow finds no GPU.\n{reason}\n"
    installed = (distribution.name or "" for distribution in importlib.metadata.distributions())
    if any(name.replace("_", "-").startswith("nvidia-cudnn") for name in installed):
        raise UserError(f"{problem}Repair the driver or CUDA, or set Agent.device = 'CPU:0'.")
    logger.warning(
        f"{problem}Training on the CPU. On Linux and WSL2, the `gpu` extra installs the CUDA "
        "libraries. Agent.device = 'CPU:0' skips this check."
    )


def describe_missing_gpu() -> str | None:
    """Returns TensorFlow's reason for finding no GPU.

    Returns None if there is no NVIDIA driver, or if `CUDA_VISIBLE_DEVICES` hides the GPUs.
    """
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    return None if is_hidden or not _has_driver() else _read_loader_log()


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return bool(shutil.which("nvidia-smi"))
    return True


@functools.cache
def _read_loader_log() -> str:
    """Returns the errors that TensorFlow logs when it loads the CUDA libraries.

    It needs a subprocess: TensorFlow loads CUDA only once, and this process has logging disabled.
    """
    environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_MAX_VLOG_LEVEL": "1"}
    command = sys.executable, "-P", "-c", _LIST_GPUS_PROGRAM
    log = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    errors = re.findall(_LOADER_ERROR_PATTERN, log)
    lines = dict.fromkeys(error.partition("; LD_LIB")[0] for error in errors)
    return (
        "\n".join(f"  {line}" for line in lines) or "  This TensorFlow build has no CUDA support."
    )
