"""Statistics of scores and learning curves: the interquartile mean (IQM) and the bootstrap."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

_MIN_SEED_COUNT, _RESAMPLE_COUNT = 3, 10_000

# Maps each task's scores, with the seeds on the last axis, to a value without that axis.
Statistic = Callable[[Sequence[np.ndarray]], np.ndarray]


def compute_mean(task_scores: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the mean of the tasks' means."""
    return np.mean([scores.mean(-1) for scores in task_scores], 0)


def compute_iqm(task_scores: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the mean of all n scores without the lowest and the highest floor(n / 4)."""
    scores = np.sort(np.concatenate(task_scores, -1))
    trim_count = scores.shape[-1] // 4
    return scores[..., trim_count : scores.shape[-1] - trim_count].mean(-1)


def compute_interval(
    statistic: Statistic, task_scores: Sequence[np.ndarray]
) -> tuple[float, float] | None:
    """Returns the 95% percentile bootstrap interval, resampling the seeds within each task.

    Returns None if a task has fewer than 3 seeds.
    """
    if min(map(len, task_scores)) < _MIN_SEED_COUNT:
        return None
    generator = np.random.default_rng(0)
    resamples = [generator.choice(x, (_RESAMPLE_COUNT, len(x))) for x in task_scores]
    lower, upper = np.percentile(statistic(resamples), [2.5, 97.5])
    return float(lower), float(upper)


def compute_largest_drop(eval_returns: ArrayLike) -> float:
    """Returns the furthest that a return is below the best earlier one, ignoring NaN."""
    returns = np.asarray(eval_returns, float)
    return float(np.fmax.reduce(np.fmax.accumulate(returns) - returns))
