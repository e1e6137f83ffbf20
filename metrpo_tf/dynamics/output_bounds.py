"""The observed range of each outcome column, and the detection of columns that are angles."""

import numpy as np
import tensorflow as tf

_MARGIN = 0.2  # How far a prediction may exceed the observed range, relative to its width.
_EXTRAPOLATION_MARGIN = 0.15  # Below `_MARGIN`, so that every clipped prediction exceeds it.


class OutputBounds:
    """Clips predictions to near the observed range, and handles angles that wrap around it.

    The period of an angle is taken to be the width of its observed range, so it may have any unit.
    """

    def __init__(self, width: int) -> None:
        self._low = tf.Variable(tf.fill([width], np.inf), trainable=False)
        self._high = tf.Variable(tf.fill([width], -np.inf), trainable=False)
        self.is_angle = tf.Variable(tf.fill([width], False), trainable=False)

    def update(self, values: np.ndarray, next_values: np.ndarray) -> None:
        """Updates the ranges and `is_angle` from the values `[B, width]` around real steps."""
        low = np.min([self._low, values.min(0), next_values.min(0)], 0)
        high = np.max([self._high, values.max(0), next_values.max(0)], 0)
        self._low.assign(low)
        self._high.assign(high)

        period, change = high - low, abs(next_values - values)
        arc_length = np.minimum(change, period - change)
        bound_distance = np.minimum(next_values - low, high - next_values)
        # On a circle, an angle moves in small steps. A binary signal or a force spike does not.
        is_moving = np.median(arc_length, 0) > 0
        is_smooth = is_moving & (arc_length.mean(0) < 0.5 * bound_distance.std(0))
        has_wrapped = (change > period / 2).any(0)
        has_jumped = (arc_length > period / 4).any(0)
        self.is_angle.assign((self.is_angle.numpy() | (has_wrapped & is_smooth)) & ~has_jumped)

    def wrap_angle_difference(self, change: tf.Tensor) -> tf.Tensor:
        """Wraps the angle columns of `change` `[..., width]` to within half a period of zero."""
        return self._wrap_angles(change, (self._low - self._high) / 2)

    def clip_to_bounds(self, values: tf.Tensor) -> tf.Tensor:
        """Wraps the angle columns of `values` `[..., width]`, and clips the other columns."""
        return tf.clip_by_value(self._wrap_angles(values, self._low), *self._widen_range(_MARGIN))

    def mark_extrapolated(self, values: tf.Tensor) -> tf.Tensor:
        """Returns where `values` `[..., width]` are well outside the observed range."""
        low, high = self._widen_range(_EXTRAPOLATION_MARGIN)
        return (values < low) | (values > high)

    def state(self) -> dict[str, tf.Variable]:
        return {"low": self._low, "high": self._high, "wraps": self.is_angle}

    def _widen_range(self, fraction: float) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the observed bounds `[width]`, moved outwards by `fraction` of their distance."""
        margin = fraction * (self._high - self._low)
        return self._low - margin, self._high + margin

    def _wrap_angles(self, values: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
        """Maps the angle columns of `values` into [start, start + period)."""
        period = tf.where(self.is_angle, self._high - self._low, 0.0)
        return values - period * tf.floor((values - start) * tf.math.reciprocal_no_nan(period))
