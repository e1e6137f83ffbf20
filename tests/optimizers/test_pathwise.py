"""Pathwise action gradients, compared with finite differences and closed forms."""

import numpy as np
import pytest
import tensorflow as tf
from builders import SEED
from known_models import AffineBaseline, build_cliff_rollouts
from systems import Cliff

from metrpo_tf.device import use_device
from metrpo_tf.optimizers import pathwise
from metrpo_tf.optimizers.single_path import SinglePath
from metrpo_tf.optimizers.trpo import TRPO

HORIZON, DISCOUNT, TRACE_DECAY = 5, 0.9, 0.6


@pytest.fixture(autouse=True)
def run_eagerly():
    with use_device("CPU:0", eager=True):
        yield


def build_estimator(**settings):
    generator, sampler = build_cliff_rollouts(horizon=HORIZON)
    settings = {"rollouts": 40, "gae_lambda": TRACE_DECAY, **settings}
    return SinglePath(
        generator, sampler, None, discount=DISCOUNT, baseline=AffineBaseline, **settings
    )


@pytest.mark.parametrize("twins", [False, True])
def test_action_gradients_match_finite_differences_of_the_lambda_return(twins):
    estimator = build_estimator(twins=twins)
    generator, batch = estimator.imagination, estimator.generate_rollouts(SEED)
    gradients = pathwise.compute_action_gradients(
        generator, estimator.baseline, batch, TRACE_DECAY, is_exact=True
    )
    states, actions, _, alive, _ = (np.float64(x) for x in batch.rollouts)
    theta = np.float64(generator.policy.get_parameters())
    noise = actions - (states[:-1] @ theta[:2, None] + theta[2])
    assert 0 < alive[-1].sum() < alive[0].sum()

    def compute_lambda_return(time, state, shift=0.0):
        action = 3 + 2 * (state @ theta[:2, None] + theta[2] + noise[time] + shift).clip(-1, 1)
        next_state = Cliff.compute_next_state(state, action)
        future = 100 + next_state[:, 0]
        if time + 1 < HORIZON:
            future += TRACE_DECAY * (compute_lambda_return(time + 1, next_state) - future)
        reward = Cliff().reward_function(state, action, next_state)
        return alive[time] * (reward + DISCOUNT * alive[time + 1] * future)

    for time in range(HORIZON):
        above, below = (compute_lambda_return(time, states[time], x) for x in (1e-7, -1e-7))
        expected = (above - below) / 2e-7
        np.testing.assert_allclose(gradients[time, :, 0], expected, rtol=1e-3, atol=1e-4)


def test_smoothed_gradient_of_a_threshold_is_the_gaussian_density():
    positions = np.float32([-1.0, 0.0, 0.5]).repeat(20_000)[:, None]

    def compute_reward(x, y):
        return tf.cast(x[:, 0] > 0, tf.float32) + 3 * y[:, 0] + y[:, 1]

    inputs = tf.constant(positions), tf.zeros([len(positions), 2])
    widths = 0.5, tf.constant([0.1, 0.0])
    by_x, by_y = pathwise.estimate_smoothed_gradients(compute_reward, inputs, widths, SEED)
    density = np.exp(-2 * np.square([-1.0, 0.0, 0.5])) / (0.5 * np.sqrt(2 * np.pi))
    np.testing.assert_allclose(np.reshape(by_x, [3, -1]).mean(1), density, atol=0.02)
    np.testing.assert_allclose(np.mean(by_y, 0), [3, 0], atol=0.05)


def test_smoothed_gradient_is_finite_at_the_edge_of_the_domain():
    (gradient,) = pathwise.estimate_smoothed_gradients(
        lambda x: tf.sqrt(x[:, 0]), [tf.constant([[0.0], [100.0]])], [0.1], SEED
    )
    assert gradient[0, 0] == 0 < gradient[1, 0] < 1


def test_clipping_limits_outliers_and_zeroes_rows_that_are_not_finite():
    rows = np.float32([[3, 0.4]] * 9 + [[0, 0], [np.nan, 1], [np.inf, 1], [0, -15.5]])
    expected = [[3, 0.4]] * 9 + [[0, 0]] * 3 + [[0, -6]]  # The mean scaled norm is 20.
    clipped = pathwise.clip_row_norms(tf.constant(rows), tf.constant([1.0, 10.0]))
    np.testing.assert_allclose(clipped, expected, rtol=1e-5)


def test_both_estimators_give_the_same_trpo_step_without_terminations():
    steps = []
    for weight in (0.0, 1.0):
        estimator = build_estimator(rollouts=20_000, twins=True, pathwise=weight)
        policy, spec = estimator.imagination.policy, estimator.imagination.world_model.spec
        spec.termination, initial_parameters = None, policy.get_parameters()
        optimizer = TRPO(policy, estimator, max_kl=1e-3, damping=1.0)
        gain = optimizer.update(SEED)["gain"]
        steps.append(np.append(policy.get_parameters() - initial_parameters, gain))
    assert np.linalg.norm(steps[0][:-1] - steps[1][:-1]) < 0.1 * np.linalg.norm(steps[0][:-1])
    assert steps[1][-1] == pytest.approx(steps[0][-1], rel=0.15)


def test_trpo_improves_with_a_diverging_member():
    generator, sampler = build_cliff_rollouts(nan_below=-0.9, horizon=HORIZON)
    estimator = SinglePath(
        generator, sampler, None, rollouts=60, baseline=AffineBaseline, pathwise=1.0
    )
    samples, _ = estimator.sample(SEED)
    assert generator.generate_rollouts(sampler.sample(60, SEED), SEED).diverged.numpy().any()
    assert TRPO(generator.policy, estimator).step(samples)["gain"] > 0
