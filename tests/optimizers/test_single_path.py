import numpy as np
import pytest
import tensorflow as tf
from builders import SEED
from known_models import AffineBaseline, NoisyDynamics, build_cliff_rollouts
from systems import Cliff

from metrpo_tf.device import compiled, use_device
from metrpo_tf.optimizers.single_path import SinglePath
from metrpo_tf.optimizers.trpo import TRPO


def compute_transitions(samples):
    """Cliff's true states, rewards and next states for the steps of `samples`."""
    state, action = samples.observation.numpy(), 3 + 2 * samples.action.numpy().clip(-1, 1)
    next_state = Cliff.compute_next_state(state, action)
    return state, Cliff().reward_function(state, action, next_state), next_state


def compute_returns(samples):
    """The undiscounted returns `[12, 50]` from each step of 50 rollouts."""
    rewards = compute_transitions(samples)[1] * samples.weight.numpy()
    return np.cumsum(rewards.reshape(12, 50)[::-1], 0)[::-1]


@pytest.fixture(scope="module")
def consecutive_batches():
    """Two results of `sample` with the same seed. Only the second has a fitted baseline."""
    estimator = SinglePath(*build_cliff_rollouts(), np.random.default_rng(0), steps=600)
    with use_device("CPU:0", eager=True):
        return estimator.sample(SEED), estimator.sample(SEED)


@pytest.mark.slow
def test_first_advantages_are_standardized_returns(consecutive_batches):
    samples, _ = consecutive_batches[0]
    is_valid = samples.weight.numpy() > 0
    returns = compute_returns(samples).ravel()[is_valid]
    expected = (returns - returns.mean()) / returns.std()
    np.testing.assert_allclose(samples.advantage[is_valid], expected, atol=1e-4)


@pytest.mark.slow
def test_mean_return_averages_rollout_returns(consecutive_batches):
    samples, mean_return = consecutive_batches[0]
    np.testing.assert_allclose(mean_return, compute_returns(samples)[0].mean(), rtol=1e-4)


@pytest.mark.slow
def test_baseline_fit_affects_next_batch(consecutive_batches):
    (first, _), (second, _) = consecutive_batches
    np.testing.assert_array_equal(second.action, first.action)
    assert not np.allclose(second.advantage, first.advantage, atol=0.1)


@pytest.fixture(scope="module")
def policy_with_diverged_samples():
    """A policy and its samples from an ensemble in which one member predicts NaN."""
    generator, sampler = build_cliff_rollouts(nan_below=-0.7)
    estimator = SinglePath(generator, sampler, np.random.default_rng(0), steps=1200)
    samples, _ = compiled(estimator.sample)(SEED)
    assert 0 < samples.weight[:100].numpy().mean() < 1  # Some rollouts are masked from step 0.
    return generator.policy, samples


@pytest.mark.slow
def test_samples_are_finite_with_diverging_member(policy_with_diverged_samples):
    assert all(np.isfinite(field).all() for field in policy_with_diverged_samples[1][:4])


@pytest.mark.slow
def test_trpo_improves_with_diverging_member(policy_with_diverged_samples):
    policy, samples = policy_with_diverged_samples
    assert TRPO(policy, None).step(samples)["gain"] > 0


@pytest.fixture(scope="module")
def policy_with_antithetic_rollouts():
    generator, sampler = build_cliff_rollouts(dynamics=NoisyDynamics, horizon=2)
    estimator = SinglePath(generator, sampler, None, rollouts=49, twins=True)
    with use_device("CPU:0", eager=True):
        return generator.policy, estimator.generate_rollouts(SEED).rollouts


def test_antithetic_rollouts_have_opposite_action_noise(policy_with_antithetic_rollouts):
    policy, rollouts = policy_with_antithetic_rollouts
    noise = (rollouts.action[0] - policy(rollouts.observation[0]).mean()).numpy()
    np.testing.assert_allclose(noise[:49], -noise[49:], atol=1e-6)
    assert noise.std() > 0.5


