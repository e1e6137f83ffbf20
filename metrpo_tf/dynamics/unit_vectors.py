"""Detects groups of columns that form a vector of constant length, and normalises predictions."""

import numpy as np
import tensorflow as tf

_MAX_VECTOR_SIZE = 4  # A quaternion.
_MAX_RESIDUAL_VARIANCE = 1e-8  # Of an invariant of standardised features.
_MIN_COUPLING = 1e-3  # The smallest entry of the null space's projector that links two columns.
_SEARCH_GROWTH = 1.2  # The growth of the data between searches, which cost O(width³).


class UnitVectors:
    """Keeps predicted unit vectors, such as a sine and cosine or a quaternion, at unit length.

    A model that predicts each column's change accumulates an error in the length. It has no data
    on such states, so the error grows, and a rollout fails where the real system would not.

    A vector is 2 to 4 columns for which the sum of ((x - center) / radius)² is 1 in all the data.
    So the columns may be in any order, and have any offset and unit.
    """

    def __init__(self, width: int) -> None:
        self._origin: np.ndarray | None = None
        self._moments = np.zeros([1 + 2 * width] * 2)
        self._searched_row_count = 0.0
        self._center = tf.Variable(tf.zeros([width]), trainable=False)
        self._inverse_radius = tf.Variable(tf.zeros([width]), trainable=False)
        self._is_same_vector = tf.Variable(tf.zeros([width, width]), trainable=False)

    def update(self, values: np.ndarray, is_predicted: np.ndarray) -> None:
        """Adds real `values` `[B, width]`, and searches the columns `is_predicted` `[width]`."""
        if self._origin is None:
            self._origin = values.mean(0, np.float64)  # A large offset would lose precision.
        shifted = values - self._origin
        features = np.column_stack([np.ones(len(values)), shifted, shifted**2])
        self._moments += features.T @ features
        if (row_count := self._moments[0, 0]) >= _SEARCH_GROWTH * self._searched_row_count:
            self._searched_row_count = row_count
            self._fit_vectors(self._origin, is_predicted)

    def normalize(self, values: tf.Tensor) -> tf.Tensor:
        """Scales each vector in `values` `[..., width]` to unit length. Other columns are kept."""
        offset = values - self._center
        squared_length = tf.square(offset * self._inverse_radius) @ self._is_same_vector
        factor = tf.math.rsqrt(tf.where(squared_length > 0, squared_length, 1.0))
        return values + offset * (factor - 1)

    def _fit_vectors(self, origin: np.ndarray, is_predicted: np.ndarray) -> None:
        width = len(is_predicted)
        center, inverse_radius = origin.copy(), np.zeros(width)
        is_same_vector = np.zeros([width, width], np.float32)
        means = self._moments[0, 1:] / self._moments[0, 0]
        covariance = self._moments[1:, 1:] / self._moments[0, 0] - np.outer(means, means)
        for columns, linear, quadratic in _find_invariants(covariance, is_predicted):
            # Completes the squares of: sum of (linear * x + quadratic * x²) = its mean.
            offset = -linear / (2 * quadratic)
            total = linear @ means[columns] + quadratic @ (means[width + columns] + offset**2)
            if (quadratic / total > 0).all():
                center[columns] += offset
                inverse_radius[columns] = np.sqrt(quadratic / total)
                is_same_vector[np.ix_(columns, columns)] = 1
        self._center.assign(center.astype(np.float32))
        self._inverse_radius.assign(inverse_radius.astype(np.float32))
        self._is_same_vector.assign(is_same_vector)


def _find_invariants(
    covariance: np.ndarray, is_predicted: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Finds the small groups of columns in which exactly one sum of a x + b x² is constant.

    Args:
        covariance: The covariance `[2 W, 2 W]` of W columns, followed by their squares.
        is_predicted: Which columns `[W]` may be in a group.

    Returns:
        For each group, its column indices, the coefficients a, and the coefficients b.
    """
    width, variance = len(is_predicted), covariance.diagonal()
    is_used = np.tile(is_predicted, 2) & (variance > 0)
    inverse_std = is_used / np.sqrt(np.where(is_used, variance, 1))
    correlation = covariance * np.outer(inverse_std, inverse_std)
    np.fill_diagonal(correlation, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    null_space = eigenvectors[:, eigenvalues < _MAX_RESIDUAL_VARIANCE]
    # The basis mixes the groups, but the projector is block diagonal.
    projector = null_space @ null_space.T
    is_linked = abs(projector).reshape(2, width, 2, width).max((0, 2)) > _MIN_COUPLING

    invariants = []
    for group in np.unique(is_linked, axis=0):
        columns = np.flatnonzero(group)
        indices = np.concatenate([columns, width + columns])
        block = projector[np.ix_(indices, indices)]
        is_isolated = (is_linked[columns] == group).all()
        if 2 <= len(columns) <= _MAX_VECTOR_SIZE and is_isolated and round(block.trace()) == 1:
            coefficients = block[block.diagonal().argmax()] * inverse_std[indices]
            linear, quadratic = np.split(coefficients, 2)
            if quadratic.all():
                invariants.append((columns, linear, quadratic))
    return invariants
