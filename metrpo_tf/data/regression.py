"""Linear regressions that measure how well some columns predict others."""

from collections.abc import Hashable, Mapping

import numpy as np

_MAX_ROWS, _MAX_CELLS = 20_000, 1_000_000


def standardize_columns(values: np.ndarray) -> np.ndarray:
    """Returns the z-scores of `values` `[B, n]`. Constant columns are centred but not scaled."""
    std = values.std(0, dtype=np.float64)
    return (values - values.mean(0)) / np.where(std > 0, std, 1)


def predict_held_out_half(
    targets: np.ndarray, features: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fits targets `[B, n]` to features `[B, m]` by least squares, on a random half of the rows.

    Returns the targets of the other half, and the predictions for those targets.
    """
    # A random split, because with alternating rows, setpoints may change in only one half.
    train_rows, test_rows = np.array_split(np.random.default_rng(0).permutation(len(targets)), 2)
    inputs = np.hstack([standardize_columns(features), np.ones([len(features), 1])])
    weights = np.linalg.lstsq(inputs[train_rows], targets[train_rows], rcond=1e-6)[0]
    return targets[test_rows], inputs[test_rows] @ weights


class LinearModels:
    """Many least-squares fits among the same variables, from one covariance matrix.

    Args:
        variables: Arrays `[B, n]` by name. `indices[name]` lists the column indices of an array.
    """

    def __init__(self, variables: Mapping[Hashable, np.ndarray]) -> None:
        edges = np.cumsum([0, *(values.shape[1] for values in variables.values())])
        self.indices = {name: [*range(*edges[i : i + 2])] for i, name in enumerate(variables)}
        centered = np.hstack([*variables.values()], dtype=np.float64)
        centered -= centered.mean(0)
        self.row_count = len(centered)
        covariance = centered.T @ centered / self.row_count
        self.std = np.sqrt(covariance.diagonal())
        scale = np.where(self.std > 0, self.std, 1)
        self._correlation = covariance / np.outer(scale, scale)

    def compute_residual_fraction(self, targets: list[int], features: list[int]) -> np.ndarray:
        """Returns the fraction `[n]` of each target's standard deviation that is unexplained.

        `targets` and `features` are column indices. The result is corrected for the degrees of
        freedom that the fit uses.
        """
        cross = self._correlation[np.ix_(features, targets)]
        gram = self._correlation[np.ix_(features, features)] + 1e-9 * np.eye(len(features))
        explained = (np.linalg.solve(gram, cross) * cross).sum(0)
        degrees_of_freedom = max(1 - (len(features) + 1) / self.row_count, 0.1)
        # Callers compare these results, so the floor prevents comparisons of rounding errors.
        return np.sqrt(np.maximum(1 - explained, 1e-7) / degrees_of_freedom)


def sample_window_ends(is_connected: np.ndarray, step_count: int, width: int) -> np.ndarray:
    """Returns the indices `[B]` of rows that follow `step_count` consecutive steps of an episode.

    Args:
        is_connected: `[N - 1]`, True where a row and the next row form a transition.
        step_count: The number of transitions that must precede a row.
        width: The number of regression variables. Rows are subsampled to limit rows times `width`.
    """
    is_end = np.append(False, is_connected) if step_count else np.ones(len(is_connected) + 1, bool)
    for _ in range(step_count - 1):
        is_end[1:] &= is_end[:-1]
    count, limit = int(is_end.sum()), max(min(_MAX_ROWS, _MAX_CELLS // width), 5 * width)
    if count <= limit:
        return np.flatnonzero(is_end)
    rows = np.random.default_rng(0).integers(len(is_end), size=limit * len(is_end) // count)
    return np.unique(rows[is_end[rows]])
