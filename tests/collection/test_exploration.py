import gin
import numpy as np
import pytest
import tensorflow as tf
from builders import build_random_policy

from metrpo_tf.collection.exploration import PaperExploration


@pytest.fixture(scope="module")
def policy():
    """A policy with two actions, whose last two parameters are the log standard deviations."""
    gin.clear_config()
    return build_random_policy("EdgeCase-v0", hidden=())


@pytest.fixture(scope="module")
def action_noise(policy):
    """Noise `[400, 400, 2]`, by episode, step and action."""
    samples = sample_episodes(PaperExploration(policy), 400)
    return np.array([[sample.noise() for _ in range(400)] for sample in samples])


def sample_episodes(exploration, count):
    return [exploration.sample_exploration(np.random.default_rng(i), False) for i in range(count)]


def sample_perturbations(exploration, policy, count):
    parameters = np.array([sample.parameters for sample in sample_episodes(exploration, count)])
    return parameters - policy.get_parameters().numpy()


@pytest.mark.slow
def test_action_std_is_uniform_across_episodes(action_noise):
    stds = np.sort(action_noise.std((1, 2)))
    # The Kolmogorov-Smirnov distance from U[0, 3], at a significance level of about 0.1%.
    assert abs(stds / 3 - np.linspace(0, 1, 400)).max() < 0.1


@pytest.mark.slow
def test_action_std_is_constant_within_an_episode(action_noise):
    normalized = action_noise / action_noise.std((1, 2), keepdims=True)
    # The kurtosis would be 5.4 if the std were resampled at each step.
    assert np.mean(normalized**4) == pytest.approx(3, abs=0.1)


@pytest.mark.slow
def test_action_noise_is_uncorrelated(action_noise):
    normalized = action_noise / action_noise.std((1, 2), keepdims=True)
    assert abs(np.mean(normalized[..., 0] * normalized[..., 1])) < 0.01
    assert abs(np.mean(normalized[:, 1:] * normalized[:, :-1])) < 0.01


def test_parameter_noise_is_initially_zero(policy):
    np.testing.assert_array_equal(sample_perturbations(PaperExploration(policy), policy, 10), 0)


@pytest.mark.slow
def test_parameter_noise_scales_with_last_nonzero_change_of_the_mean(policy):
    exploration, mean_size = PaperExploration(policy), len(policy.get_parameters()) - 2
    change = np.linspace(-1, 1, mean_size + 2, dtype=np.float32)
    exploration.record_parameter_change(tf.constant(change))
    std_only_change = tf.constant([0.0] * mean_size + [0.3, 0.3])
    exploration.record_parameter_change(std_only_change)

    perturbations = sample_perturbations(exploration, policy, 1000)
    normalized = perturbations[:, :-2] / (3 * abs(change[:-2]))
    np.testing.assert_allclose(np.cov(normalized.T), np.eye(mean_size), atol=0.15)
    np.testing.assert_allclose(normalized.mean(0), 0, atol=0.12)
    np.testing.assert_array_equal(perturbations[:, -2:], 0)
