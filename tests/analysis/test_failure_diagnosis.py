"""The model errors and failure causes that `metrpo diagnose` reports."""

import importlib
import re

import gymnasium as gym
import numpy as np
import pytest
from builders import build_small_agent
from launching import TESTS

from metrpo_tf.agents import model_errors
from metrpo_tf.data.transitions import Transitions
from metrpo_tf.storage.run_directory import RunDirectory
from metrpo_tf.training import failure_causes


def build_agent_with_data(env, *bindings):
    """Returns an untrained agent with 1200 real steps, and their episodes."""
    agent = build_small_agent(env, "Task.copies = 1", "Collector.steps = 1200", *bindings)
    episodes = agent.collector.collect_episodes(agent.data, 1200)
    agent.add_episodes(episodes)
    return agent, episodes


@pytest.fixture(scope="module")
def cliff_data():
    """The episodes of `Cliff-v0`, their ordered steps, and open-loop predictions along them."""
    agent, episodes = build_agent_with_data("Cliff-v0", "Dataset.hold_out_every = None")
    steps = model_errors.OrderedSteps.from_newest(agent.data.training)
    return episodes, steps, model_errors.predict_trajectories(agent, steps)


@pytest.mark.slow
def test_ordered_steps_locate_rows_in_their_episodes(cliff_data):
    episodes, steps, _ = cliff_data
    np.testing.assert_array_equal(steps.step_index, steps.rows.observation[:, 1])
    np.testing.assert_array_equal(
        steps.remaining_steps[steps.step_index == 0], [len(x.reward) for x in episodes]
    )


@pytest.mark.slow
def test_trajectories_cover_every_step(cliff_data):
    assert np.isfinite(cliff_data[2].real[1:, :, 0]).sum() == 1200


@pytest.mark.slow
def test_unbiased_ensemble_has_zero_open_loop_error(cliff_data):
    trajectories, offsets = cliff_data[2], np.array([-1.0, 0, 1])[:, None, None]
    unbiased = trajectories._replace(predicted=np.nan_to_num(trajectories.real)[:, None] + offsets)
    error, disagreement = model_errors.compute_open_loop_error(unbiased, np.array([2.0, 0.0]))
    np.testing.assert_allclose(error, np.zeros(13), atol=1e-6)
    np.testing.assert_allclose(disagreement, np.full(13, offsets.std() / 2), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "pattern"),
    [
        ("none", None),
        ("delay", "Task.history ?= ?2"),
        ("no velocity", "velocit.*Task.history"),
        ("timer", "`terminated`.* 20"),
        ("sparse", "sparse"),
    ],
)
def test_failure_cause_matches_injected_fault(fault, pattern, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent / "benchmarks")
    failure_modes, base_env = (
        importlib.import_module("failure_modes"),
        gym.make("LinearQuadratic-v0"),
    )
    position_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    env = {
        "none": base_env,
        "delay": failure_modes.DelayedActions(base_env, 2),
        "no velocity": gym.wrappers.TransformObservation(base_env, lambda x: x[:1], position_space),
        "timer": failure_modes.TimeLimitAsTermination(base_env),
        "sparse": gym.make("MountainCarContinuous-v0"),
    }[fault]
    agent, _ = build_agent_with_data(env, "EarlyStopping.max_passes = 20")
    agent.fit_models()
    messages = failure_causes.find_failure_causes(agent, RunDirectory(tmp_path), 1)
    assert len(messages) == (2 if pattern else 0)
    assert not pattern or re.search(pattern, messages[1])


@pytest.mark.slow
def test_constant_survival_reward_is_not_reported_as_sparse():
    agent, _ = build_agent_with_data("InvertedPendulum-v5")
    steps = model_errors.OrderedSteps.from_newest(agent.data.training)
    rows = steps.rows._replace(
        reward=np.ones_like(steps.step_index), terminated=0 * steps.step_index
    )
    assert failure_causes._detect_sparse_reward(agent, steps._replace(rows=rows)) is None


def test_return_at_untrained_level_is_reported():
    message = failure_causes.describe_failure(-95, -90, np.array([-90, -110]))
    assert set(re.findall(r"-\d+", message)) == {"-95", "-100"}


def test_return_far_below_imagined_return_is_reported():
    message = failure_causes.describe_failure(-70, -10, np.array([-90, -110]))
    assert set(re.findall(r"-\d+", message)) == {"-70", "-10", "-100"}


def test_return_near_imagined_return_is_not_reported():
    assert failure_causes.describe_failure(-30, -10, np.array([-90, -110])) is None


@pytest.mark.parametrize(
    ("terminated", "episode_length", "expected"),
    [([0, 0], 10, [10, 10]), ([1, 1, 0], None, [2, 2]), ([1, 0, 0], None, [])],
)
def test_truncated_returns_are_extrapolated_only_with_fixed_episode_length(
    terminated, episode_length, expected
):
    episodes = [Transitions(None, None, np.ones(2), None, np.array([0, x])) for x in terminated]
    assert list(failure_causes.estimate_full_returns(episodes, 50, episode_length)) == expected
