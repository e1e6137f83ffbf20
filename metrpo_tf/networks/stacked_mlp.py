"""An ensemble of K independent MLPs, with a leading member dimension on every weight."""

import itertools
import math
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from metrpo_tf.randomness import sample_uniform, split_seed


class StackedMLP(keras.Layer):
    """K multi-layer perceptrons, evaluated with one batched matrix product per layer.

    Kernels are `[K, in, out]`, but the last is `[K, out, in]`: on a CPU, XLA computes the
    gradient of a kernel several times faster when its last dimension is the larger one.

    Args:
        members: The ensemble size, K.
        widths: The input size, the hidden layer widths and the output size.
        activation: The activation function of the hidden layers.
        bfloat16: If True, matrix products use bfloat16 operands. Weights are always float32.
        use_skip_connection: If True, the last layer also receives the inputs, so that linear
            effects need no hidden units.
    """

    def __init__(
        self,
        members: int,
        widths: Sequence[int],
        activation: Callable[[tf.Tensor], tf.Tensor],
        bfloat16: bool,
        use_skip_connection: bool = False,
    ) -> None:
        super().__init__()
        self._activation, self._use_skip_connection = activation, use_skip_connection
        self._operand_dtype = tf.bfloat16 if bfloat16 else tf.float32
        last_shape = widths[-1], widths[-2] + use_skip_connection * widths[0]
        shapes = [*itertools.pairwise(widths[:-1]), last_shape]
        self.kernels = [self.add_weight((members, *shape), "zeros") for shape in shapes]
        self.biases = [self.add_weight((members, 1, width), "zeros") for width in widths[1:]]
        self.built = True

    def initialize(self, seed: tf.Tensor, gains: tuple[float, float] = (1.0, 1.0)) -> None:
        """Draws Glorot-uniform weights, scaled by `gains` = (hidden layers, last layer)."""
        for kernel, key in zip(self.kernels, split_seed(seed, len(self.kernels)), strict=True):
            limit = gains[kernel is self.kernels[-1]] * math.sqrt(6 / sum(kernel.shape[1:]))
            kernel.assign(sample_uniform(kernel.shape, key, -limit, limit))
        for bias in self.biases:
            bias.assign(tf.zeros_like(bias))

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        """Maps inputs `[k, B, input]` to outputs `[k, B, output]` with the first k members."""
        k, values = inputs.shape[0], inputs
        for kernel, bias in zip(self.kernels[:-1], self.biases[:-1], strict=True):
            values = self._activation(self._matmul(values, kernel[:k], False) + bias[:k])
        if self._use_skip_connection:
            values = tf.concat([values, inputs], -1)
        return self._matmul(values, self.kernels[-1][:k], True) + self.biases[-1][:k]

    def state(self) -> dict[str, object]:
        return {
            "kernels": [kernel.value for kernel in self.kernels],
            "biases": [bias.value for bias in self.biases],
        }

    def _matmul(self, rows: tf.Tensor, kernel: tf.Tensor, transposed: bool) -> tf.Tensor:
        """Returns the batched product of `rows` and `kernel`, accumulated in float32.

        The gradient is custom, because TensorFlow has none for mixed operand and output dtypes.
        """

        def multiply_matrices(a: tf.Tensor, b: tf.Tensor, transpose_b: bool) -> tf.Tensor:
            a, b = tf.cast(a, self._operand_dtype), tf.cast(b, self._operand_dtype)
            return tf.raw_ops.BatchMatMulV3(x=a, y=b, Tout=tf.float32, adj_y=transpose_b)

        @tf.custom_gradient
        def apply_kernel(rows: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, object]:
            def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                operands = (upstream, rows) if transposed else (rows, upstream)
                kernel_gradient = tf.matmul(*operands, transpose_a=True)
                return multiply_matrices(upstream, kernel, not transposed), kernel_gradient

            return multiply_matrices(rows, kernel, transposed), compute_gradients

        return apply_kernel(rows, kernel)
