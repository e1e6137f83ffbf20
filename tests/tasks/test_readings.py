import numpy as np
import pytest

from metrpo_tf.tasks.readings import ReadingValidator

TEMPERATURES, PRESSURES = np.linspace(100, 160, 200), np.linspace(0, 5e5, 200)
CONTACT_FORCES = np.append(np.zeros(190), np.linspace(0, 2, 10))


def create_validator(data, declared_bound=np.inf):
    """Returns a validator for one column, which has received the readings `data`."""
    validator = ReadingValidator(["x"], ["x"], np.array([[-declared_bound], [declared_bound]]), {})
    readings = np.float32(data)[:, None]
    validator.add_data(readings, np.stack([readings.min(0), readings.max(0)]))
    return validator


def is_valid(validator, reading, previous=None):
    previous = None if previous is None else np.float32([previous])
    return validator.describe_invalid(np.float32([reading]), previous) is None


@pytest.mark.parametrize(
    ("data", "valid", "invalid"),
    [
        (TEMPERATURES, [-699, 0, 20, 959], [-701, -999, -127, -99.9, 961, 3276.7, np.nan, np.inf]),
        (PRESSURES, [-5000, 9999, 65535, 5e6], [-9999, -999, 6e6]),
        (CONTACT_FORCES, [-4000, 1e5], [-9999, 9999, -32767, 6553.5, 1e7]),
        (np.full(200, 50), [0, 2000], [-999, 1e30]),
        (np.arange(999), [999], [9999, -9999]),
    ],
    ids=["temperature", "pressure", "contact_force", "constant", "counter"],
)
def test_valid_range_is_inferred_from_data(data, valid, invalid):
    validator = create_validator(data)
    assert [x for x in [*valid, *invalid] if is_valid(validator, x)] == valid


def test_previous_reading_keeps_gradual_drift_valid():
    validator = create_validator(TEMPERATURES)
    readings = 160 * 2.0 ** np.arange(20)
    assert all(is_valid(validator, reading, previous=reading / 2) for reading in readings)
    assert not is_valid(validator, readings[-1])


@pytest.mark.parametrize(("bound", "expected"), [(2000, [999, 1500]), (1e4, [1500]), (1e10, [])])
def test_only_plausible_declared_bounds_widen_valid_range(bound, expected):
    validator = create_validator(np.linspace(0.1, 0.5, 200), bound)
    assert [x for x in (999, 1500, -9999) if is_valid(validator, x)] == expected