def test_antithetic_rollouts_have_equal_model_noise(policy_with_antithetic_rollouts):
    _, rollouts = policy_with_antithetic_rollouts
    model_noise = rollouts.observation[1, :, 1].numpy()
    np.testing.assert_array_equal(model_noise[:49], model_noise[49:])
    assert model_noise.std() > 0.5


@pytest.fixture(scope="module", params=[0.0, 0.7])
def continuation(request):
    """`carry_on`, and the initial states of two consecutive batches of one-step rollouts."""
    generator, sampler = build_cliff_rollouts(horizon=1)
    generator.policy.assign(tf.constant([0.0, 0.0, 2.0, -9.0]))  # Each step adds 0.3 to x.
    settings = {"steps": 4000, "carry_on": request.param, "caution": 1.0}
    estimator = SinglePath(generator, sampler, np.random.default_rng(0), **settings)
    with use_device("CPU:0", eager=True):
        return request.param, *(estimator.sample(SEED + i)[0].observation.numpy() for i in range(2))


def mark_continuable(states):
    """Members disagree at x < -0.5, and a rollout from x > 0.7 terminates."""
    return (states[:, 0] >= -0.5) & (states[:, 0] <= 0.7)


def test_terminated_or_uncertain_rollouts_do_not_continue(continuation):
    _, first, second = continuation
    can_continue, has_continued = mark_continuable(first), second[:, 1] == 1
    assert 0 < can_continue.mean() < 0.9
    assert not has_continued[~can_continue].any()


def test_rollouts_continue_from_final_state_with_given_probability(continuation):
    probability, first, second = continuation
    has_continued = second[:, 1] == 1
    assert has_continued[mark_continuable(first)].mean() == pytest.approx(probability, abs=0.03)
    np.testing.assert_allclose(second[has_continued, 0], first[has_continued, 0] + 0.3, atol=1e-6)


@use_device("CPU:0", eager=True)
def test_uncertain_final_state_gets_minimum_value_of_batch():
    # Cliff's horizon is short, so the default effective horizon is 20 steps: a discount of 0.95.
    settings = {"steps": 50, "baseline": AffineBaseline, "discount": None, "caution": 1.0}
    samples, _ = SinglePath(*build_cliff_rollouts(horizon=1), None, **settings).sample(SEED)
    state, reward, next_state = compute_transitions(samples)
    x, next_x = state[:, 0], next_state[:, 0]
    value = (100 + np.where(x < -0.5, min(x.min(), next_x.min()), next_x)) * (next_x <= 1)
    np.testing.assert_allclose(AffineBaseline.target[0], reward + 0.95 * value, atol=1e-4)


@use_device("CPU:0", eager=True)
def test_extrapolated_final_state_gets_lower_bootstrap_weight():
    settings = {"steps": 200, "baseline": AffineBaseline, "caution": 0.5, "range_excess": 0.6}
    batch = SinglePath(*build_cliff_rollouts(horizon=1), None, **settings).generate_rollouts(SEED)
    x, next_x = batch.rollouts.observation[..., 0].numpy()
    expected = np.where(next_x > 0.5, np.exp(-0.3), 1.0) * (x >= -0.5)
    assert len(set(expected)) == 3
    np.testing.assert_allclose(batch.bootstrap_weight, expected, atol=1e-6)


@use_device("CPU:0", eager=True)
def test_effective_horizon_grows_geometrically_during_warm_up():
    settings = {"steps": 50, "baseline": AffineBaseline, "discount": 1 - 1 / 120, "warm_up": 2}
    estimator = SinglePath(*build_cliff_rollouts(horizon=1), None, **settings)
    for effective_horizon in (60, 120, 120):
        _, reward, next_state = compute_transitions(estimator.sample(SEED)[0])
        value = (100 + next_state[:, 0]) * (next_state[:, 0] <= 1)
        expected = reward + (1 - 1 / effective_horizon) * value
        np.testing.assert_allclose(AffineBaseline.target[0], expected, atol=1e-4)
