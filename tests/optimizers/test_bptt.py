"""The pathwise gradient, compared with finite differences."""

import numpy as np
import pytest
import tensorflow as tf
from builders import SEED, SMALL_FAST, build_small_agent, compute_numerical_jacobian
from known_models import AffineBaseline, build_cliff_rollouts
from systems import Cliff

from metrpo_tf.device import compiled, use_device
from metrpo_tf.dynamics.sampling import eps_rand, model_mean_std, model_med
from metrpo_tf.optimizers.bptt import compute_pathwise_gradient
from metrpo_tf.optimizers.single_path import SinglePath

pytestmark = pytest.mark.slow


def generate_batch_with_gradient(estimator):
    @compiled
    def run_program():
        batch = estimator.generate_rollouts(SEED)
        return batch, compute_pathwise_gradient(estimator, batch)

    return run_program()


@pytest.mark.parametrize(
    ("nan_below", "mode", "eager"),
    [(-0.9, eps_rand, False), (-np.inf, model_mean_std, True), (-np.inf, model_med, True)],
)
def test_gradient_matches_finite_differences_in_true_dynamics(nan_below, mode, eager):
    generator, sampler = build_cliff_rollouts(nan_below, horizon=8, sampling=mode)
    estimator = SinglePath(
        generator, sampler, None, rollouts=60, discount=0.9, baseline=AffineBaseline
    )
    with use_device("CPU:0", eager):
        batch, gradient = generate_batch_with_gradient(estimator)
    rollouts, alive = batch.rollouts, batch.rollouts.alive.numpy()
    assert 0 < alive[-1].sum() < alive[0].sum()
    assert alive[0].all() == (nan_below < -1)
    distribution = generator.policy(tf.reshape(rollouts.observation[:-1], [-1, 2]))
    mean = tf.reshape(distribution.mean(), rollouts.action.shape)
    noise = np.float64((rollouts.action - mean) / distribution.stddev()[0])

    def compute_mean_return(theta):
        """The objective in float64, with the action noise and the terminations held constant."""
        state, total = np.float64(rollouts.observation[0]), 0.0
        for time in range(8):
            unit_action = state @ theta[:2, None] + theta[2] + np.exp(theta[3]) * noise[time]
            action = 3 + 2 * unit_action.clip(-1, 1)
            next_state = Cliff.compute_next_state(state, action)
            total += 0.9**time * alive[time] * Cliff().reward_function(state, action, next_state)
            state = next_state
        return np.sum(total + 0.9**8 * alive[8] * (100 + state[:, 0])) / alive[0].sum()

    theta = np.float64(generator.policy.get_parameters())
    expected = compute_numerical_jacobian(compute_mean_return, theta, 1e-7)
    np.testing.assert_allclose(gradient, expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("files", "bindings"),
    # `compute_mean_return` below has no bootstrap pessimism.
    [
        ([], []),
        (["fast/default.gin", "variants/bptt.gin"], [*SMALL_FAST, "SinglePath.caution = 0"]),
    ],
    ids=["paper", "fast"],
)
def test_gradient_matches_finite_differences_in_fitted_models(files, bindings):
    agent = build_small_agent("EdgeCase-v0", *bindings, files=files)  # Its reward is learned.
    agent.add_episodes(agent.collector.collect_episodes(agent.data, 300))
    list(agent.fitter.fit(0, np.random.default_rng(0)))
    theta = agent.policy.get_parameters()
    directions = np.random.default_rng(1).normal(size=(6, len(theta)))

    def compute_mean_return(coefficients):
        parameters = theta + np.float32(coefficients @ directions)
        rollouts = agent.imagination.generate_rollouts(
            batch.rollouts.observation[0], batch.seed, parameters=parameters
        )
        final_value = agent.estimator.baseline.compute_values(rollouts.observation)[-1]
        discounts = np.float64(batch.discount) ** np.arange(11)
        return np.mean(discounts @ np.vstack([rollouts.reward, final_value]))

    with use_device("CPU:0", eager=True):
        batch, gradient = generate_batch_with_gradient(agent.estimator)
        expected = compute_numerical_jacobian(compute_mean_return, np.zeros(6), 1e-3)
    error = directions @ gradient.numpy() - expected
    # Rounding and the ReLUs' kinks move the differences by 1% to 4%, depending on their step.
    assert np.linalg.norm(error) < 0.05 * np.linalg.norm(expected)
