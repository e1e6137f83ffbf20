"""Detects outliers: finite but implausible values, such as a sensor reading of 1e30."""

import numpy as np

from metrpo_tf.data.transitions import Transitions
from metrpo_tf.tasks.spec import TaskSpec

# Outlier thresholds, in multiples of the typical magnitude. A rare, huge reward is often intended.
OBSERVATION_FACTOR, REWARD_FACTOR = 1e4, 1e10


def mark_outliers(values: np.ndarray, factor: float) -> np.ndarray:
    """Marks the values `[B, ...]` that exceed `factor` times their column's typical magnitude.

    The typical magnitude is the maximum after excluding the largest 1%. At least two values are
    excluded, because each observation appears in two transitions. The typical magnitude is at
    least 1, so that a column that is usually near zero can change without being an outlier.
    """
    if not len(magnitudes := abs(values)):
        return magnitudes > 0
    rank = max(len(values) - 1 - max(len(values) // 100, 2), 0)
    return magnitudes / factor > np.maximum(np.partition(magnitudes, rank, axis=0)[rank], 1)


def mark_outlier_steps(task: TaskSpec, rows: Transitions) -> np.ndarray:
    """Returns an outlier mask `[B, F + 1]` for transitions `[B]` with full observations.

    The first F columns mark outliers in the observation or the next observation. The last column
    marks outliers in the reward.
    """
    observations = task.select_columns(np.concatenate([rows.observation, rows.next_observation]))
    in_current, in_next = np.split(mark_outliers(observations, OBSERVATION_FACTOR), 2)
    return np.column_stack([in_current | in_next, mark_outliers(rows.reward, REWARD_FACTOR)])
