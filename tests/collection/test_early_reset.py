import numpy as np
import pytest
import tensorflow as tf
from builders import SMALL_FAST, build_random_policy, build_small_agent

from metrpo_tf.collection.collector import Collector
from metrpo_tf.collection.early_reset import EarlyReset
from metrpo_tf.data.dataset import Dataset
from metrpo_tf.data.transitions import count_steps
from metrpo_tf.tasks.task import Task


class StepCountBaseline:
    """Values Cliff's states at 0, but at -1 where the step count is in [start, stop)."""

    def __init__(self, start, stop):
        self.start, self.stop = start, stop

    def compute_values(self, observation):
        count = observation[..., 1]
        return -tf.cast((count >= self.start) & (count < self.stop), tf.float32)


def build_collector(baseline, copies=1, **settings):
    task, policy = Task(env="Cliff-v0", copies=copies), build_random_policy("Cliff-v0")
    collector, data = Collector(task, policy, 0, steps=300), Dataset(task)
    collector.early_reset = EarlyReset(task, data, baseline, **settings)
    return collector, data


def collect_twice(collector, data):
    data.add_episodes(first := collector.collect_episodes(data, 300))
    return first, collector.collect_episodes(data, 300)


def get_max_length(episodes):
    return max(len(episode.reward) for episode in episodes)


@pytest.mark.parametrize(
    ("low_value_steps", "settings", "expected_length"),
    [
        ((4, 99), {"steps": 3}, 6),
        ((5, 99), {"steps": 3}, 9),
        ((5, 9), {"steps": 3}, 12),  # No interval has only low values.
        ((0, 99), {"steps": 3}, 12),  # The initial states are no better.
        ((4, 99), {"steps": 3, "margin": 3.0}, 12),
        ((4, 99), {}, 12),
    ],
)
def test_episode_ends_after_interval_of_low_values(low_value_steps, settings, expected_length):
    first, second = collect_twice(*build_collector(StepCountBaseline(*low_value_steps), **settings))
    assert (get_max_length(first), get_max_length(second)) == (12, expected_length)
    assert count_steps(second) == 300
    for episode in second:
        np.testing.assert_array_equal(episode.terminated, episode.next_observation[:, 0] > 1)


def test_parallel_environments_give_same_episodes():
    sequential, parallel = (
        collect_twice(*build_collector(StepCountBaseline(4, 99), copies, steps=3))[1]
        for copies in (1, 7)
    )
    for expected, actual in zip(sequential, parallel, strict=True):
        np.testing.assert_allclose(actual.observation, expected.observation, atol=1e-5)


def test_evaluation_is_not_truncated():
    collector, data = build_collector(StepCountBaseline(4, 99), steps=3)
    collect_twice(collector, data)
    assert get_max_length(collector.collect_evaluation_episodes(20)) > 6


@pytest.mark.parametrize(
    ("binding", "expected"),
    [
        ("Agent.seed = 1", True),
        ("Collector.max_noise = 0.1", False),
        ("SinglePath.baseline = @LinearBaseline", False),
    ],
)
def test_early_reset_needs_critic_and_unlimited_exploration(binding, expected):
    agent = build_small_agent("Cliff-v0", *SMALL_FAST, binding, files=["fast/default.gin"])
    assert (agent.collector.early_reset is not None) == expected
