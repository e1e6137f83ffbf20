"""Tests history windows and external columns in model rollouts."""

import numpy as np
import pytest
import tensorflow as tf
from builders import SEED
from plants import build_agent_from_log, generate_log

pytestmark = pytest.mark.slow

EAGER = "Agent.eager = True"
LOG = generate_log().assign(target=np.sin(np.arange(400)).round(4))
# With a history of 2, a state has these columns. A frame is (target, level).
FRAME, PREVIOUS_FRAME, PREVIOUS_ACTION = slice(0, 2), slice(2, 4), slice(4, 6)
PREVIOUS_STEP, OLDEST_STEP, STEP_INDEX = slice(2, 6), slice(6, 10), 10


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    agent = build_agent_from_log(tmp_path_factory.mktemp("log"), LOG, "Task.history = 2", EAGER)
    agent.ensemble.initialize_weights(SEED)
    return agent


@pytest.fixture(scope="module")
def rollouts(agent):
    with agent.use_device():
        return agent.imagination.generate_rollouts(agent.starts.sample(30, SEED), SEED, horizon=12)


def test_models_predict_no_history_or_external_columns(agent):
    assert agent.ensemble.target_normalizer.mean.shape == [2]  # The level and the reward.


def test_rollout_shifts_history(rollouts):
    states = rollouts.observation.numpy()
    np.testing.assert_array_equal(states[1:, :, PREVIOUS_FRAME], states[:-1, :, FRAME])
    np.testing.assert_array_equal(states[1:, :, OLDEST_STEP], states[:-1, :, PREVIOUS_STEP])


def test_rollout_history_has_clipped_actions_in_environment_units(rollouts):
    expected = (np.clip(rollouts.action, -1, 1) + 1) / 2 * [1, 900]
    actual = rollouts.observation[1:, :, PREVIOUS_ACTION]
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4)


def test_rollout_replays_logged_external_column(rollouts):
    logged_frames = np.float32(LOG[["target", "level"]])
    for frames in rollouts.observation.numpy()[..., FRAME].swapaxes(0, 1):
        (row_index,) = np.flatnonzero((logged_frames == frames[0]).all(1))
        expected = logged_frames[row_index : row_index + len(frames), 0]
        np.testing.assert_array_equal(frames[: len(expected), 0], expected)


@pytest.mark.parametrize(
    "call_network",
    [
        lambda agent, states: agent.policy(states).mean(),
        lambda agent, states: agent.ensemble(states[None], tf.zeros([1, 30, 2])),
        lambda agent, states: agent.estimator.baseline._network(states),
    ],
    ids=["policy", "ensemble", "critic"],
)
def test_network_ignores_step_index(agent, call_network):
    states = agent.starts.sample(30, SEED)
    shifted_states = states + 77 * tf.one_hot(STEP_INDEX, STEP_INDEX + 1)
    np.testing.assert_array_equal(call_network(agent, shifted_states), call_network(agent, states))


def test_rollout_past_episode_end_keeps_last_external_value(tmp_path):
    log = generate_log().assign(run=np.arange(400) // 100, target=np.arange(400))
    agent = build_agent_from_log(tmp_path, log, "Columns.episode = 'run'", EAGER)
    states = agent.data.validation.read(tf.range(agent.data.validation.size)[::-1]).observation
    initial_states = tf.boolean_mask(states, np.isin(states[:, 0], [97, 297]))
    with agent.use_device():
        rollouts = agent.imagination.generate_rollouts(initial_states, SEED, horizon=4)
    targets = rollouts.observation.numpy()[..., 0].T
    assert targets.tolist() == [[97, 98, 99, 99, 99], [297, 298, 299, 299, 299]]
