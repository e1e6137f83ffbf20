import numpy as np
import pytest

from metrpo_tf.dynamics.output_bounds import OutputBounds

RNG = np.random.default_rng(0)
TIME, NOISE, UNIFORM = np.arange(1000), RNG.normal(size=1000), RNG.random(1000)
BINARY = np.cumsum(UNIFORM < 0.02) % 2

ANGLES = {
    "rotation": (0.2 * TIME + np.pi) % (2 * np.pi) - np.pi,
    "oscillation": 30 * np.sin(0.1 * TIME) % 360,
    "random_walk": 1e-3 * (np.cumsum(0.03 * NOISE) % 1),
}
SIGNALS = ANGLES | {
    "constant": np.full(1000, 7.0),
    "sine": np.sin(0.1 * TIME),
    "noise": NOISE,
    "binary": BINARY,
    "noisy_binary": BINARY + 0.01 * NOISE,
    "spikes": np.where(UNIFORM < 0.02, 100 * abs(NOISE), 0) + np.sin(0.1 * TIME),
    "setpoint": np.repeat([0.0, 9.0, 8.0, 1.0], 250),
}


def split_steps(signal):
    """The values and the next values `[T - 1, 1]` of a signal `[T]`."""
    column = np.float32(signal)[:, None]
    return column[:-1], column[1:]


def build_bounds(*signals):
    bounds = OutputBounds(1)
    for signal in signals:
        bounds.update(*split_steps(signal))
    return bounds


@pytest.mark.parametrize("name", SIGNALS)
def test_only_angles_are_detected_as_angles(name):
    assert bool(build_bounds(SIGNALS[name]).is_angle[0]) == (name in ANGLES)


@pytest.mark.parametrize("name", ANGLES)
def test_wrapped_angle_differences_are_small(name):
    values, next_values = split_steps(ANGLES[name])
    change = build_bounds(ANGLES[name]).wrap_angle_difference(next_values - values)
    assert abs(change).numpy().max() < 0.15 * np.ptp(next_values)


@pytest.mark.parametrize("name", SIGNALS)
def test_wrapped_difference_reconstructs_next_value(name):
    bounds, (values, expected) = build_bounds(SIGNALS[name]), split_steps(SIGNALS[name])
    actual = bounds.clip_to_bounds(values + bounds.wrap_angle_difference(expected - values))
    # An angle's maximum and minimum are the same point on the circle.
    is_unambiguous = (expected < expected.max()) & (expected > expected.min())
    is_unambiguous |= name not in ANGLES
    np.testing.assert_allclose(
        actual[is_unambiguous], expected[is_unambiguous], atol=1e-5 * np.ptp(expected)
    )


def test_stationary_angle_remains_an_angle():
    assert build_bounds(ANGLES["oscillation"], 0.1 * NOISE % 360).is_angle[0]


def test_large_jump_clears_angle_flag():
    assert not build_bounds(ANGLES["oscillation"], [10, 170]).is_angle[0]


def test_values_are_clipped_to_range_plus_20_percent():
    clipped = build_bounds(np.linspace(10, 20, 50)).clip_to_bounds(np.float32([[0], [21], [99]]))
    np.testing.assert_allclose(clipped[:, 0], [8, 21, 22])
