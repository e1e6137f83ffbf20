"""The safe start's behaviour cloning, penalties, state bounds and exploration limits."""

import itertools

import gin
import numpy as np
import pytest
import tensorflow as tf
from builders import SEED, SMALL_FAST, UNCOMPILED, build_small_agent
from plants import build_agent_from_log, compute_control_action, generate_log, step_plant

from metrpo_tf.agents import behavior_cloning
from metrpo_tf.data.transitions import Transitions, concatenate_steps
from metrpo_tf.device import use_device

OBSERVATIONS = np.float32([[0.5, 0.3], [-0.5, -0.1], [0.8, 0.2], [-0.8, -0.4]])
DITHER_STD = 0.2 / np.sqrt(3)  # The log's dither is uniform in ±0.2, with actions in [-1, 1].
TERMINATED_BINDING = "Columns.terminated = 'terminated'"
NOISE_LIMIT = np.array([0.02, 1.5])


def compute_penalty(agent, deviation):
    """The penalties of actions `deviation` dither standard deviations from the cloned ones."""
    states, controller = agent.task.select_state_columns(OBSERVATIONS), agent.safe_start.controller
    actions = agent.policy.compute_mean(states, controller) + deviation * np.exp(controller[-2:])
    with use_device("CPU:0", eager=True):
        return agent.safe_start.compute_penalty(states, actions).numpy()


def build_constrained_agent(directory, table, *bindings):
    """An agent whose controller has zero mean actions and `DITHER_STD`, without any cloning."""
    agent = build_agent_from_log(directory, table, *bindings)
    agent.policy.assign(tf.zeros_like(agent.policy.get_parameters()))
    agent.policy.log_std.assign(np.log([DITHER_STD] * 2))
    rows = agent.data.training.read_segments()
    agent.safe_start.set_controller(agent.policy.get_parameters(), np.ones(2), rows)
    return agent


def generate_log_with_termination():
    return generate_log(200).assign(terminated=np.arange(200) == 120)


@pytest.fixture(scope="module")
def log():
    return generate_log(3000)


@pytest.fixture(scope="module")
def cloned_agent(log, tmp_path_factory):
    agent = build_agent_from_log(tmp_path_factory.mktemp("cloned"), log)
    agent.stopping_rule.clone_controller(SEED)
    return agent


@pytest.fixture
def short_cloning(monkeypatch):
    monkeypatch.setattr(behavior_cloning, "_CLONING_STEP_RANGE", (5, 5))


@pytest.mark.slow
def test_cloned_policy_matches_logged_controller(cloned_agent):
    states = cloned_agent.task.select_state_columns(OBSERVATIONS)
    actions = cloned_agent.policy.compute_mean(states, cloned_agent.policy.deployed)
    expected = [compute_control_action(*row) / [0.5, 450] - 1 for row in OBSERVATIONS]
    np.testing.assert_allclose(actions, expected, atol=0.03)


@pytest.mark.slow
def test_initial_noise_limit_is_logged_dither(cloned_agent):
    max_std = cloned_agent.safe_start.relax_penalties()
    np.testing.assert_allclose(max_std, [DITHER_STD] * 2, rtol=0.05)


@pytest.mark.slow
def test_penalty_is_zero_within_radius(cloned_agent):
    np.testing.assert_array_equal(compute_penalty(cloned_agent, 2.9), 0)


@pytest.mark.slow
def test_penalty_is_reward_std_at_twice_the_radius(cloned_agent, log):
    np.testing.assert_allclose(compute_penalty(cloned_agent, -6), log.reward.std(), rtol=0.05)


