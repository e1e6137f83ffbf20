from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from builders import build_random_policy

from metrpo_tf.agents.policy_selection import (
    AveragingRule,
    StoppingRule,
    compute_acceptance_fraction,
)
from metrpo_tf.collection.deployment import Deployment
from metrpo_tf.protocols import ValidationResult

NAN = np.nan


@pytest.fixture
def policy():
    """A linear policy whose parameters are all 0."""
    policy = build_random_policy("Cliff-v0", hidden=())
    policy.assign(policy.deployed.assign(tf.zeros_like(policy.deployed)))
    return policy


def run_updates(selector, policy, compute_scores, iteration=0):
    """Runs updates that each add 1 to all parameters, and returns the metrics of each.

    `compute_scores` maps the first parameter, which thus counts the updates, to member scores.
    """

    def increment_parameters():
        policy.assign(policy.get_parameters() + 1)
        return {}

    def score_policy(parameters):
        scores = compute_scores(float(parameters[0]))
        return ValidationResult(scores, scores.mean())

    validator = SimpleNamespace(score_policy=score_policy)
    return list(selector.run_updates(iteration, increment_parameters, validator))


@pytest.mark.parametrize(
    ("candidate", "incumbent", "expected"),
    [
        ([1, 1, 1, -1, -1], [0] * 5, 0.6),
        ([1, 1, 1, 1, -100], [0] * 5, 0.8),
        ([1] * 7 + [-1] * 3, [0] * 10, 0.7),
        ([1] * 6 + [-1] * 4, [0] * 10, 0.6),
        ([0] * 5, [0] * 5, 1),
        ([1, 1, 1, 1, NAN], [0] * 5, 0.8),
        ([1, 1, 1, NAN, NAN], [0] * 5, 0.6),
        ([-9, -9, 1, 1, -1], [NAN, NAN, 0, 0, 0], 0.8),
        ([NAN] * 5, [NAN] * 5, 0),
    ],
)
def test_acceptance_fraction(candidate, incumbent, expected):
    assert compute_acceptance_fraction(np.float32(candidate), np.float32(incumbent)) == expected


@pytest.mark.parametrize(
    ("score", "settings", "update_count", "kept_count"),
    [
        pytest.param(lambda n: -n, {}, 25, 0, id="decreasing"),
        pytest.param(lambda n: -abs(n - 11), {}, 35, 10, id="one_peak"),
        pytest.param(lambda n: {5: 1, 30: 2}.get(n, 0), {}, 55, 30, id="accepted_at_patience"),
        pytest.param(lambda n: 100 if n == 5 else n, {}, 30, 5, id="increasing_below_best"),
        pytest.param(lambda n: n if n < 12 else NAN, {}, 35, 10, id="diverging"),
        pytest.param(lambda n: n, {}, 400, 400, id="increasing", marks=pytest.mark.slow),
        pytest.param(lambda n: n, {"max_updates": 3}, 3, 3, id="validated_at_max_updates"),
        pytest.param(lambda n: min(n, 6 - n), {"patience": 3}, 6, 3, id="validated_at_patience"),
    ],
)
def test_stopping_rule_restores_last_accepted_policy(
    policy, score, settings, update_count, kept_count
):
    selector = StoppingRule(Deployment(policy), **settings)
    metrics = run_updates(selector, policy, lambda n: np.full(5, score(n)))
    assert len(metrics) == update_count
    np.testing.assert_array_equal(policy.get_parameters(), kept_count)
    np.testing.assert_array_equal(policy.deployed, kept_count)
    assert metrics[-1]["kept_updates"] == kept_count
    assert metrics[-1]["imagined_return"] == score(kept_count)


def test_averaging_rule_deploys_average_if_enough_members_agree(policy):
    selector = AveragingRule(Deployment(policy), updates=10, agreement=0.4)
    # These iterations have decays 0, 1/2, 3/4 and 7/8, so the average is 10, 15, 18.75 and 21.4.
    slopes = {0: [-1] * 5, 8: [1, -1, -1, -1, -1], 24: [1, 1, -1, -1, -1], 56: [NAN] * 5}
    results = []
    for iteration, slope in slopes.items():
        metrics = run_updates(selector, policy, np.array(slope).__mul__, iteration)
        results.append((float(policy.deployed[0]), metrics[-1]["support"]))
    assert results == [(10, 0), (10, 0.2), (18.75, 0.4), (18.75, 0)]


def test_averaging_rule_keeps_updates_of_rejected_candidate(policy):
    selector = AveragingRule(Deployment(policy), updates=10)
    run_updates(selector, policy, lambda n: np.full(5, -n), iteration=1)
    np.testing.assert_array_equal(policy.deployed, 0)
    np.testing.assert_array_equal(policy.get_parameters(), 10)
