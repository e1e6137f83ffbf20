import numpy as np
import pytest
import tensorflow as tf
from builders import build_random_policy

from metrpo_tf.optimizers.gradient_ascent import GradientAscent

GRADIENT = [30.0, -40.0, 2.0, -1e30]  # Of the kernel (two entries), the bias and the log std.


@pytest.fixture
def policy():
    return build_random_policy("Cliff-v0", hidden=())


@pytest.fixture
def optimizer(policy):
    return GradientAscent(policy, learning_rate=0.5, clip_norm=10.0)


def test_non_finite_gradient_leaves_parameters_unchanged(policy, optimizer):
    expected = policy.get_parameters()
    optimizer.apply_gradient(tf.constant([1.0, np.nan, 1e30, 1.0]))
    np.testing.assert_array_equal(policy.get_parameters(), expected)


def test_gradient_is_clipped_per_weight_tensor(optimizer):
    optimizer.apply_gradient(tf.constant(GRADIENT))
    first_moments = np.concatenate([np.ravel(x) for x in optimizer.state()["adam"][1::2]])
    np.testing.assert_allclose(first_moments, [-0.6, 0.8, -0.2, 1.0], rtol=1e-5)


def test_parameters_move_along_gradient(policy, optimizer):
    initial_parameters = policy.get_parameters()
    optimizer.apply_gradient(tf.constant(GRADIENT))
    change = policy.get_parameters() - initial_parameters
    np.testing.assert_array_equal(np.sign(change), np.sign(GRADIENT))
