"""A custom network and a custom loss, in plain Keras.

cd examples && metrpo train --root_dir=../runs/own --gin_file=tank.gin --gin_file=own_model.gin
"""

import gin
import keras


@gin.register
def residual(inputs: int, outputs: int, width: int = 64, blocks: int = 2) -> keras.Model:
    """Builds a residual MLP from `[B, inputs]` to `[B, outputs]`."""
    features = keras.Input([inputs])
    hidden = keras.layers.Dense(width)(features)
    for _ in range(blocks):
        normalized = keras.layers.LayerNormalization()(hidden)
        hidden = hidden + keras.layers.Dense(width, "silu")(normalized)
    return keras.Model(features, keras.layers.Dense(outputs, kernel_initializer="zeros")(hidden))


@gin.register
def huber(targets: keras.KerasTensor, predictions: keras.KerasTensor) -> keras.KerasTensor:
    """Returns the Huber loss `[B]` of `predictions` `[B, D]`."""
    return keras.losses.huber(targets, predictions)
