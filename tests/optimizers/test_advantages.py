import numpy as np
import pytest
import tensorflow as tf

from metrpo_tf.optimizers.advantages import compute_generalized_advantages
from metrpo_tf.optimizers.masking import standardize


def create_column(*values):
    return tf.constant(values, tf.float32)[:, None]


@pytest.mark.parametrize(
    ("alive", "discount", "gae_lambda", "expected"),
    [
        ((1, 1, 1), 1.0, 1.0, (1 + 2 + 40 - 10, 2 + 40 - 20)),
        ((1, 1, 1), 0.5, 0.0, (1 + 10 - 10, 2 + 20 - 20)),
        ((1, 1, 1), 0.5, 0.5, (1 + 0.25 * 2, 2)),
        ((1, 1, 0), 1.0, 1.0, (1 + 2 - 10, 2 - 20)),
    ],
)
def test_generalized_advantages_match_known_values(alive, discount, gae_lambda, expected):
    advantages = compute_generalized_advantages(
        create_column(1, 2), create_column(10, 20, 40), create_column(*alive), discount, gae_lambda
    )
    np.testing.assert_allclose(advantages[:, 0], expected)


def test_standardize_ignores_masked_values():
    z_scores = standardize(tf.constant([1.0, np.inf, 3.0]), tf.constant([1.0, 0.0, 1.0]))
    np.testing.assert_allclose(z_scores, [-1, 0, 1])


def test_standardize_maps_constant_values_to_zero():
    np.testing.assert_array_equal(standardize(tf.fill([3], 2.0), tf.ones([3])), 0)
