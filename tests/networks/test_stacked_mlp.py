import numpy as np
import pytest
import tensorflow as tf

from metrpo_tf.device import compiled
from metrpo_tf.networks.stacked_mlp import StackedMLP


@pytest.mark.parametrize(
    ("bfloat16", "use_skip_connection", "tolerance"),
    [(False, False, 1e-5), (False, True, 1e-5), (True, False, 3e-2)],
)
def test_stacked_mlp_matches_separate_networks(bfloat16, use_skip_connection, tolerance):
    network = StackedMLP(3, [4, 6, 5, 2], tf.tanh, bfloat16, use_skip_connection)
    rng = np.random.default_rng(0)
    for weight in network.weights:
        weight.assign(rng.normal(0, 0.5, weight.shape))
    inputs = tf.constant(rng.normal(size=(3, 7, 4)), tf.float32)

    def run_separate_networks(inputs):
        outputs = []
        for k in range(3):
            w1, w2, w3 = (kernel[k] for kernel in network.kernels)
            b1, b2, b3 = (bias[k] for bias in network.biases)
            hidden = tf.tanh(tf.tanh(inputs[k] @ w1 + b1) @ w2 + b2)
            hidden = tf.concat([hidden, inputs[k]], -1) if use_skip_connection else hidden
            outputs.append(hidden @ tf.transpose(w3) + b3)
        return tf.stack(outputs)

    def compute_outputs_with_gradients(function):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = function(inputs)
            loss = tf.reduce_sum(outputs**2)
        return [outputs, *tape.gradient(loss, [inputs, *network.weights])]

    actual_values = compiled(lambda: compute_outputs_with_gradients(network))()
    expected_values = compute_outputs_with_gradients(run_separate_networks)
    for actual, expected in zip(actual_values, expected_values, strict=True):
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        assert actual.dtype == tf.float32
        assert tolerance / 100 * bfloat16 <= error < tolerance
