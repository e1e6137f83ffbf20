import numpy as np
import pytest
import tensorflow as tf
from builders import build_small_agent, generate_transitions
from plants import generate_log, read_log

from metrpo_tf.data.dataset import Dataset
from metrpo_tf.tasks.task import Task


def read_all_rows(buffer):
    return buffer.read(tf.range(buffer.size))


@pytest.fixture
def dataset():
    """Seven two-step episodes, added in three calls. Each reward is its episode's index."""
    task = Task(env="Cliff-v0")
    dataset = Dataset(task)
    episodes = [generate_transitions(task, 2)._replace(reward=np.float32([i, i])) for i in range(7)]
    for batch in episodes[:2], episodes[2:3], episodes[3:]:
        dataset.add_episodes(batch)
    return dataset


def test_every_third_episode_goes_to_validation_set(dataset):
    assert read_all_rows(dataset.validation).reward.numpy().tolist() == [5, 5, 2, 2]


def test_other_episodes_go_to_training_set(dataset):
    rewards = read_all_rows(dataset.training).reward.numpy()
    assert rewards.tolist() == [6, 6, 4, 4, 3, 3, 1, 1, 0, 0]


def test_counters_include_validation_set(dataset):
    assert (dataset.episode_count, dataset.step_count) == (7, 14)


def test_normalizer_receives_training_rows_with_unit_scale_actions():
    agent = build_small_agent("Cliff-v0")
    episodes = [generate_transitions(agent.task, 4, seed) for seed in range(3)]
    agent.add_episodes(episodes)
    inputs = np.concatenate([np.hstack([x.observation, (x.action - 3) / 2]) for x in episodes[:2]])
    np.testing.assert_allclose(agent.ensemble.input_normalizer.mean, inputs.mean(0), atol=1e-6)


def test_every_window_with_outlier_is_dropped():
    task = Task(env="Pendulum-v1", history=3)
    dataset = Dataset(task, hold_out_every=None)
    frames = np.random.default_rng(0).uniform(-1, 1, (201, 3)).astype(np.float32)
    frames[50, 0] = 1e30
    episode = generate_transitions(task, 200)
    dataset.add_episodes([episode._replace(observation=frames[:-1], next_observation=frames[1:])])
    rows = read_all_rows(dataset.training)
    assert len(rows.reward) == 195
    assert np.abs(rows.observation).max() < 10


def test_initial_state_replays_external_columns_after_its_steps_are_evicted():
    episodes = read_log(generate_log().assign(target=np.arange(400)))
    dataset = Dataset(Task(), training_rows=50, validation_rows=10)
    dataset.add_logs(episodes)
    states = read_all_rows(dataset.episode_starts)
    targets, step_indices = states[:, 0], states[:, -1]
    assert np.min(targets) == 0
    next_targets = dataset.external_buffer.read_by_index(step_indices)[:, 0]
    np.testing.assert_array_equal(next_targets, targets + 1)


@pytest.mark.parametrize(("hold_out_every", "expected"), [(None, True), (3, False)])
def test_online_steps_enter_validation_set_of_logs_only_with_hold_out(hold_out_every, expected):
    task = Task(env="EdgeCase-v0")
    data = Dataset(task, hold_out_every=hold_out_every)
    data.add_logs([generate_transitions(task, 400)])
    logged_size = int(data.validation.size)
    data.add_episodes([generate_transitions(task, 10, seed) for seed in range(10)])
    assert data.validates_on_logs == (int(data.validation.size) == logged_size) == expected
