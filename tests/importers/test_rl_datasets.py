"""Minari datasets and D4RL-style arrays."""

import gin
import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer
from plants import get_lengths

from metrpo_tf.config import parsing
from metrpo_tf.data.transitions import concatenate_steps
from metrpo_tf.errors import UserError
from metrpo_tf.importers.datasets import bind_dataset_columns
from metrpo_tf.importers.segmentation import read_episodes
from metrpo_tf.importers.table import Logs
from metrpo_tf.tasks.task import Task

PENDULUM = "Task.env = 'Pendulum-v1'"


@pytest.fixture(scope="module")
def arrays():
    """Four episodes of 40 steps. The second terminates, and the others time out."""
    env, rows = gym.make("Pendulum-v1"), []
    env.action_space.seed(0)
    for episode in range(4):
        observation = env.reset(seed=episode)[0]
        for step in range(40):
            next_observation, reward, *_ = env.step(action := env.action_space.sample())
            flags = step == 39 and episode == 1, step == 39 and episode != 1
            rows.append([observation, action, np.float32(reward), *flags, next_observation])
            observation = next_observation
    keys = "observations", "actions", "rewards", "terminals", "timeouts", "next_observations"
    return dict(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True))


def read_dataset(path, *bindings):
    parsing.configure([], bindings)
    bind_dataset_columns(logs := Logs(path=str(path)))
    return read_episodes(logs, Task())


def assert_matches_arrays(episodes, arrays):
    assert get_lengths(episodes) == [40] * 4
    keys = "observations", "actions", "rewards", "next_observations", "terminals"
    for values, key in zip(concatenate_steps(episodes), keys, strict=True):
        np.testing.assert_array_equal(values, arrays[key], key)


def test_hdf5_arrays_need_no_column_names_with_an_environment(tmp_path, arrays):
    with h5py.File(tmp_path / "data.hdf5", "w") as file:
        file.update(arrays)
    assert_matches_arrays(read_dataset(tmp_path / "data.hdf5", PENDULUM), arrays)


def test_arrays_need_only_action_bounds_without_an_environment(tmp_path, arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    episodes = read_dataset(tmp_path / "data.npz", "Columns.actions = {'torque': (-2, 2)}")
    assert_matches_arrays(episodes, arrays)


def test_arrays_without_next_observations_lose_each_last_step(tmp_path, arrays):
    np.savez(tmp_path / "data.npz", **{key: arrays[key] for key in [*arrays][:5]})
    episodes = read_dataset(tmp_path / "data.npz", PENDULUM)
    assert get_lengths(episodes) == [39] * 4
    assert [episode.terminated.sum() for episode in episodes] == [0, 1, 0, 0]


def test_time_limit_is_inferred_without_timeouts(tmp_path, arrays, capsys):
    np.savez(tmp_path / "data.npz", **{key: arrays[key] for key in [*arrays][:3]})
    assert get_lengths(read_dataset(tmp_path / "data.npz", PENDULUM)) == [39] * 4
    assert "40 steps" in capsys.readouterr().err


def test_environment_time_limit_replaces_absent_timeouts(tmp_path):
    values = np.random.default_rng(0).uniform(-1, 1, [500, 5])
    np.savez(
        path := tmp_path / "data.npz",
        observations=values[:, :3],
        actions=values[:, 3],
        rewards=values[:, 4],
    )
    assert get_lengths(read_dataset(path, PENDULUM)) == [199, 199, 99]


def test_arrays_without_episode_ends_get_warning(tmp_path, arrays, capsys):
    np.savez(tmp_path / "data.npz", **{key: arrays[key][20:140] for key in [*arrays][:3]})
    read_dataset(tmp_path / "data.npz", PENDULUM)
    assert "timeouts" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("", "Columns.actions"),
        ("Task.env = 'MountainCarContinuous-v0'", "size 3.* has 2"),
    ],
)
def test_arrays_that_do_not_fit_the_task_are_rejected(tmp_path, arrays, binding, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(UserError, match=message):
        read_dataset(tmp_path / "data.npz", binding)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Minari warns about missing metadata.
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari_dataset_needs_no_settings(tmp_path, monkeypatch, arrays, data_format):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    buffers = []
    for rows in np.arange(160).reshape(4, 40):
        states = np.vstack([arrays["observations"][rows], arrays["next_observations"][rows[-1]]])
        buffers.append(
            EpisodeBuffer(
                observations={"angle": states[:, :2], "speed": states[:, 2:]},
                actions=arrays["actions"][rows],
                rewards=[*arrays["rewards"][rows]],
                terminations=[*arrays["terminals"][rows]],
                truncations=[*arrays["timeouts"][rows]],
            )
        )
    parts = {"angle": gym.spaces.Box(-1, 1, (2,)), "speed": gym.spaces.Box(-8, 8, (1,))}
    spaces = {"observation_space": gym.spaces.Dict(parts), "action_space": gym.spaces.Box(-2, 2)}
    minari.create_dataset_from_buffers("pendulum-v0", buffers, data_format=data_format, **spaces)
    assert_matches_arrays(read_dataset(tmp_path / "pendulum-v0"), arrays)
    assert gin.query_parameter("Columns.actions") == {"action[0]": (-2, 2)}
