"""`Task.action_repeat` in collection. `training/test_action_repeat_runs.py` has whole runs."""

import gymnasium as gym
import numpy as np
import pytest
from systems import Cliff, ConstantActor, EdgeCaseEnv

from metrpo_tf.collection.driver import collect_episodes
from metrpo_tf.errors import UserError
from metrpo_tf.tasks.task import Task


def collect_episode(task):
    return collect_episodes(task, ConstantActor(task), [0], 10**4, task.horizon)[0]


@pytest.mark.parametrize("time_limit", [12, 13, 14])
@pytest.mark.parametrize("create_env", [EdgeCaseEnv, lambda: gym.make("Pendulum-v1").unwrapped])
def test_decision_sums_rewards_up_to_time_limit(create_env, time_limit):
    env = gym.wrappers.TimeLimit(create_env(), time_limit)
    steps = collect_episode(Task(env=env))
    decisions = collect_episode(task := Task(env=env, action_repeat=3))
    first_indices = np.arange(0, time_limit, 3)
    assert task.horizon == len(first_indices)
    np.testing.assert_allclose(decisions.reward, np.add.reduceat(steps.reward, first_indices), 1e-5)
    np.testing.assert_array_equal(decisions.observation, steps.observation[first_indices])
    np.testing.assert_array_equal(decisions.next_observation[-1], steps.next_observation[-1])
    assert not decisions.terminated.any()


def test_decision_stops_at_termination():
    steps = collect_episode(Task(env=Cliff()))
    decisions = collect_episode(Task(env=Cliff(), action_repeat=len(steps.reward) + 1))
    assert decisions.terminated.tolist() == [1]
    np.testing.assert_array_equal(decisions.next_observation[0], steps.next_observation[-1])


def test_horizon_counts_decisions():
    task = Task(env="Pendulum-v1", action_repeat=2, horizon=150)  # Its own limit is 200 steps.
    assert len(collect_episode(task).reward) == task.time_limit == 150


def test_only_reward_function_of_environment_is_ignored():
    task = Task(env=Cliff(), action_repeat=2)
    assert (task.reward, bool(task.termination), task.wrapper_names) == (None, True, [])


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [({}, r"Task\.env"), ({"env": Cliff(), "reward": Cliff().reward_function}, r"Task\.reward")],
)
def test_unsupported_combination_is_rejected(settings, pattern):
    with pytest.raises(UserError, match=rf"Task\.action_repeat = 2.*{pattern}"):
        Task(action_repeat=2, **settings)
