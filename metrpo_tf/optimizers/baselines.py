"""The linear state-value baseline, which reduces the variance of a policy gradient."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from metrpo_tf.data.transitions import Transitions
from metrpo_tf.settings import configurable
from metrpo_tf.tasks.spec import TaskSpec

_RIDGE_PENALTY = 1e-5


@configurable
class LinearBaseline:
    """Linear feature baseline: a ridge regression of the returns on state and time features.

    The features are the state clipped to ±10, its square, and t / 100 to the powers 0 to 3.
    """

    def __init__(self, task: TaskSpec, rng: np.random.Generator) -> None:
        feature_count = 2 * task.observation_size + 4
        self._weights = tf.Variable(tf.zeros([feature_count, 1], tf.float64), trainable=False)

    def compute_values(self, observation: tf.Tensor) -> tf.Tensor:
        """Returns values `[T + 1, B]` of states `[T + 1, B, O]`. The final states have value 0."""
        values = tf.cast(_compute_features(observation[:-1]) @ self._weights, tf.float32)
        return tf.pad(tf.reshape(values, [-1, observation.shape[1]]), [[0, 1], [0, 0]])

    def fit(
        self, observation: tf.Tensor, target: tf.Tensor, weight: tf.Tensor, seed: tf.Tensor
    ) -> None:
        """Regresses `target` `[T, B]` on states `[T, B, O]`, where `weight` `[T, B]` is 1."""
        weight, target = (tf.cast(tf.reshape(x, [-1, 1]), tf.float64) for x in (weight, target))
        features = _compute_features(observation) * weight
        gram = tf.matmul(features, features, transpose_a=True)
        # The relative term keeps the system solvable if constant columns make features collinear.
        gram = tf.linalg.set_diag(gram, tf.linalg.diag_part(gram) * (1 + 1e-10) + _RIDGE_PENALTY)
        moments = tf.matmul(features, tf.math.multiply_no_nan(target, weight), transpose_a=True)
        solution = tf.linalg.cholesky_solve(tf.linalg.cholesky(gram), moments)
        is_finite = tf.reduce_all(tf.math.is_finite(solution))
        self._weights.assign(tf.where(is_finite, solution, self._weights))

    def update_normalizers(self, rows: Transitions, masked_columns: Sequence[int] = ()) -> None:
        """Does nothing, since this baseline has no normaliser."""

    def state(self) -> dict[str, object]:
        return {"weights": self._weights}


def _compute_features(observation: tf.Tensor) -> tf.Tensor:
    """Returns the features `[T * B, 2 * O + 4]` of states `[T, B, O]`.

    They are float64, since the normal equations square the condition number.
    """
    horizon, batch_size, _ = observation.shape
    clipped = tf.cast(tf.clip_by_value(observation, -10.0, 10.0), tf.float64)
    time = tf.range(horizon, dtype=tf.float64) / 100
    powers = tf.stack([tf.ones_like(time), time, time**2, time**3], -1)
    features = tf.concat([clipped, clipped**2, tf.tile(powers[:, None], [1, batch_size, 1])], -1)
    return tf.reshape(features, [horizon * batch_size, -1])
