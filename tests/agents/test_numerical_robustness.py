"""The agent with outliers, diverged models and degenerate data."""

import gymnasium as gym
import keras
import numpy as np
import pytest
from builders import SEED, UNCOMPILED, build_small_agent, compute_mean_return, generate_transitions
from systems import FaultInjectionEnv, RandomObservationEnv

from metrpo_tf.collection.driver import compute_returns
from metrpo_tf.data.outliers import OBSERVATION_FACTOR, mark_outliers
from metrpo_tf.data.transitions import count_steps
from metrpo_tf.device import compiled
from metrpo_tf.dynamics.divergence import replace_diverged_members
from metrpo_tf.errors import UserError
from metrpo_tf.optimizers.single_path import SinglePath

TINY_FAST = [
    "Collector.first_steps = 40",
    "Collector.steps = 20",
    "Ensemble.hidden = (8,)",
    "Policy.hidden = (8,)",
    "Critic.hidden = (8,)",
    "WarmStart.steps = 20",
    "SinglePath.steps = 200",
    "AveragingRule.updates = 3",
]


class OneStepEnv(RandomObservationEnv):
    """Terminates at every step."""

    def step(self, action):
        return *super().step(action)[:2], True, False, {}


def build_tiny_fast_agent(env, *bindings):
    return build_small_agent(env, *TINY_FAST, *bindings, files=["fast/default.gin"])


def assert_finite_state(agent):
    assert all(np.isfinite(variable).all() for variable in keras.tree.flatten(agent.state()))


@pytest.fixture(
    scope="module",
    params=[
        ("return_observation 23 3e5", "observation column 0", 2),
        ("return_reward 23 -1e30", "reward", 1),
    ],
    ids=["observation", "reward"],
)
def outlier_collection(request):
    """300 steps with one outlier: (agent, episodes, the outlier's column, invalid row count)."""
    fault, column, invalid_count = request.param
    agent = build_small_agent("FaultInjection-v0", "Dataset.hold_out_every = None")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("FAULT", fault)
        FaultInjectionEnv.steps = 0
        agent.add_episodes(episodes := agent.collector.collect_episodes(agent.data, 300))
    return agent, episodes, column, invalid_count


@pytest.mark.slow
def test_outlier_location_is_reported(outlier_collection):
    agent, _, column, _ = outlier_collection
    (description,) = agent.data.outlier_descriptions
    assert column in description
    assert "step 3 of episode 2" in description


@pytest.mark.slow
def test_outlier_is_excluded_from_training_data(outlier_collection):
    agent, _, _, invalid_count = outlier_collection
    assert (agent.data.step_count, agent.data.training.size) == (300, 300 - invalid_count)


@pytest.mark.slow
def test_outlier_is_excluded_from_statistics(outlier_collection):
    agent, episodes, _, _ = outlier_collection
    assert 0.1 < agent.ensemble.input_normalizer.std[0] < 2
    assert np.max(agent.ensemble.target_normalizer.std) < 2
    assert np.max(agent.data.ranges["observation"]) == 7
    assert min(compute_returns(episodes)) > -50


@pytest.mark.slow
def test_agent_with_learned_reward_improves_despite_outlier(inject_fault):
    agent = build_small_agent("FaultInjection-v0", "Ensemble.bfloat16 = True")
    inject_fault("none 0")
    assert compute_mean_return(agent.evaluate_policy(10)) < -1
    inject_fault("return_observation 21 3e5")
    for _ in range(3):
        agent.train_iteration(10**6)
    assert compute_mean_return(agent.evaluate_policy(10)) > -0.5
    assert_finite_state(agent)


@pytest.fixture
def unusual_values():
    """Valid columns with a huge scale, a rare event, a late level shift, and a tiny scale."""
    values = np.zeros((1000, 4), np.float32)
    values[:, 0] = np.random.default_rng(0).normal(0, 1e25, 1000)
    values[500, 1] = 3000
    values[950:, 2] = 1e5
    values[:, 3], values[7, 3] = 1e-20, 1
    return values


def test_unusual_valid_values_are_not_outliers(unusual_values):
    assert not mark_outliers(unusual_values, OBSERVATION_FACTOR).any()


