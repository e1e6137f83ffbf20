"""Resuming a run after its reward or its dynamics have changed."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
from launching import BINDINGS, EPISODE_FILES, load_agent, read_files
from systems import EdgeCaseEnv, LinearQuadratic

from metrpo_tf import Learner
from metrpo_tf.agents.consistency import InconsistentSteps, check_consistency
from metrpo_tf.data.transitions import count_steps
from metrpo_tf.storage.run_directory import RunDirectory
from metrpo_tf.training.command import train

pytestmark = pytest.mark.slow

TINY_SETTINGS = {
    "Agent.eager": True,
    "Run.eval_episodes": 0,
    "Collector.steps": 100,
    "Ensemble.hidden": (),
    "EarlyStopping.max_passes": 1,
    "LearnedTermination.steps": 2,
    "Imagination.horizon": 2,
    "SinglePath.steps": 20,
    "TRPO.cg_steps": 1,
    "StoppingRule.max_updates": 1,
    "EnsembleJudge.horizon": 2,
    "EnsembleJudge.rollouts": 2,
}


@pytest.fixture(scope="module")
def agent(completed_run):
    """An agent with fitted models."""
    return load_agent(completed_run[0])


@pytest.fixture(scope="module")
def new_episodes(agent):
    return agent.collector.collect_episodes(agent.data, 300)


@pytest.fixture
def shifted_episodes(new_episodes):
    """New episodes whose dynamics differ in observation column 0."""
    shift = np.float32([0.3, 0])
    return [x._replace(next_observation=x.next_observation + shift) for x in new_episodes]


def test_unchanged_environment_is_accepted(agent, new_episodes):
    check_consistency(agent.world_model, agent.data, new_episodes, check_dynamics=True)


@pytest.mark.parametrize(("scale", "offset"), [(-1000, 0), (-1, 0), (200, 0), (1, 100)])
def test_changed_reward_is_rejected(agent, new_episodes, scale, offset):
    episodes = [x._replace(reward=scale * x.reward + offset) for x in new_episodes]
    with pytest.raises(InconsistentSteps, match="reward"):
        check_consistency(agent.world_model, agent.data, episodes, check_dynamics=False)


def test_changed_dynamics_are_rejected(agent, shifted_episodes):
    with pytest.raises(InconsistentSteps, match="observation column 0"):
        check_consistency(agent.world_model, agent.data, shifted_episodes, check_dynamics=True)


def test_changed_dynamics_are_accepted_without_check_dynamics(agent, shifted_episodes):
    check_consistency(agent.world_model, agent.data, shifted_episodes, check_dynamics=False)


class ScaledRewardEnv(EdgeCaseEnv):
    def __init__(self, reward_scale):
        super().__init__()
        self._reward_scale = reward_scale

    def step(self, action):
        observation, reward, *flags_and_info = super().step(action)
        return observation, self._reward_scale * reward, *flags_and_info


def train_with_reward_scale(root, reward_scale, real_steps, settings=None):
    env = gym.wrappers.TimeLimit(ScaledRewardEnv(reward_scale), 10)
    learner = Learner(env, [], settings=TINY_SETTINGS | (settings or {}), root_dir=root)
    learner.train(real_steps)
    return learner


@pytest.fixture(scope="module")
def first_iteration_run(tmp_path_factory):
    """The directory of a run with one iteration of 100 steps."""
    root = tmp_path_factory.mktemp("first_iteration")
    train_with_reward_scale(root, 1, 100)
    return root


@pytest.fixture(scope="module")
def rejected_run(first_iteration_run, tmp_path_factory):
    """A copy of `first_iteration_run` whose next 100 steps were rejected."""
    root = shutil.copytree(first_iteration_run, tmp_path_factory.mktemp("rejected") / "run")
    with pytest.raises(InconsistentSteps, match="reward"):
        train_with_reward_scale(root, -1000, 300)
    return root


@pytest.fixture(scope="module")
def resumed_run(rejected_run, tmp_path_factory):
    """A copy of `rejected_run`, resumed with the original reward: (root directory, learner)."""
    root = shutil.copytree(rejected_run, tmp_path_factory.mktemp("resumed") / "run")
    return root, train_with_reward_scale(root, 1, 300)


def test_rejected_episodes_remain_on_disk(rejected_run, resumed_run):
    original_files = read_files(rejected_run, EPISODE_FILES)
    assert len(original_files) == 20
    assert original_files.items() < read_files(resumed_run[0], EPISODE_FILES).items()


def test_rejected_steps_count_as_real_steps(resumed_run):
    assert resumed_run[1].metrics().real_steps.tolist() == [100, 300]


def test_rejected_steps_are_excluded_from_dataset(resumed_run):
    data = resumed_run[1].agent.data
    assert data.training.size + data.validation.size == 200
    assert np.max(data.training.read_evenly(200).reward) <= 0


def test_rejected_steps_are_used_if_check_is_disabled(rejected_run, tmp_path):
    root = shutil.copytree(rejected_run, tmp_path / "run")
    learner = train_with_reward_scale(root, -1000, 300, {"Run.check_new_steps": False})
    assert learner.metrics().real_steps.tolist() == [100, 200, 300]


def test_changed_reward_function_is_rejected_before_collection(tmp_path, monkeypatch):
    bindings = [f"{name} = {value}" for name, value in TINY_SETTINGS.items()]
    train(tmp_path, [], [*BINDINGS, *bindings], "LinearQuadratic-v0", real_steps=100)
    monkeypatch.setattr(LinearQuadratic, "R", 5.0)
    with pytest.raises(InconsistentSteps, match="reward"):
        train(tmp_path, real_steps=200)
    assert len(RunDirectory(tmp_path).episodes.list_indices()) == 5


@pytest.mark.parametrize("stored_count", [5, 10])
def test_changed_reward_is_rejected_after_interrupted_first_iteration(
    first_iteration_run, tmp_path, stored_count
):
    root = shutil.copytree(first_iteration_run, tmp_path / "run")
    shutil.rmtree(root / "policy")
    (root / "checkpoints/1.npz").unlink()
    for index in range(stored_count, 10):
        (root / f"checkpoints/episodes/{index}.npz").unlink()
    with pytest.raises(InconsistentSteps, match="reward"):
        train_with_reward_scale(root, -1000, 300)
    store = RunDirectory(root).episodes
    assert count_steps(store[index] for index in store.list_indices()) == 10 * stored_count
