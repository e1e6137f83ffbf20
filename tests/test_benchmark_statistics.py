import itertools

import numpy as np
import pytest
from launching import TESTS

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(TESTS.parent / "benchmarks")
    from score_statistics import compute_interval, compute_iqm, compute_largest_drop, compute_mean


@pytest.mark.parametrize(
    ("task_scores", "expected"),
    [
        ([[7]], 7),
        ([[9, 1, 2]], 4),
        ([[1000, 2, -50, 4]], 3),
        ([[10, 9, 8, 7, 6, 5, 4, 100, -100, 0]], 6.5),
        ([[1, 2, 3], [4, 5, 6, 70, 80]], 4.5),
    ],
)
def test_iqm_trims_a_quarter_from_each_end(task_scores, expected):
    assert compute_iqm([*map(np.array, task_scores)]) == expected


def test_mean_weights_tasks_equally():
    assert compute_mean([np.array([1, 2, 3]), np.array([10])]) == 6


def test_interval_of_mean_matches_normal_approximation():
    scores = np.random.default_rng(1).normal(size=100)
    expected = scores.mean() + np.array([-1.96, 1.96]) * scores.std() / 10
    assert compute_interval(compute_mean, [scores]) == pytest.approx(expected, abs=0.01)


def test_stratified_interval_matches_enumeration_of_all_resamples():
    task_scores = np.array([0.1, 0.5, 0.7, 1.3]), np.array([0.4, 0.9, 2.0])
    resamples = itertools.product(*(itertools.product(x, repeat=len(x)) for x in task_scores))
    iqms = [sum(sorted(first + second)[1:-1]) / 5 for first, second in resamples]
    lower, upper = compute_interval(compute_iqm, task_scores)
    assert np.percentile(iqms, 2) <= lower + 1e-9 and lower - 1e-9 <= np.percentile(iqms, 3)
    assert np.percentile(iqms, 97) <= upper + 1e-9 and upper - 1e-9 <= np.percentile(iqms, 98)


def test_interval_excludes_variance_between_tasks():
    assert compute_interval(compute_iqm, [np.zeros(4), np.ones(4)]) == (0.5, 0.5)


def test_interval_is_reproducible_and_requires_three_seeds_per_task():
    scores = np.sqrt(np.arange(10))
    assert compute_interval(compute_iqm, [scores]) == compute_interval(compute_iqm, [scores])
    assert compute_interval(compute_iqm, [scores, scores[:2]]) is None


@pytest.mark.parametrize(
    ("eval_returns", "expected"), [([1, 2, 3], 0), ([np.nan, 0, 10, 7, np.nan, 4, 20, 15], 6)]
)
def test_largest_drop_is_relative_to_best_earlier_return(eval_returns, expected):
    assert compute_largest_drop(eval_returns) == expected