def add_online_steps(agent, step_count, iteration_count):
    """Adds `step_count` real steps in each iteration. Returns the last noise limit."""
    actions = np.float32([[0.5, 450]] * 4)
    episode = Transitions(OBSERVATIONS, actions, OBSERVATIONS[:, 0], OBSERVATIONS, np.zeros(4))
    agent.add_episodes([])  # The cloning iteration.
    for _ in range(iteration_count):
        agent.add_episodes([episode] * (step_count // 4))
        max_std = agent.safe_start.relax_penalties()
    return max_std


@pytest.mark.parametrize(("step_count", "iteration_count"), [(4, 7), (1000, 1)])
def test_penalty_decays_with_real_steps(tmp_path, step_count, iteration_count):
    agent = build_constrained_agent(tmp_path, generate_log(200))
    initial_penalty = compute_penalty(agent, -6)
    assert (initial_penalty > 0).all()
    add_online_steps(agent, step_count, iteration_count)
    expected = initial_penalty * 0.5 ** (step_count * iteration_count / 1000)
    np.testing.assert_allclose(compute_penalty(agent, -6), expected, rtol=1e-4)


def test_allowed_noise_variance_doubles_per_half_life(tmp_path):
    max_std = add_online_steps(build_constrained_agent(tmp_path, generate_log(200)), 1000, 1)
    np.testing.assert_allclose(max_std, [DITHER_STD * np.sqrt(2)] * 2, rtol=1e-4)


def test_terminations_divide_radius_by_three(tmp_path):
    table = generate_log_with_termination()
    agent = build_constrained_agent(tmp_path, table, TERMINATED_BINDING)
    np.testing.assert_array_equal(compute_penalty(agent, 0.9), 0)
    np.testing.assert_allclose(compute_penalty(agent, 2), table.reward.std(), rtol=0.15)


@pytest.mark.parametrize(("reward_offset", "is_bounded"), [(0, False), (2, True)])
def test_state_bounds_apply_only_with_positive_rewards(tmp_path, reward_offset, is_bounded):
    table = generate_log(200)
    agent = build_constrained_agent(tmp_path, table.assign(reward=table.reward + reward_offset))
    low, high = table.level.min(), table.level.max()
    levels = low + (high - low) * np.array([-0.11, -0.09, 1.09, 1.11])
    states = agent.task.select_state_columns(np.float32([[50, level] for level in levels]))
    is_violated = agent.safe_start.is_violated(states)
    assert is_violated.numpy().tolist() == [is_bounded, False, False, is_bounded]


@pytest.mark.slow
def test_cloning_skips_discount_warm_up_if_logs_have_terminations(tmp_path, short_cloning):
    bindings = TERMINATED_BINDING, "Task.horizon = 500", "SinglePath.steps = 20", *UNCOMPILED
    agent = build_agent_from_log(tmp_path, generate_log_with_termination(), *bindings)
    agent.improve_policy()
    with agent.use_device():
        assert float(agent.estimator.generate_rollouts(SEED).discount) == pytest.approx(0.99)


@pytest.mark.slow
def test_open_loop_excitation_counts_as_dither(tmp_path, short_cloning):
    time = np.arange(1000)
    valve = 0.5 + 0.1 * (np.sin(time / 2.3) + np.sin(time / 7) + np.sin(time / 1.1))
    heater = 450 + 200 * np.repeat(np.random.default_rng(0).uniform(-1, 1, 100), 10)
    levels = [*itertools.accumulate(zip(valve, heater, strict=True), step_plant, initial=0.0)][:-1]
    table = generate_log(1000).assign(valve=valve, heater=heater, level=levels)
    agent = build_agent_from_log(tmp_path, table, "Agent.eager = True")
    with agent.use_device():
        agent.stopping_rule.clone_controller(SEED)
    action_std = np.array([valve.std() / 0.5, heater.std() / 450])
    assert (agent.safe_start.relax_penalties().numpy() > 0.4 * action_std).all()
    assert agent.safe_start.dither_fraction.numpy().tolist() == [1, 1]


@pytest.mark.slow
def test_bptt_compiles_with_penalties(tmp_path):
    bindings = ["Agent.optimizer = @BPTT", "SinglePath.twins = False", "SinglePath.steps = 20"]
    bindings += ["SinglePath.baseline = @LinearBaseline"]
    agent = build_agent_from_log(tmp_path, generate_log(200), *bindings)
    agent.ensemble.initialize_weights(SEED)
    assert 0 < agent.optimizer.update(SEED)["gradient_norm"] < np.inf


@gin.register
class StepCountingController:
    """A stateful controller, which must be constructed again for each episode."""

    def __init__(self):
        self.step_count = 0

    def __call__(self, observation):
        self.step_count += 1
        return [0.05 * self.step_count, 20 + observation[0]]


@pytest.fixture
def controller_agent():
    bindings = ["Collector.controller = @StepCountingController", "Task.history = 1"]
    bindings += [f"Collector.max_noise = {NOISE_LIMIT.tolist()}"]
    return build_small_agent("EdgeCase-v0", *SMALL_FAST, *bindings, files=["fast/default.gin"])


def test_first_collection_is_controller_plus_limited_noise(controller_agent):
    episodes = controller_agent.collector.collect_episodes(controller_agent.data, 300)
    rows = concatenate_steps(episodes)
    step_counts = np.tile(np.arange(1, 11), 30)
    noise = rows.action - np.column_stack([0.05 * step_counts, 20 + rows.observation[:, 0]])
    np.testing.assert_allclose([noise.min(0), noise.max(0)], [-NOISE_LIMIT, NOISE_LIMIT], rtol=1e-3)


@pytest.mark.slow
def test_later_collections_stay_within_max_noise_of_deployed_policy(controller_agent):
    agent, policy = controller_agent, controller_agent.policy
    agent.add_episodes(agent.collector.collect_episodes(agent.data, 300))
    policy.assign(policy.get_parameters() + 1)  # Far from the deployed parameters.
    rows = agent.data.add_episodes(agent.collector.collect_episodes(agent.data, 100))
    means = policy.compute_mean(rows.observation, policy.deployed).numpy().clip(-1, 1)
    np.testing.assert_allclose(abs(rows.action - means).max(0) * [0.4, 10], NOISE_LIMIT, rtol=1e-3)


def test_paper_exploration_is_limited_by_policy_std(tmp_path):
    binding = "Collector.exploration = @PaperExploration"
    agent = build_agent_from_log(tmp_path, generate_log(200), binding)
    agent.policy.log_std.assign(np.log([0.05, 0.05]))
    windows = np.tile(OBSERVATIONS[:1], [agent.task.copies, 1])
    actor, actions = agent.collector.create_actor(agent.data), []
    for episode_index in range(20):
        actor.start_episode(0, episode_index)
        actions.append(actor.select_actions(windows, [0])[0])
    np.testing.assert_allclose(np.ptp(actions, axis=0), [0.05, 0.05 * 900], rtol=1e-3)


def test_exploration_after_logs_follows_deployed_policy(tmp_path):
    agent = build_agent_from_log(tmp_path, generate_log(200))
    agent.policy.assign(agent.policy.get_parameters() + 1)  # As after a rejected update.
    agent.policy.log_std.assign(np.log([1e-6, 1e-6]))
    windows = np.tile(OBSERVATIONS[:1], [agent.task.copies, 1])
    actor = agent.collector.create_actor(agent.data)
    actor.start_episode(0, 0)
    expected = agent.policy.compute_window_mean(windows, agent.policy.deployed).numpy()
    actions = agent.task.actions.to_unit(actor.select_actions(windows, [0]))
    np.testing.assert_allclose(actions[0], expected[0], atol=1e-4)
