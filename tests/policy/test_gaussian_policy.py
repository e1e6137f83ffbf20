import numpy as np
import pytest
import tensorflow as tf
from builders import build_random_policy, generate_transitions

from metrpo_tf.tasks.task import Task

ENV = "EdgeCase-v0"


def test_normalized_policy_is_invariant_to_observation_units():
    rows, means = generate_transitions(Task(env=ENV), 50), []
    for observation in rows.observation, rows.observation * np.float32([1e4, 1e-3]) + [5e4, 0]:
        policy = build_random_policy(ENV, normalize_inputs=True)
        policy.update_normalizers(rows._replace(observation=observation))
        means.append(policy(np.float32(observation)).mean())
    np.testing.assert_allclose(*means, atol=1e-5)


@pytest.mark.parametrize(("iteration", "expected"), [(0, 0.9), (20, 0.45), (40, 0.3)])
def test_initial_std_decays_with_iteration(iteration, expected):
    policy = build_random_policy(ENV, initial_std=0.9, std_decay=0.05)
    policy.reset_std(iteration)
    np.testing.assert_allclose(policy(tf.zeros([1, 2])).stddev(), [[expected] * 2], rtol=1e-6)


def test_normalizer_update_preserves_deployed_actions():
    policy = build_random_policy(ENV, normalize_inputs=True)
    rows = generate_transitions(Task(env=ENV), 50)
    # The second column is constant in the first update, and varies in the second.
    policy.update_normalizers(rows._replace(observation=rows.observation * [1, 0] + [0, 7]))
    expected = policy.compute_mean(rows.observation, policy.deployed)
    assert np.std(expected, 0).min() > 1e-3
    policy.update_normalizers(rows._replace(observation=3 * rows.observation + 2))
    np.testing.assert_allclose(
        policy.compute_mean(rows.observation, policy.deployed), expected, atol=1e-5
    )
