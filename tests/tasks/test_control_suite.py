import sys

import gymnasium as gym
import numpy as np
import pytest
from launching import run_command
from systems import ConstantActor

from metrpo_tf.collection.driver import collect_episodes
from metrpo_tf.errors import UserError
from metrpo_tf.tasks.task import Task, open_task

ENV = "dm_control/finger-turn_hard-v0"  # It has a scalar entry, and resets change its model.


def test_episode_equals_that_of_dm_control_and_is_truncated():
    with open_task(env="dm_control/acrobot-swingup-v0", action_repeat=3) as task:
        assert (task.horizon, task.copies) == (334, 10)
        (episode,) = collect_episodes(task, ConstantActor(task), [7], 1000, 1000)
    from dm_control import suite

    env = suite.load("acrobot", "swingup", {"random": 7})
    env.reset()
    steps = [env.step(episode.action[0]) for _ in range(1000)]
    assert steps[-1].last()
    assert episode.terminated.tolist() == [0] * 334
    assert episode.reward.sum() == pytest.approx(sum(step.reward for step in steps), rel=1e-5)
    expected = gym.spaces.flatten(task.observation_space, steps[-1].observation)
    np.testing.assert_array_equal(episode.next_observation[-1], np.float32(expected))


def test_episode_depends_only_on_seed():
    def collect_observations(copies):
        with open_task(env=ENV, copies=copies, horizon=5) as task:
            episodes = collect_episodes(task, ConstantActor(task), [1, 2, 1], 15, 5)
        return np.array([episode.next_observation for episode in episodes])

    sequential = collect_observations(copies=1)
    np.testing.assert_array_equal(collect_observations(copies=3), sequential)
    np.testing.assert_array_equal(sequential[0], sequential[2])
    assert not np.array_equal(sequential[0], sequential[1])


@pytest.mark.parametrize("module", ["dm_control", "shimmy"])
def test_missing_extra_is_named(monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=r"metrpo-tf\[dm-control\]"):
        Task(env=ENV)


@pytest.mark.slow
def test_environment_is_silent_without_display():
    program = (
        "from metrpo_tf.tasks.environments import make_environment;"
        "make_environment('dm_control/cheetah-run-v0', {}, (), None).reset()"
    )
    result = run_command(sys.executable, "-c", program, DISPLAY="")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
