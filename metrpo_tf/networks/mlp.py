"""The multi-layer perceptron used by the policy, the critic and the termination model."""

import itertools
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from metrpo_tf.networks.normalizer import Normalizer
from metrpo_tf.randomness import draw_integer_seed
from metrpo_tf.settings import check_size


def count_weights(widths: Sequence[int]) -> int:
    """Returns the number of kernel and bias entries in an MLP with these layer widths."""
    return sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(widths))


def build_mlp(
    widths: Sequence[int],
    activation: str,
    rng: np.random.Generator,
    output_gain: float,
    use_rms_norm: bool = False,
) -> keras.Model:
    """Returns an MLP with Glorot-uniform initial weights.

    Args:
        widths: The input size, the hidden layer widths and the output size.
        activation: The name of the hidden layers' Keras activation.
        rng: Seeds the initialisers.
        output_gain: Scales the initial weights of the output layer.
        use_rms_norm: If True, the first hidden layer has RMS normalisation, so the outputs stay
            bounded for inputs far from the training data.
    """
    check_size(f"Hidden layers of {tuple(widths[1:-1])}", count_weights(widths))

    def build_dense(width: int, activation: str | None, gain: float) -> keras.Layer:
        initializer = keras.initializers.VarianceScaling(
            gain**2, "fan_avg", "uniform", seed=draw_integer_seed(rng)
        )
        return keras.layers.Dense(width, activation, kernel_initializer=initializer)

    hidden = [build_dense(width, activation, 1.0) for width in widths[1:-1]]
    if use_rms_norm and hidden:
        first = build_dense(widths[1], None, 1.0)
        hidden[:1] = first, keras.layers.RMSNormalization(), keras.layers.Activation(activation)
    output_layer = build_dense(widths[-1], None, output_gain)
    return keras.Sequential([keras.Input(widths[:1]), *hidden, output_layer])


class Network:
    """A Keras model with an input normaliser, which is the identity until its first update."""

    def __init__(self, input_size: int, layers: keras.Layer) -> None:
        self.layers, self.normalizer = layers, Normalizer(input_size)
        self.weights = [weight.value for weight in layers.trainable_weights]

    def __call__(self, inputs: tf.Tensor, weights: Sequence[tf.Tensor] | None = None) -> tf.Tensor:
        """Maps `[B, input]` to `[B, output]`, using `weights`, if given, instead of its own."""
        normalized = self.normalizer.normalize(inputs)
        if weights is None:
            return self.layers(normalized)
        return tf.cast(self.layers.stateless_call(weights, [], normalized)[0], tf.float32)

    def state(self) -> dict[str, object]:
        return {"weights": list(self.weights), "inputs": self.normalizer.state()}
