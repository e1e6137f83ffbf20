"""Builds and validates user-defined Keras models."""

import random
from collections.abc import Callable

import keras
import tensorflow as tf

from metrpo_tf.errors import UserError, describe_exception

ModelFactory = Callable[[int, int], keras.Layer]  # Takes the input size and the output size.


def build_custom_model(
    setting: str, factory: ModelFactory, input_size: int, output_size: int, seed: int
) -> keras.Layer:
    """Returns a model from `[B, input_size]` to `[B, output_size]`, initialised from `seed`.

    Raises:
        UserError: If `factory` fails or its model is unsupported. The message names `setting`.
    """
    batch_size = input_size + output_size + 1  # Differs from the other sizes.
    input_shape, output_shape = (batch_size, input_size), (batch_size, output_size)
    random_state = random.getstate()
    random.seed(seed)  # Keras seeds its initialisers from Python's global generator.
    try:
        model = factory(input_size, output_size)
        if not isinstance(model, keras.Layer):
            raise TypeError(f"it returned {model!r}")
        shape = tuple(model(inputs := tf.zeros(input_shape)).shape)
        tf.function(lambda x: model(x), autograph=False)(inputs)  # It must also work in a graph.
    except Exception as error:
        raise UserError(
            f"{setting} must take the input and output sizes, here {input_size} and {output_size}, "
            f"and return a Keras model with those sizes. {describe_exception(error)}"
        ) from error
    finally:
        random.setstate(random_state)
    if shape != output_shape:
        raise UserError(
            f"The model of {setting} must map shape {input_shape} to {output_shape}, not {shape}."
        )
    if not model.trainable_variables:
        raise UserError(f"The model of {setting} has no trainable weights.")
    if variables := model.non_trainable_variables:
        raise UserError(
            f"The model of {setting} has the non-trainable variable {variables[0].path}. "
            "BatchNormalization, Dropout and frozen layers are not supported."
        )
    return model
