"""Tests the checks on what an environment returns."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from systems import EdgeCaseEnv

from metrpo_tf.collection.driver import EnvironmentFailure, collect_episodes
from metrpo_tf.tasks.conformance import ConformanceError
from metrpo_tf.tasks.spaces import InvalidObservation, UnsupportedSpace, flatten_observation
from metrpo_tf.tasks.task import Task
from metrpo_tf.training.command import train

SIZE_ONE_AXIS_CASES = [
    (Box(0, 5, (2,)), [[1], [2]], [1, 2]),
    (Box(0, 5, (1,)), 3, [3]),
    (Discrete(2), 1.0, [0, 1]),
]


class ScriptedEnv(gym.Env):
    """Returns `get_observation(step_index)` as its observation, regardless of its space."""

    action_space = Box(-1, 1, (1,))

    def __init__(self, space, get_observation):
        self.observation_space, self._get_observation = space, get_observation

    def reset(self, *, seed=None, options=None):
        self._step_count = 0
        return self._get_observation(0), {}

    def step(self, action):
        self._step_count += 1
        return self._get_observation(self._step_count), 0.0, False, False, {}


class ZeroActor:
    def start_episode(self, env_index, episode_index):
        return 0

    def select_actions(self, observations, env_indices):
        return np.zeros((len(observations), 1), np.float32)


def collect_episode(env, max_steps=3):
    task = Task(env=env)
    task.observation_checker.should_check_precision = True
    return collect_episodes(task, ZeroActor(), [0], max_steps, task.horizon)[0]


@pytest.mark.parametrize(("space", "observation", "expected"), SIZE_ONE_AXIS_CASES)
def test_collection_ignores_axes_of_size_one(space, observation, expected):
    episode = collect_episode(ScriptedEnv(space, lambda step: observation))
    assert episode.observation[0].tolist() == expected


@pytest.mark.parametrize(("space", "observation", "expected"), SIZE_ONE_AXIS_CASES)
def test_flatten_observation_ignores_axes_of_size_one(space, observation, expected):
    assert flatten_observation(space, observation).tolist() == expected


@pytest.mark.parametrize(
    ("space", "observation", "cause_type", "pattern"),
    [
        (Box(-5, 5, (2, 3)), np.zeros((3, 2)), ConformanceError, r"\(3, 2\).*\(2, 3\)"),
        (Box(-5, 5, (1,)), np.zeros(3), ConformanceError, r"\(3,\)"),
        (Box(-5, 5, (1,), np.int64), np.array([0.5]), ConformanceError, "int64"),
        (Box(-5, 5, (1,)), np.array([1j]), ConformanceError, "float32"),
        (Discrete(3), -1, ConformanceError, r"-1.*Discrete\(3\)"),
        (Dict(a=Box(0, 1, (1,))), {"b": [0]}, InvalidObservation, "'a'"),
    ],
    ids=["transposed", "too_long", "fractional", "complex", "not_in_discrete", "missing_key"],
)
def test_observation_that_mismatches_space_is_rejected(space, observation, cause_type, pattern):
    with pytest.raises(EnvironmentFailure, match=pattern) as error:
        collect_episode(ScriptedEnv(space, lambda step: observation))
    assert isinstance(error.value.__cause__, cause_type)


@pytest.fixture
def out_of_bounds_env():
    """Its readings exceed the bounds of its space, and float16 cannot represent them."""
    return ScriptedEnv(Box(0, 1, (1,), np.float16), lambda step: [2049.5 + step])


def test_out_of_bounds_readings_are_stored_unchanged(out_of_bounds_env):
    assert collect_episode(out_of_bounds_env).observation[:, 0].tolist() == [2049.5, 2050.5, 2051.5]


def test_out_of_bounds_readings_warn_once(out_of_bounds_env, capsys):
    collect_episode(out_of_bounds_env)
    assert capsys.readouterr().err.count("observation[0]") == 1


def test_variation_below_float32_resolution_is_rejected():
    def get_observation(step):
        return np.array([1 + 1e-9 * step, 101_325.0 + 0.1 * step, 1e8 + np.sin(step)])

    with pytest.raises(EnvironmentFailure, match="column 2.*float32"):
        collect_episode(ScriptedEnv(Box(0, np.inf, (3,), np.float64), get_observation), 100)


@pytest.mark.parametrize("has_time_limit", [False, True])
@pytest.mark.parametrize("method", ["reset", "step"])
def test_old_gym_api_is_rejected(method, has_time_limit):
    env = ScriptedEnv(Box(0, 1, (2,)), lambda step: np.zeros(2))
    results = {"reset": np.zeros(2), "step": (np.zeros(2), 0.0, False, {})}
    setattr(env, method, lambda *args, **kwargs: results[method])
    with pytest.raises(EnvironmentFailure, match=rf"{method}\(\).*Gym API"):
        collect_episode(gym.wrappers.TimeLimit(env, 9) if has_time_limit else env)


@pytest.mark.parametrize("bounds", [(-1e10, 1e10), (0, np.finfo(np.float32).max), (0, 0)])
def test_placeholder_action_bounds_are_rejected_without_side_effects(tmp_path, bounds):
    env, close_calls = EdgeCaseEnv(), []
    env.action_space, env.close = Box(*bounds, (1,)), lambda: close_calls.append(True)
    gym.register(env_id := f"Placeholder{bounds[1]:.0f}-v0", lambda: env)
    with pytest.raises(UnsupportedSpace, match=env_id):
        train(tmp_path / "run", env=env_id)
    assert close_calls == [True]
    assert not (tmp_path / "run").exists()


def test_truncation_at_default_horizon_warns(capsys):
    episode = collect_episode(ScriptedEnv(Box(0, 1, (1,)), lambda step: np.zeros(1)), 3000)
    assert len(episode.reward) == 1000
    assert "Task.horizon" in capsys.readouterr().err
