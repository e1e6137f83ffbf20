"""Validation of sensor readings, shared by collection, the control loop and exported policies."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from metrpo_tf.tasks.arrays import Array, namespace

# Sentinel values, of either sign, that data loggers and sensors report for a missing measurement.
SENTINEL_MAGNITUDES = np.array(
    [999, 999.9, 9999, 9999.9, 99999, 99999.9, 999999, 3276.7, 3276.8, 6553.5, 32767, 32768, 65535],
    np.float32,
)
# These can be real readings, so they are sentinels only in a column that has never been negative.
NEGATIVE_SENTINELS = np.array([-99, -99.9, -127, -273.15, -999.25, -6999, -7999], np.float32)
# How far a reading may lie outside the observed range, in multiples of its column's scale. The
# scale is unknown if the column has been constant or almost always zero, like a contact force.
MARGIN, UNKNOWN_SCALE_MARGIN, MIN_NONZERO_COUNT = 10.0, 1e6, 100
_MAX_MAGNITUDE = 1e29  # Far enough from float32's limit that no network overflows.
# Larger bounds of an observation space may be placeholders, or may enclose a sentinel by chance.
_MAX_DECLARED_BOUND, _MAX_DECLARED_SENTINEL_BOUND = 1e5, 3000


class ValidRange(NamedTuple):
    """The valid range of each of N columns. Each field is a float32 array or tensor `[N]`."""

    low: Array
    high: Array
    sentinel_low: Array  # From `sentinel_low` to `sentinel_high`, sentinel values are valid.
    sentinel_high: Array

    @classmethod
    def from_observed_range(cls, lowest: np.ndarray, highest: np.ndarray, has_scale: Array) -> Self:
        """Returns the observed range, widened by a margin.

        Args:
            lowest: The minimum `[N]` of the readings so far.
            highest: The maximum `[N]` of the readings so far.
            has_scale: False for a column whose scale is unknown, which gets a much wider margin.
        """
        low, high = np.array([lowest, highest], np.float64)
        scale = np.max([high - low, abs(low) / 2, abs(high) / 2, np.ones_like(low)], 0)
        margin = scale * np.where(has_scale, MARGIN, UNKNOWN_SCALE_MARGIN)
        sentinel_range = np.minimum(low / 2, 2 * low), np.maximum(high / 2, 2 * high)
        fields = np.array([low - margin, high + margin, *sentinel_range])
        return cls(*fields.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE).astype(np.float32))

    def include_declared(self, low: np.ndarray, high: np.ndarray) -> Self:
        """Returns a copy widened to the observation space's bounds `[N]`, where plausible."""
        fields, magnitude = np.array(self, np.float32), np.maximum(abs(low), abs(high))
        for row, limit in (0, _MAX_DECLARED_BOUND), (2, _MAX_DECLARED_SENTINEL_BOUND):
            widened = np.minimum(fields[row], low), np.maximum(fields[row + 1], high)
            np.copyto(fields[row : row + 2], widened, where=magnitude <= limit)
        return type(self)(*fields)

    def override(self, names: Sequence[str], bounds: Mapping[str, Sequence[float]]) -> Self:
        """Returns a copy in which each column named in `bounds` has exactly that valid range."""
        fields = np.array(self, np.float32)
        for index, name in enumerate(names):
            if name in bounds:
                fields[:, index] = np.clip([*bounds[name]] * 2, -_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        return type(self)(*fields)

    def mark_valid(self, readings: Array) -> Array:
        """Returns a mask of the valid readings `[..., N]`. NaN and infinity are invalid."""
        ops = namespace(readings)
        values = ops.expand_dims(readings, -1)
        is_sentinel = ops.any(ops.equal(abs(values), SENTINEL_MAGNITUDES), axis=-1)
        is_negative_sentinel = ops.any(ops.equal(values, NEGATIVE_SENTINELS), axis=-1)
        is_sentinel |= is_negative_sentinel & (self.sentinel_low >= 0)
        allows_sentinel = (readings >= self.sentinel_low) & (readings <= self.sentinel_high)
        return (readings >= self.low) & (readings <= self.high) & (allows_sentinel | ~is_sentinel)

    def describe_invalid(
        self, readings: np.ndarray, names: Sequence[str], labels: Sequence[str]
    ) -> str | None:
        """Describes the first invalid reading in a row, or returns None if all are valid.

        Args:
            readings: One row `[N]`.
            names: The column names, as used in `Columns.valid_ranges`.
            labels: The column labels to print.
        """
        if (valid := self.mark_valid(readings)).all():
            return None
        index = int(valid.argmin())
        value, low, high = readings[index], self.low[index], self.high[index]
        if not np.isfinite(value):
            return f"{value} in {labels[index]}"
        override = f"Columns.valid_ranges = {{{names[index].partition('[t-')[0]!r}: (low, high)}}"
        reason = f"outside its valid range of {low:g} to {high:g}"
        if low <= value <= high:
            reason = "a common sentinel for a missing value"
        return f"{value:g} in {labels[index]}, which is {reason} (to override, set {override})"


class ReadingValidator:
    """Validates readings of the F used columns against the range of the data collected so far.

    Args:
        names: The column names, as used in `Columns.valid_ranges`.
        labels: The column labels to print.
        declared: The bounds `[2, F]` of the observation space.
        overrides: `Columns.valid_ranges`.
    """

    def __init__(
        self,
        names: Sequence[str],
        labels: Sequence[str],
        declared: np.ndarray,
        overrides: Mapping[str, Sequence[float]],
    ) -> None:
        self._names, self._labels = names, labels
        self._declared, self._overrides = declared, overrides
        self._nonzero_counts = np.zeros(len(names), int)
        self.has_scale = np.zeros(len(names), bool)
        self._data_range = np.empty([0, len(names)], np.float32)
        unbounded = np.outer([-1, 1, 0, 0], np.full(len(names), _MAX_MAGNITUDE, np.float32))
        self._initial_range = self._apply_bounds(ValidRange(*unbounded))
        # Every value between these bounds is valid. Until there are data, they enclose no sentinel.
        self._inner_low = np.maximum(self._initial_range.low, NEGATIVE_SENTINELS.max() + 1)
        self._inner_high = np.minimum(self._initial_range.high, SENTINEL_MAGNITUDES.min() - 1)

    def add_data(self, readings: np.ndarray, data_range: np.ndarray) -> None:
        """Updates the ranges from new readings `[B, F]` and the range `[2, F]` of all data."""
        self._nonzero_counts += (abs(readings) > 1e-9).sum(0)
        has_varied = data_range[1] > data_range[0]
        self.has_scale = (self._nonzero_counts >= MIN_NONZERO_COUNT) & has_varied
        self._data_range, valid_range = data_range, self._build_range(data_range)
        self._inner_low = np.maximum(valid_range.low, valid_range.sentinel_low)
        self._inner_high = np.minimum(valid_range.high, valid_range.sentinel_high)

    def describe_invalid(
        self, reading: np.ndarray, previous: np.ndarray | None = None
    ) -> str | None:
        """Returns why `reading` `[F]` is invalid, or None if it is valid.

        The episode's `previous` reading `[F]` extends the observed range, so that gradual drift
        stays valid.
        """
        if ((reading >= self._inner_low) & (reading <= self._inner_high)).all():
            return None  # Fast path, taken at almost every step.
        observed = self._data_range if previous is None else np.vstack([self._data_range, previous])
        valid_range = self._build_range(observed) if len(observed) else self._initial_range
        return valid_range.describe_invalid(reading, self._names, self._labels)

    def _build_range(self, readings: np.ndarray) -> ValidRange:
        valid_range = ValidRange.from_observed_range(
            readings.min(0), readings.max(0), self.has_scale
        )
        return self._apply_bounds(valid_range)

    def _apply_bounds(self, valid_range: ValidRange) -> ValidRange:
        return valid_range.include_declared(*self._declared).override(self._names, self._overrides)
