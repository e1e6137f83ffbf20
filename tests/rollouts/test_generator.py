import numpy as np
import pytest
import tensorflow as tf
from builders import SEED
from known_models import build_cliff_rollouts
from systems import Cliff

from metrpo_tf.agents.validators import EnsembleJudge
from metrpo_tf.collection.collector import Collector
from metrpo_tf.device import use_device


@pytest.mark.slow
def test_rollouts_with_true_dynamics_equal_real_episodes():
    generator, _ = build_cliff_rollouts()
    collector = Collector(generator.world_model.spec, generator.policy, seed=0)
    episodes = collector.collect_evaluation_episodes(30)
    assert 0 < sum(episode.terminated[-1] for episode in episodes) < len(episodes)

    initial_states = np.stack([episode.observation[0] for episode in episodes])
    rollouts = generator.generate_rollouts(initial_states, SEED, noise_scale=0.0)
    for index, episode in enumerate(episodes):
        length = len(episode.reward)
        states, _, reward, alive = (field.numpy()[:, index] for field in rollouts[:4])
        np.testing.assert_allclose(states[1 : length + 1], episode.next_observation, atol=1e-5)
        np.testing.assert_allclose(reward, np.pad(episode.reward, (0, 12 - length)), atol=1e-5)
        np.testing.assert_array_equal(alive, [1, *(1 - episode.terminated), *[0] * (12 - length)])


@pytest.fixture(scope="module")
def policy_with_rollouts():
    """A policy with standard deviation 1, and 5000 of its rollouts of one step."""
    with use_device("CPU:0", eager=True):
        generator, sampler = build_cliff_rollouts(horizon=1)
        return generator.policy, generator.generate_rollouts(sampler.sample(5000, SEED), SEED)


def test_rollouts_store_unclipped_actions(policy_with_rollouts):
    policy, rollouts = policy_with_rollouts
    noise = (rollouts.action[0] - policy(rollouts.observation[0]).mean()).numpy()
    np.testing.assert_allclose([noise.mean(), noise.std()], [0, 1], atol=0.04)


def test_model_receives_clipped_actions(policy_with_rollouts):
    _, rollouts = policy_with_rollouts
    clipped_action = tf.clip_by_value(rollouts.action[0], -1, 1)
    expected = Cliff.compute_next_state(rollouts.observation[0], 3 + 2 * clipped_action)
    np.testing.assert_allclose(rollouts.observation[1], expected, atol=1e-5)


@pytest.mark.slow
def test_only_diverging_member_has_nan_validation_score():
    generator, sampler = build_cliff_rollouts(nan_below=-0.7)
    validator = EnsembleJudge(generator, sampler, None, np.random.default_rng(0), rollouts=50)
    scores = validator.compute_member_scores(generator.policy.get_parameters()).numpy()
    assert scores[0] == scores[1]
    assert np.isnan(scores[2])
