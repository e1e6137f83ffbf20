"""Tests that collection, the dataset and an exported policy build the same history windows."""

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from builders import SEED, build_small_agent

from metrpo_tf import load_policy
from metrpo_tf.serving.saved_model import PolicyWriter
from metrpo_tf.tasks.history import Window
from metrpo_tf.tasks.spaces import InvalidObservation

WINDOW = Window(frame_size=2, default_action=np.array([0.5]), history=2)
OBSERVATIONS = np.array([[1, 2], [3, 4], [5, 6], [7, 8.0]])
ACTIONS = np.array([[10], [20], [30.0]])
EXPECTED_WINDOWS = [
    [1, 2, 1, 2, 0.5, 1, 2, 0.5],
    [3, 4, 1, 2, 10, 1, 2, 0.5],
    [5, 6, 3, 4, 20, 1, 2, 10],
    [7, 8, 5, 6, 30, 3, 4, 20],
]


def test_episode_windows_are_padded_with_first_observation():
    assert WINDOW.build_episode_windows(OBSERVATIONS, ACTIONS).tolist() == EXPECTED_WINDOWS


def test_shift_window_advances_one_step():
    windows = WINDOW.shift_window(np.array(EXPECTED_WINDOWS[:-1]), ACTIONS, OBSERVATIONS[1:])
    assert windows.tolist() == EXPECTED_WINDOWS[1:]


@pytest.mark.parametrize(
    ("with_actions", "expected"), [(False, [1, 3, 6]), (True, [1, 3, 4, 6, 7])]
)
def test_column_indices_cover_every_lag(with_actions, expected):
    assert WINDOW.get_column_indices([1], with_actions) == expected


def test_column_names_include_lag():
    assert WINDOW.generate_names("xy", "u")[2:6] == ["x[t-1]", "y[t-1]", "u[t-1]", "x[t-2]"]


@pytest.fixture(scope="module")
def agent():
    """An agent with a history of 3 and random deployed parameters."""
    bindings = "Task.history = 3", "Task.columns = [2, 0]", "Task.horizon = 8"
    agent = build_small_agent("Pendulum-v1", *bindings, "Dataset.hold_out_every = None")
    agent.policy.deployed.assign(tf.random.stateless_normal(agent.policy.deployed.shape, SEED) / 4)
    return agent


@pytest.fixture(scope="module")
def episodes(agent):
    """Episodes of the deterministic policy, which are also in the agent's dataset."""
    episodes = agent.evaluate_policy(3)
    agent.add_episodes(episodes)
    return episodes


@pytest.fixture(scope="module")
def exported_policy(agent, episodes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("policy")
    PolicyWriter(agent, "").save(directory / "1", None)
    return load_policy(directory)


@pytest.fixture
def policy(exported_policy):
    exported_policy.reset()
    return exported_policy


@pytest.mark.slow
def test_dataset_windows_reproduce_collected_actions(agent, episodes):
    rows = agent.data.training.read(tf.range(sum(len(x.reward) for x in episodes)))
    means = agent.policy.compute_mean(rows.observation, agent.policy.deployed)
    np.testing.assert_allclose(np.clip(means, -1, 1), rows.action, atol=1e-5)


@pytest.mark.slow
def test_exported_policy_names_window_columns(policy):
    assert policy.description["window"][6] == "action[0][t-1]"


@pytest.mark.slow
def test_exported_policy_keeps_action_space(policy):
    assert policy.action_space == gym.make("Pendulum-v1").action_space


@pytest.mark.slow
def test_exported_policy_reproduces_collected_actions(policy, episodes):
    for episode in episodes[:2]:
        policy.reset()
        actions = [policy.predict(observation)[0] for observation in episode.observation]
        np.testing.assert_allclose(actions, episode.action, atol=1e-5)


@pytest.mark.slow
def test_batch_size_change_requires_reset(policy, episodes):
    policy.predict(episodes[0].observation[0])
    with pytest.raises(ValueError, match="reset"):
        policy.predict(episodes[0].observation)


@pytest.mark.slow
def test_episode_start_resets_only_its_row(policy, episodes):
    first, second = episodes[:2]
    for first_index, second_index in enumerate([0, 1, 2, 0, 1, 2, 3, 4]):
        batch = np.stack([first.observation[first_index], second.observation[second_index]])
        episode_start = np.array([first_index == 0, second_index == 0])
        actions, _ = policy.predict(batch, episode_start=episode_start)
        expected = [first.action[first_index], second.action[second_index]]
        np.testing.assert_allclose(actions, expected, atol=1e-5)


@pytest.mark.slow
def test_episode_start_allows_batch_size_change(policy, episodes):
    policy.predict(episodes[0].observation[:2])
    action, _ = policy.predict(episodes[0].observation[0], episode_start=True)
    np.testing.assert_allclose(action, episodes[0].action[0], atol=1e-5)


@pytest.mark.slow
def test_rejected_observation_does_not_enter_window(policy, episodes):
    first, second = episodes[0].observation[:2]
    policy.predict(first)
    with pytest.raises(InvalidObservation):
        policy.predict(second * np.nan)
    np.testing.assert_allclose(policy.predict(second)[0], episodes[0].action[1], atol=1e-5)


@pytest.mark.slow
def test_applied_action_replaces_predicted_action_in_window(policy, episodes):
    first, second = episodes[0].observation[:2]
    policy.predict(first)
    window = np.float32([[*second, *first, 1.5, *first, 0, *first, 0]])
    np.testing.assert_array_equal(policy.predict(second, applied=[1.5])[0], policy.serve(window)[0])
