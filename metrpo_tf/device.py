"""Device selection and XLA compilation."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import keras
import tensorflow as tf

from metrpo_tf.cuda import check_cpu_fallback, describe_missing_gpu
from metrpo_tf.errors import UserError

_Function = TypeVar("_Function", bound=Callable[..., Any])


def compiled(function: _Function) -> _Function:
    """Compiles a function or method into one XLA program."""
    return tf.function(function, jit_compile=True, autograph=False)


@contextlib.contextmanager
def use_device(device: str, eager: bool) -> Iterator[None]:
    """Places the block's operations on `device`. If `eager` is True, disables compilation."""
    was_eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(eager or was_eager)
    try:
        with tf.device(device):
            yield
    finally:
        tf.config.run_functions_eagerly(was_eager)


@compiled
def _run_test_program(matrix: tf.Variable) -> tf.Tensor:
    return tf.exp(matrix @ matrix)


def select_device(name: str | None) -> str:
    """Checks that a device can run a compiled program, and returns its name, such as "CPU:0".

    If `name` is None, selects the first GPU, or the CPU if there is no GPU.
    """
    keras_config = keras.config.backend(), keras.config.dtype_policy().name
    if keras_config != (expected := ("tensorflow", "float32")):
        raise UserError(f"Keras' backend and dtype policy must be {expected}, not {keras_config}.")
    if name is None:
        name = "GPU:0" if tf.config.list_physical_devices("GPU") else "CPU:0"
        if name == "CPU:0":
            check_cpu_fallback()

    # Soft placement would silently run the test program on another device.
    was_soft = tf.config.get_soft_device_placement()
    tf.config.set_soft_device_placement(False)
    try:
        with tf.device(name):
            result = _run_test_program(tf.Variable(tf.ones([2, 2])))
            result.numpy()
    except (tf.errors.OpError, RuntimeError, ValueError) as error:
        reason = " ".join(str(error).split())
        if "GPU" in name.upper() and not tf.config.list_physical_devices("GPU"):
            reason = describe_missing_gpu() or reason
        raise UserError(
            f"Device {name!r} cannot run a compiled program. Set Agent.device to another device.\n"
            f"TensorFlow says: {reason}"
        ) from error
    finally:
        tf.config.set_soft_device_placement(was_soft)
    spec = tf.DeviceSpec.from_string(result.device)
    return f"{spec.device_type}:{spec.device_index}"
