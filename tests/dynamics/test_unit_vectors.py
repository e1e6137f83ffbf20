import numpy as np
import pytest
import tensorflow as tf

from metrpo_tf.dynamics.unit_vectors import UnitVectors

RNG = np.random.default_rng(0)
ANGLE, NOISE = RNG.uniform(-3, 3, (2, 500)), RNG.normal(size=(4, 500))
QUATERNION = NOISE / np.linalg.norm(NOISE, axis=0)
# Two interleaved pairs, of which one covers a small arc, then a quaternion and an ordinary column.
VALUES = np.column_stack(
    [*np.sin([ANGLE[0], ANGLE[1] / 5]), *np.cos([ANGLE[0], ANGLE[1] / 5]), *QUATERNION, ANGLE[0]]
)


def fit_unit_vectors(values, is_predicted=True):
    unit_vectors = UnitVectors(width := values.shape[1])
    for batch in np.array_split(values.astype(np.float32), 2):
        unit_vectors.update(batch, np.broadcast_to(is_predicted, width))
    return lambda x: unit_vectors.normalize(tf.constant(x, tf.float32)).numpy()


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (np.logspace(-4, 4, 9), 50)])
def test_vectors_in_any_units_are_scaled_to_unit_length(scale, offset):
    normalize = fit_unit_vectors(scale * (VALUES + offset))
    stretched = VALUES * [2, 0.9, 2, 0.9, 1.5, 1.5, 1.5, 1.5, 1]
    np.testing.assert_allclose(
        normalize(scale * (stretched + offset)) / scale - offset, VALUES, atol=1e-3
    )


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(NOISE.T, id="independent"),
        pytest.param(NOISE.T[:3], id="fewer rows than features"),
        pytest.param(VALUES + RNG.normal(0, 0.01, VALUES.shape), id="sensor noise"),
        pytest.param(np.column_stack([NOISE[0], 3 * NOISE[0]]), id="duplicate"),
        pytest.param(np.column_stack([*NOISE[:2], NOISE[0] + NOISE[1]]), id="sum"),
        pytest.param(np.column_stack([NOISE[0], NOISE[0] ** 2]), id="parabola"),
        pytest.param(np.column_stack([np.cosh(ANGLE[0]), np.sinh(ANGLE[0])]), id="hyperbola"),
        pytest.param(np.eye(3)[RNG.integers(3, size=500)], id="one-hot"),
        pytest.param(np.sign(NOISE.T), id="binary"),
        pytest.param(np.ones((500, 2)), id="constant"),
    ],
)
def test_other_relations_leave_values_unchanged(values):
    inputs = np.float32(1.5 * values + 0.1)
    np.testing.assert_array_equal(fit_unit_vectors(values)(inputs), inputs)


def test_vector_with_unpredicted_column_is_unchanged():
    normalized = fit_unit_vectors(VALUES, np.arange(9) != 0)(2 * VALUES)
    np.testing.assert_allclose(normalized, VALUES * [2, 1, 2, 1, 1, 1, 1, 1, 2], atol=1e-4)


def test_vector_is_dropped_when_later_data_contradict_it():
    values = np.concatenate([VALUES, 2 * VALUES])
    np.testing.assert_array_equal(fit_unit_vectors(values)(3 * VALUES), np.float32(3 * VALUES))
