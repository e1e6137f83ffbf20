import gin
import numpy as np
import pytest
import tensorflow as tf
from builders import SEED, build_random_policy
from tensorflow_probability import distributions as tfd

from metrpo_tf.collection.collector import Collector
from metrpo_tf.collection.exploration import PolicyNoise
from metrpo_tf.data.dataset import Dataset
from metrpo_tf.data.transitions import concatenate_steps
from metrpo_tf.optimizers.on_policy import RealPath
from metrpo_tf.tasks.task import Task

pytestmark = pytest.mark.slow


def collect_on_policy(env, step_count, max_rows):
    """Returns a `RealPath` estimator, its policy, and the episodes of the second collection."""
    gin.clear_config()
    gin.parse_config("Critic.hidden = (8,)\nCritic.steps = 2")
    task, policy = Task(env=env, copies=10), build_random_policy(env)
    data = Dataset(task, hold_out_every=None)
    collector = Collector(task, policy, 0, steps=10**6, first_steps=50, exploration=PolicyNoise)
    for _ in range(2):
        data.add_episodes(episodes := collector.collect_episodes(data, step_count))
    estimator = RealPath(task, data, policy, max_rows, np.random.default_rng(0), gae_lambda=0.8)
    estimator.on_policy_row_count.assign(step_count)
    return estimator, policy, episodes


@pytest.fixture(scope="module")
def cliff_batch():
    """203 steps in a batch of 300 rows: (episodes, their state values, samples, mean return)."""
    estimator, _, episodes = collect_on_policy("Cliff-v0", 203, 300)
    estimator.sample(SEED)  # This fits the critic, whose values are initially 0.
    states = (np.vstack([x.observation, x.next_observation[-1]]) for x in episodes)
    values = [estimator.critic.compute_values(tf.constant(x[None])).numpy()[0] for x in states]
    return episodes, values, *estimator.sample(SEED)


def test_advantages_bootstrap_only_at_truncation(cliff_batch):
    episodes, values, samples, _ = cliff_batch
    assert 0 < sum(episode.terminated[-1] for episode in episodes) < len(episodes) - 1
    expected = []
    for episode, value in zip(episodes, values, strict=True):
        assert value.all()
        errors = episode.reward + 0.99 * (1 - episode.terminated) * value[1:] - value[:-1]
        expected += [errors[t:] @ 0.792 ** np.arange(len(errors) - t) for t in range(len(errors))]
    standardized = (expected - np.mean(expected)) / np.std(expected)
    np.testing.assert_allclose(samples.advantage[97:], standardized, atol=1e-4)


def test_padding_rows_have_zero_weight(cliff_batch):
    _, _, samples, _ = cliff_batch
    np.testing.assert_array_equal(samples.weight, [0] * 97 + [1] * 203)


def test_mean_return_is_that_of_real_episodes(cliff_batch):
    episodes, _, _, mean_return = cliff_batch
    assert float(mean_return) == pytest.approx(np.mean([x.reward.sum() for x in episodes]), 1e-5)


@pytest.fixture(scope="module")
def clipped_batch():
    """5000 steps, of which many have clipped actions: (policy, episodes, samples)."""
    estimator, policy, episodes = collect_on_policy("EdgeCase-v0", 5000, 5000)
    samples, _ = tf.function(estimator.sample, autograph=False)(SEED)
    assert np.mean(abs(samples.action) > 1) > 0.3
    return policy, episodes, samples


def test_resampled_actions_clip_to_applied_actions(clipped_batch):
    _, episodes, samples = clipped_batch
    clipped = Task(env="EdgeCase-v0").actions.from_unit(samples.action.numpy())
    np.testing.assert_allclose(clipped, concatenate_steps(episodes).action, atol=1e-5)


def test_resampled_actions_follow_policy_distribution(clipped_batch):
    policy, _, samples = clipped_batch
    distribution = policy(samples.observation)
    quantiles = tfd.Normal(distribution.mean(), distribution.stddev()).cdf(samples.action)
    distance = abs(np.sort(quantiles, 0) - np.linspace(0, 1, 5000)[:, None]).max()
    assert distance < 1.95 / 5000**0.5  # The Kolmogorov-Smirnov bound at the 0.1% level.
