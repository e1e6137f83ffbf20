"""TRPO and the likelihood-ratio gradient, compared with a float64 NumPy implementation."""

import numpy as np
import pytest
import tensorflow as tf
from builders import build_random_policy, compute_numerical_jacobian

from metrpo_tf.device import compiled
from metrpo_tf.optimizers.advantages import Samples
from metrpo_tf.optimizers.trpo import TRPO, build_fisher_product, solve_conjugate_gradient
from metrpo_tf.optimizers.vpg import compute_likelihood_ratio_gradient

ENV = "EdgeCase-v0"  # It has two observation columns and two action columns.


def compute_distribution(theta, states):
    """The mean and the log standard deviation of the 2-4-2 policy with parameters `theta`."""
    w1, b1, w2, b2, log_std = np.split(np.asarray(theta, np.float64), [8, 12, 20, 22])
    return np.tanh(states @ w1.reshape(2, 4) + b1) @ w2.reshape(4, 2) + b2, log_std


def compute_fisher_matrix(theta, states):
    jacobian = compute_numerical_jacobian(lambda x: compute_distribution(x, states)[0], theta)
    precision = np.exp(-2 * np.float64(theta[-2:]))
    fisher = np.einsum("bap,a,baq->pq", jacobian, precision, jacobian) / len(states)
    fisher[-2:, -2:] += 2 * np.eye(2)
    return fisher


def compute_mean_kl(old, new, states):
    (m0, s0), (m1, s1) = compute_distribution(old, states), compute_distribution(new, states)
    kl = s1 - s0 + (np.exp(2 * s0) + (m0 - m1) ** 2) / (2 * np.exp(2 * s1)) - 0.5
    return kl.sum(-1).mean()


def compute_surrogate(old, new, samples):
    def compute_log_prob(theta):
        mean, log_std = compute_distribution(theta, samples.observation)
        return (-0.5 * ((samples.action - mean) / np.exp(log_std)) ** 2 - log_std).sum(-1)

    return np.mean(np.exp(compute_log_prob(new) - compute_log_prob(old)) * samples.advantage)


def generate_samples(policy, seed=0, count=200):
    rng = np.random.default_rng(seed)
    states = rng.normal(size=(count, 2))
    mean, log_std = compute_distribution(policy.get_parameters(), states)
    actions = rng.normal(mean, np.exp(log_std))
    advantages = actions[:, 0] * states[:, 1] + rng.normal(size=count)
    return Samples(*map(np.float32, (states, actions, advantages, np.ones(count))))


def run_trpo_step(policy, samples, **settings):
    """Returns the old parameters, the new parameters and the metrics of one eager step."""
    old = policy.get_parameters().numpy()
    metrics = TRPO(policy, None, **settings).step(Samples(*map(tf.constant, samples[:4])))
    return old, policy.get_parameters().numpy(), metrics


@pytest.fixture
def policy():
    return build_random_policy(ENV)


@pytest.fixture
def samples(policy):
    return generate_samples(policy)


def test_likelihood_ratio_gradient_is_surrogate_gradient(policy, samples):
    theta = np.float64(policy.get_parameters())
    expected = compute_numerical_jacobian(lambda new: compute_surrogate(theta, new, samples), theta)
    gradient = compute_likelihood_ratio_gradient(policy, samples)
    np.testing.assert_allclose(gradient, expected, atol=1e-5)


