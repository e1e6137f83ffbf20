"""Array-library dispatch, so that one function works on NumPy arrays and TensorFlow tensors."""

from types import ModuleType
from typing import Any

import numpy as np

Array = Any  # A NumPy array or a tensor.


def namespace(array: Array) -> ModuleType:
    """Returns `numpy` for a NumPy array, and the NumPy-compatible `keras.ops` for a tensor."""
    if isinstance(array, np.ndarray):
        return np
    import keras  # Imported lazily, so that real environments run without TensorFlow.

    return keras.ops
