import itertools

import numpy as np
import pytest
from systems import register_spaces

from metrpo_tf.collection.driver import EnvironmentFailure, collect_episodes
from metrpo_tf.data.dataset import Dataset
from metrpo_tf.data.transitions import concatenate_steps, count_steps
from metrpo_tf.tasks.task import Task

INVALID_VALUES = {
    "return_observation 23 nan": "nan in observation column 0",
    "return_observation 23 -inf": "-inf in observation column 0",
    "return_observation 23 -9999": "-9999 in observation column 0",
    "return_observation 23 1e30": r"1e\+30 in observation column 0",
    "return_reward 23 inf": "reward of inf",
    "return_reward 23 1e300": r"reward of 1e\+300",
}


class MidpointActor:
    """Always selects the centre of the action space."""

    def __init__(self, task):
        self._actions = task.actions.from_unit(np.zeros((task.copies, task.action_size)))

    def start_episode(self, env_index, episode_index):
        return episode_index

    def select_actions(self, observations, env_indices):
        return self._actions.copy()


def run_driver(task, max_steps, episode_store=None):
    actor, indices = MidpointActor(task), itertools.count()
    return collect_episodes(task, actor, indices, max_steps, task.horizon, episode_store)


def test_nested_spaces_are_flattened():
    (episode,) = run_driver(Task(env="Nested-v0"), 5)
    assert (episode.observation.shape, episode.action.shape) == ((5, 5), (5, 6))
    assert (episode.observation[:, 4] >= 5).all()


def test_nan_reward_is_rejected():
    with pytest.raises(EnvironmentFailure, match="step 3 of episode 0.*reward of nan"):
        run_driver(Task(env=register_spaces("NanReward-v0", nan_at=3)), 10)


@pytest.mark.parametrize(("fault", "value"), INVALID_VALUES.items())
def test_error_names_invalid_value(inject_fault, fault, value):
    task = Task(env="FaultInjection-v0", copies=10)
    inject_fault(fault)
    with pytest.raises(
        EnvironmentFailure, match=f"step 3 of episode 2.*FaultInjection-v0.*{value}"
    ):
        run_driver(task, 300)


@pytest.mark.parametrize("fault", INVALID_VALUES)
def test_collection_resumes_without_invalid_step(inject_fault, fault):
    task, episode_store = Task(env="FaultInjection-v0", copies=10), {}
    inject_fault(fault)
    with pytest.raises(EnvironmentFailure):
        run_driver(task, 300, episode_store)
    episodes = run_driver(task, 300, episode_store)
    assert [len(episode.reward) for episode in episodes[:11]] == [3] * 2 + [2] * 8 + [10]
    assert count_steps(episodes) == 300
    assert all(np.isfinite(field).all() for field in concatenate_steps(episodes))


def test_episode_that_fails_at_first_step_is_skipped(inject_fault):
    task, episode_store = Task(env="FaultInjection-v0", copies=10), {}
    inject_fault("fail 1")
    with pytest.raises(EnvironmentFailure, match="step 1 of episode 0"):
        run_driver(task, 10, episode_store)
    data = Dataset(task)
    data.add_episodes(run_driver(task, 10, episode_store))
    assert (data.episode_count, data.step_count, data.training.size) == (2, 10, 10)