def test_fisher_product_matches_explicit_matrix_of_unmasked_rows(policy, samples):
    weight = np.float32(np.arange(len(samples.observation)) % 3 > 0)
    multiply = build_fisher_product(policy, tf.constant(samples.observation), weight)
    matrix = np.stack([multiply(vector) for vector in tf.eye(24)])
    expected = compute_fisher_matrix(
        policy.get_parameters().numpy(), samples.observation[weight > 0]
    )
    np.testing.assert_allclose(matrix, expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_conjugate_gradient_matches_direct_solve(seed):
    rng = np.random.default_rng(seed)
    factor, target = rng.normal(size=(8, 8)), tf.constant(rng.normal(size=8))
    matrix = factor @ factor.T + np.eye(8)
    solution = solve_conjugate_gradient(lambda v: tf.linalg.matvec(matrix, v), target, 10)
    np.testing.assert_allclose(solution, np.linalg.solve(matrix, target), atol=1e-5)


def test_conjugate_gradient_stops_at_max_steps():
    diagonal, target = np.array([1.0, 3.0]), tf.constant([1.0, 1.0], tf.float64)
    solution = solve_conjugate_gradient(lambda v: diagonal * v, target, max_steps=1)
    np.testing.assert_allclose(solution, [0.5, 0.5])


@pytest.mark.parametrize(("seed", "max_kl"), [(0, 0.001), (1, 0.01), (2, 0.5)])
def test_accepted_step_improves_surrogate_within_max_kl(seed, max_kl):
    policy = build_random_policy(ENV, seed)
    samples = generate_samples(policy, seed)
    old, new, metrics = run_trpo_step(policy, samples, max_kl=max_kl)
    kl = compute_mean_kl(old, new, samples.observation)
    assert 0.05 * max_kl < kl <= max_kl * (1 + 1e-3)
    assert float(metrics["kl"]) == pytest.approx(kl, rel=1e-2)
    assert compute_surrogate(old, new, samples) > compute_surrogate(old, old, samples)


@pytest.fixture(scope="module")
def run_compiled_step():
    """Like `run_trpo_step` for the `policy` fixture's parameters, but compiled, and only once."""
    policy = build_random_policy(ENV)
    old = policy.get_parameters().numpy()
    compiled_step = compiled(TRPO(policy, None, cg_steps=50, damping=0.1).step)

    def run_step(samples):
        policy.assign(old)
        metrics = compiled_step(samples)
        return old, policy.get_parameters().numpy(), metrics

    return run_step


@pytest.mark.slow
def test_step_is_scaled_natural_gradient(run_compiled_step, samples):
    old, new, metrics = run_compiled_step(samples)
    gradient = compute_numerical_jacobian(lambda theta: compute_surrogate(old, theta, samples), old)
    fisher = compute_fisher_matrix(old, samples.observation) + 0.1 * np.eye(24)
    direction = np.linalg.solve(fisher, gradient)
    full_step = direction * np.sqrt(2 * 0.01 / (direction @ fisher @ direction))
    assert metrics["step_fraction"] > 0
    np.testing.assert_allclose(new - old, metrics["step_fraction"] * full_step, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [0.0, np.nan])
def test_zero_or_nan_advantages_leave_policy_unchanged(run_compiled_step, samples, factor):
    old, new, metrics = run_compiled_step(samples._replace(advantage=factor * samples.advantage))
    np.testing.assert_array_equal(new, old)
    assert metrics["step_fraction"] == 0


def test_step_beyond_max_kl_is_rejected(policy, samples):
    # A Fisher matrix from one row greatly underestimates the KL of the full step.
    old, new, _ = run_trpo_step(policy, samples, fisher_stride=1000, backtracks=1)
    np.testing.assert_array_equal(new, old)


def test_line_search_shrinks_step_to_max_kl(policy, samples):
    old, new, metrics = run_trpo_step(policy, samples, fisher_stride=1000, backtracks=60)
    assert 0 < metrics["step_fraction"] < 0.5
    assert 0 < compute_mean_kl(old, new, samples.observation) <= 0.01


def test_bound_penalty_moves_means_towards_action_bounds(policy):
    policy.mean_layers.layers[-1].bias.assign([5.0, -5.0])
    samples = generate_samples(policy)
    samples = samples._replace(advantage=0 * samples.advantage)
    old, new, _ = run_trpo_step(policy, samples, bound_penalty=0.1)
    old_means, new_means = (compute_distribution(x, samples.observation)[0] for x in (old, new))
    assert (abs(new_means).mean(0) < abs(old_means).mean(0)).all()


@pytest.mark.parametrize(
    ("std_gradient", "expected_signs"),
    [([-0.5, -0.02], [-1, 0]), ([0.5, -0.5], [0, -1]), ([0.02, -0.02], [0, 0])],
)
def test_std_shrinks_only_if_its_gradient_exceeds_the_threshold(
    policy, std_gradient, expected_signs
):
    samples = generate_samples(policy, count=100_000)
    mean, log_std = compute_distribution(policy.get_parameters(), samples.observation)
    noise = (samples.action - mean) / np.exp(log_std)
    # The score of a log standard deviation is noise² - 1, whose variance is 2.
    advantage = 0.1 * noise[:, 0] + (noise**2 - 1) @ std_gradient / 2
    samples = samples._replace(advantage=np.float32(advantage))
    old, new, _ = run_trpo_step(policy, samples, std_threshold=0.05, damping=0.1, fisher_stride=100)
    np.testing.assert_array_equal(np.sign(new - old)[-2:], expected_signs)
    assert (new != old)[:-2].any()
