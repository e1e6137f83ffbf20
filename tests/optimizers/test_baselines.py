import keras
import numpy as np
import pytest
import tensorflow as tf
from builders import SEED, generate_transitions

from metrpo_tf.device import compiled
from metrpo_tf.optimizers.baselines import LinearBaseline
from metrpo_tf.optimizers.critic import Critic
from metrpo_tf.tasks.task import Task


@pytest.fixture(scope="module")
def task():
    return Task(env="EdgeCase-v0")


@pytest.mark.slow
@pytest.mark.parametrize("has_constant_column", [False, True])
def test_linear_baseline_recovers_function_of_its_features(task, has_constant_column):
    rng = np.random.default_rng(0)
    states = np.float32(rng.normal(0, 6, (51, 400, 2)))
    if has_constant_column:
        states[..., 1] = 50
    clipped, time = states[:-1].clip(-10, 10), np.arange(50)[:, None] / 100
    targets = np.float32(3 * clipped[..., 0] - 0.5 * clipped[..., 1] ** 2 + 40 * time**3 + 2)
    weight = np.float32(rng.random(targets.shape) < 0.7)

    baseline = LinearBaseline(task, rng)
    compiled(baseline.fit)(states[:-1], np.where(weight, targets, np.nan), weight, SEED)
    values = baseline.compute_values(tf.constant(states))
    np.testing.assert_allclose(values[:-1], targets, atol=0.01)


def test_linear_baseline_gives_final_state_zero_value(task):
    baseline = LinearBaseline(task, None)
    baseline.fit(tf.ones([2, 5, 2]), tf.fill([2, 5], 3.0), tf.ones([2, 5]), SEED)
    values = baseline.compute_values(tf.ones([3, 5, 2]))
    np.testing.assert_allclose(values[:-1], 3, atol=0.01)
    np.testing.assert_array_equal(values[-1], 0)


@pytest.fixture(scope="module")
def fit_critic(task):
    """A function that resets one critic and fits it, so that the fit is compiled only once."""
    critic = Critic(task, np.random.default_rng(0), hidden=(32, 32), steps=300, learning_rate=0.01)
    initial_values = [(x, x.numpy()) for x in keras.tree.flatten(critic.state())]
    compiled_fit = compiled(critic.fit)

    def reset_then_fit(states, targets):
        for variable, value in initial_values:
            variable.assign(value)
        compiled_fit(states, targets, tf.ones_like(targets), SEED)
        return critic

    return reset_then_fit


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_critic_learns_values_of_any_scale(task, fit_critic, scale):
    states = tf.constant(generate_transitions(task, 1000).observation.reshape(10, 100, 2))
    targets = scale * (5 + abs(states[..., 0]))
    values = fit_critic(states, targets).compute_values(states)
    assert abs(values - targets).numpy().mean() < 0.03 * scale


def test_target_normalization_update_preserves_critic_values(task):
    critic = Critic(task, np.random.default_rng(0), steps=1, learning_rate=1e-12)
    states = tf.constant(generate_transitions(task, 100).observation.reshape(10, 10, 2))
    critic.fit(states, states[..., 0], tf.ones([10, 10]), SEED)
    expected = critic.compute_values(states)
    critic.fit(states, 30 + 8 * states[..., 0], tf.ones([10, 10]), SEED)
    np.testing.assert_allclose(critic.compute_values(states), expected, atol=1e-4)
