import numpy as np

from metrpo_tf.networks.normalizer import Normalizer

# The columns have a large offset, a small scale, and a constant value.
ROWS = np.random.default_rng(0).normal([1e4, 0, 3], [1, 1e-3, 0], (100, 3)).astype(np.float32)
STD = ROWS.std(0, dtype=np.float64)


def build_normalizer(std_floor=0.0):
    normalizer = Normalizer(3, std_floor)
    for batch in np.split(ROWS, [1, 30]):
        normalizer.update(batch)
    return normalizer


def test_running_moments_equal_moments_of_all_rows():
    normalizer = build_normalizer()
    np.testing.assert_allclose(normalizer.mean, ROWS.mean(0, dtype=np.float64), rtol=1e-6)
    np.testing.assert_allclose(normalizer.std, STD, rtol=1e-6)


def test_std_floor_raises_only_smaller_values():
    np.testing.assert_allclose(build_normalizer(0.1).std, [STD[0], 0.1, 0.1], rtol=1e-6)


def test_denormalize_inverts_normalize():
    normalizer = build_normalizer()
    np.testing.assert_allclose(normalizer.denormalize(normalizer.normalize(ROWS)), ROWS, rtol=1e-4)


def test_constant_column_normalizes_to_zero_for_any_input():
    assert build_normalizer().normalize(ROWS + 5).numpy()[:, 2].tolist() == [0] * 100
