"""The user-defined network of `stored/format-1-custom-network`. Its checkpoint fixes the layers."""

import gin
import keras


@gin.register
def build_residual_network(inputs, outputs, width=4):
    rows = keras.Input([inputs])
    hidden = keras.layers.Dense(width)(rows)
    hidden = hidden + keras.layers.Dense(width, "silu")(keras.layers.LayerNormalization()(hidden))
    return keras.Model(rows, keras.layers.Dense(outputs)(hidden))
