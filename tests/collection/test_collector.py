import gin
import numpy as np
import pytest
import tensorflow as tf
from builders import build_random_policy, generate_transitions
from gymnasium.spaces import Box
from systems import Cliff, register_spaces

from metrpo_tf.collection.collector import Collector
from metrpo_tf.collection.exploration import PolicyNoise
from metrpo_tf.data.dataset import Dataset
from metrpo_tf.data.transitions import concatenate_steps, count_steps
from metrpo_tf.settings import InvalidSetting
from metrpo_tf.tasks.task import Task

UNIFORM_STD = 10 / 12**0.5  # Of uniform actions in [0, 10].
WIDE_ACTIONS_ENV = register_spaces("WideActions-v0", actions=Box(0, 10, (1,)))


def build_collector(env, copies=10, **settings):
    """Returns a collector with a random policy, and an empty dataset."""
    task = Task(env=env, copies=copies)
    return Collector(task, build_random_policy(env), seed=0, **settings), Dataset(task)


def build_policy_noise_collector(task):
    """Returns a collector whose policy samples actions with mean 6 and standard deviation 0.5."""
    policy = build_random_policy(WIDE_ACTIONS_ENV, hidden=())
    policy.assign(tf.constant([0, 0, 0.2, np.log(0.1)], tf.float32))
    return Collector(task, policy, 0, exploration=PolicyNoise)


def collect_actions(collector, data, max_steps):
    data.add_episodes(episodes := collector.collect_episodes(data, max_steps))
    return concatenate_steps(episodes).action


@pytest.fixture(scope="module")
def cliff_episodes():
    gin.clear_config()
    collector, data = build_collector("Cliff-v0", steps=500)
    return collector.collect_episodes(data, 10**6)


def test_collection_has_exact_step_count(cliff_episodes):
    assert count_steps(cliff_episodes) == 500


def test_no_transition_spans_a_reset(cliff_episodes):
    for episode in cliff_episodes:
        np.testing.assert_array_equal(episode.observation[:, 1], np.arange(len(episode.reward)))
        np.testing.assert_array_equal(episode.observation[1:], episode.next_observation[:-1])
        expected = Cliff.compute_next_state(episode.observation, episode.action)
        np.testing.assert_allclose(episode.next_observation, expected, atol=1e-6)


def test_time_limit_is_not_a_termination(cliff_episodes):
    for episode in cliff_episodes:
        np.testing.assert_array_equal(episode.terminated, episode.next_observation[:, 0] > 1)
    outcomes = [(len(episode.reward), episode.terminated[-1]) for episode in cliff_episodes[:-1]]
    assert (12, 0) in outcomes
    assert {terminated for length, terminated in outcomes if length < 12} == {1}


@pytest.fixture(scope="module")
def collectors():
    """A collector with one environment, and one with seven. Each has an empty dataset."""
    gin.clear_config()
    return [build_collector("Cliff-v0", copies) for copies in (1, 7)]


@pytest.mark.parametrize("max_steps", [1, 30, 217])
def test_episodes_do_not_depend_on_environment_count(collectors, max_steps):
    serial, parallel = (
        collector.collect_episodes(data, max_steps) for collector, data in collectors
    )
    assert [len(x.reward) for x in serial] == [len(x.reward) for x in parallel]
    for expected, actual in zip(*map(concatenate_steps, (serial, parallel)), strict=True):
        assert len(expected) == max_steps
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.fixture(scope="module")
def edge_case_rows():
    gin.clear_config()
    collector, data = build_collector("EdgeCase-v0")
    return concatenate_steps(collector.collect_episodes(data, 200))


def test_environment_cannot_modify_recorded_arrays(edge_case_rows):
    observation, action, reward, next_observation, _ = edge_case_rows
    expected = 0.5 * observation[:, 0] + action[:, 0] + 0.01 * (action[:, 1] - 20)
    np.testing.assert_allclose(next_observation[:, 0], expected, atol=1e-6)
    np.testing.assert_allclose(reward, -((expected - 1) ** 2), atol=1e-5)


def test_actions_are_clipped_to_their_bounds(edge_case_rows):
    action = edge_case_rows.action
    np.testing.assert_allclose([action.min(0), action.max(0)], [[-0.1, 10], [0.7, 30]], 1e-6)


def test_episode_time_limit_grows_from_first_horizon():
    collector, data = build_collector(
        "EdgeCase-v0", copies=1, steps=12, first_steps=8, first_horizon=3, horizon_growth=0.25
    )
    lengths = []
    for max_steps in (100, 100, 11):
        data.add_episodes(episodes := collector.collect_episodes(data, max_steps))
        lengths.append([len(episode.reward) for episode in episodes])
    assert lengths == [[3, 3, 2], [5, 5, 2], [8, 3]]


def test_max_noise_of_wrong_length_is_rejected():
    with pytest.raises(InvalidSetting, match=r"Collector.max_noise = \[1, 2, 3\]"):
        build_collector("EdgeCase-v0", max_noise=[1, 2, 3])


def test_parameter_noise_perturbs_a_copy_of_the_policy_once_per_episode():
    env = "LinearQuadratic-v0"
    task, policy = Task(env=env, copies=10), build_random_policy(env, hidden=())
    policy.assign(parameters := tf.constant([-0.1, -0.1, 0.0, 0.0]))
    gin.bind_parameter("PaperExploration.max_std", 0)
    collector = Collector(task, policy, seed=0, steps=2000)
    bias_change = tf.constant([0.0, 0.0, 0.01, 0.0])
    collector.exploration.record_parameter_change(bias_change)
    episodes = collector.collect_episodes(Dataset(task), 2000)
    biases = np.array([x.action[:, 0] / 4 + 0.1 * x.observation.sum(1) for x in episodes])
    assert biases.std(1).max() < 1e-6
    assert biases[:, 0].std() == pytest.approx(0.03, rel=0.25)
    np.testing.assert_array_equal(policy.get_parameters(), parameters)


@pytest.mark.slow
def test_policy_noise_is_uniform_only_in_first_collection():
    task = Task(env=WIDE_ACTIONS_ENV)
    collector, data = build_policy_noise_collector(task), Dataset(task)
    for expected_moments in ([5, UNIFORM_STD], [6, 0.5]):
        actions = collect_actions(collector, data, 2000)
        np.testing.assert_allclose([actions.mean(), actions.std()], expected_moments, rtol=0.05)


@pytest.mark.parametrize(("second_goal", "expected_std"), [(0.5, 0.5), (-0.5, UNIFORM_STD)])
def test_first_goal_change_causes_one_random_collection(second_goal, expected_std):
    task = Task(env=WIDE_ACTIONS_ENV)
    collector, data = build_policy_noise_collector(task), Dataset(task)
    for goal in 0.5, second_goal:
        rows = generate_transitions(task, 50)
        rows.observation[:, 1] = rows.next_observation[:, 1] = goal
        data.add_episodes([rows])
    stds = [collect_actions(collector, data, 300).std() for _ in range(2)]
    assert stds == pytest.approx([expected_std, 0.5], rel=0.15)