def test_outliers_are_detected_among_unusual_values(unusual_values):
    unusual_values[3, 0], unusual_values[4, 1] = 3e38, -65535
    outlier_mask = mark_outliers(unusual_values, OBSERVATION_FACTOR)
    assert np.argwhere(outlier_mask).tolist() == [[3, 0], [4, 1]]


@pytest.mark.slow
@pytest.mark.parametrize("value", [np.nan, 1e6])
def test_only_diverged_members_are_replaced(value):
    agent = build_tiny_fast_agent("EdgeCase-v0")
    agent.add_episodes([generate_transitions(agent.task, 50)])
    ensemble, trainer_state = agent.ensemble, agent.fitter.state()
    ensemble.initialize_weights(SEED)
    batch, bias = agent.data.training.sample([5, 20], SEED), ensemble.network.biases[-1]
    assert replace_diverged_members(ensemble, trainer_state, batch) == 0

    initial_kernels = ensemble.network.kernels[0].numpy()
    for variable in bias, trainer_state["adam"][-1]:  # Corrupts members 1 and 4.
        variable.assign(np.where(np.arange(5)[:, None, None] % 3 == 1, value, variable))
    assert replace_diverged_members(ensemble, trainer_state, batch) == 2
    np.testing.assert_array_equal(ensemble.network.kernels[0], initial_kernels[[0, 0, 2, 3, 2]])
    assert not np.any(bias)
    assert not np.any(trainer_state["adam"][-1])


@pytest.mark.slow
def test_policy_is_unchanged_if_all_members_diverge():
    bindings = *UNCOMPILED, "WarmStart.learning_rate = 1e6", "WarmStart.steps = 2"
    agent = build_tiny_fast_agent("EdgeCase-v0", *bindings)
    initial_parameters = agent.policy.get_parameters()
    with pytest.raises(UserError, match="diverged"):
        agent.train_iteration(40)
    np.testing.assert_array_equal(agent.policy.get_parameters(), initial_parameters)


@pytest.mark.slow
def test_diverging_rollout_is_masked_while_still_finite():
    agent = build_small_agent("LinearQuadratic-v0", "Ensemble.hidden = ()", "Ensemble.members = 1")
    agent.ensemble.network.kernels[0].assign([[[2.0, 0, 0], [0, 0, 0]]])  # Column 0 triples.
    agent.data.episode_starts.add(np.float32([[1, 0], [1e-9, 0]]))
    estimator = SinglePath(agent.imagination, agent.starts, np.random.default_rng(0), steps=40)
    samples, mean_return = compiled(estimator.sample)(SEED)
    assert samples.weight.numpy().tolist() == [1, 0] * 20
    assert np.max(samples.observation) < 2
    assert -200 < mean_return < 0


# Compilation is slow, so only the case with the most components is compiled.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "env_class", "is_compiled"),
    [
        ("paper", RandomObservationEnv, False),
        ("paper", OneStepEnv, False),
        ("fast", RandomObservationEnv, False),
        ("fast", OneStepEnv, True),
    ],
)
def test_constant_reward_leaves_policy_mean_unchanged(family, env_class, is_compiled):
    env = f"{env_class.__name__}-{family}-v0"
    gym.register(env, lambda: env_class(gym.spaces.Box(0, 1, (2,)), gym.spaces.Box(-1, 1, (1,))))
    bindings = [] if is_compiled else UNCOMPILED
    if family == "fast":
        agent = build_tiny_fast_agent(env, "DisagreementBonus.weight = 0.0", *bindings)
    else:
        agent = build_small_agent(env, "Collector.steps = 40", "Task.horizon = 50", *bindings)
    initial_parameters = agent.policy.get_parameters()
    for _ in range(2):
        episodes, metrics = agent.train_iteration(40)
    assert len(episodes) == (count_steps(episodes) if env_class is OneStepEnv else 1)
    assert_finite_state(agent)
    assert np.isfinite(list(metrics.values())).all()
    # Every advantage is zero, and so is the gradient. The last parameter is the log std.
    np.testing.assert_array_equal(agent.policy.get_parameters()[:-1], initial_parameters[:-1])
