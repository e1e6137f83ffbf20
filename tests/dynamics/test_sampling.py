import numpy as np
import pytest
import tensorflow as tf
from builders import SEED

from metrpo_tf.device import compiled, use_device
from metrpo_tf.dynamics import sampling
from metrpo_tf.dynamics.ensemble import Ensemble
from metrpo_tf.dynamics.world_model import WorldModel
from metrpo_tf.policy import Policy
from metrpo_tf.rollouts.generator import Imagination
from metrpo_tf.tasks.task import Task

OFFSETS = np.float32([1, 2, 4, 8, 16])


def build_offset_ensemble(task, members=5):
    """An ensemble whose member k always adds `OFFSETS[k]` to column 0."""
    ensemble = Ensemble(task, members=members, hidden=(2,))
    ensemble.network.biases[-1].assign(OFFSETS[:members, None, None] * [1, 0])
    return ensemble


def generate_changes(mode, batch_size, horizon, members=5):
    """The changes `[T, B]` of column 0 in model rollouts of an offset ensemble."""
    task = Task(env="LinearQuadratic-v0")
    world_model = WorldModel(task, build_offset_ensemble(task, members))
    policy = Policy(task, np.random.default_rng(0), hidden=())
    generator = Imagination(world_model, policy, sampling=mode, horizon=horizon)
    # Column 1 holds the row index, which detects an outcome that is returned to the wrong row.
    initial_states = tf.constant([[0, row] for row in range(batch_size)], tf.float32)
    states = generator.generate_rollouts(initial_states, SEED).observation.numpy()
    assert (states[..., 1] == np.arange(batch_size)).all()
    return np.diff(states[..., 0], axis=0)


def assert_uniform(samples, values):
    counts = np.array([np.sum(samples == value) for value in values])
    assert counts.sum() == samples.size
    expected = samples.size / len(values)
    assert abs(counts - expected).max() < 4.5 * np.sqrt(expected)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 3, 10, 13])
def test_step_rand_samples_independent_uniform_member_at_each_step(batch_size):
    for row in generate_changes(sampling.step_rand, batch_size, 4000).T:
        assert_uniform(row, OFFSETS)
        assert_uniform(100 * row[::2] + row[1::2], (100 * OFFSETS[:, None] + OFFSETS).ravel())


@use_device("CPU:0", eager=True)
def test_eps_rand_uses_one_member_per_rollout():
    changes = generate_changes(sampling.eps_rand, 1003, 6)
    assert (changes == changes[0]).all()
    assert_uniform(changes[0], OFFSETS)


@pytest.mark.slow
def test_eps_rand_samples_uniform_member_for_each_row():
    ensemble = build_offset_ensemble(Task(env="LinearQuadratic-v0"))

    @compiled
    def predict_changes(seed):
        seeds = sampling.Seeds(seed, SEED, SEED)
        return sampling.eps_rand(ensemble, tf.zeros([7, 2]), tf.zeros([7, 1]), seeds)[:, 0]

    for row in np.transpose([predict_changes(tf.constant([0, seed])) for seed in range(1000)]):
        assert_uniform(row, OFFSETS)


@pytest.mark.parametrize("mode", [sampling.step_rand, sampling.eps_rand])
def test_random_modes_evaluate_one_member_per_row(mode):
    input_shapes = []

    class RecordingEnsemble(Ensemble):
        def call(self, observation, action):
            input_shapes.append(observation.shape)
            return super().call(observation, action)

    ensemble = RecordingEnsemble(Task(env="LinearQuadratic-v0"), hidden=(2,))
    mode(ensemble, tf.zeros([103, 2]), tf.zeros([103, 1]), sampling.Seeds(SEED, SEED, SEED))
    assert input_shapes == [(5, 21, 2)]


@pytest.mark.parametrize(
    ("mode", "members", "expected"),
    [
        (sampling.model_mean, 5, 6.2),
        (sampling.model_med, 5, 4),
        (sampling.model_med, 4, 3),
        (sampling.one_model, 5, 1),
    ],
)
@use_device("CPU:0", eager=True)
def test_deterministic_mode_returns_expected_statistic(mode, members, expected):
    np.testing.assert_allclose(generate_changes(mode, 7, 3, members), expected, rtol=1e-5)


@pytest.fixture(scope="module")
def mean_std_z_scores():
    changes = generate_changes(sampling.model_mean_std, 1003, 40)
    return (changes - OFFSETS.mean()) / OFFSETS.std()


@pytest.mark.slow
def test_model_mean_std_has_gaussian_moments(mean_std_z_scores):
    moments = [np.mean(mean_std_z_scores**power) for power in (1, 2, 3, 4)]
    np.testing.assert_allclose(moments[:2], [0, 1], atol=0.025)
    np.testing.assert_allclose(moments[2:], [0, 3], atol=0.2)


@pytest.mark.slow
def test_model_mean_std_is_uncorrelated_between_steps(mean_std_z_scores):
    assert abs(np.mean(mean_std_z_scores[1:] * mean_std_z_scores[:-1])) < 0.025


@use_device("CPU:0", eager=True)
def test_sample_each_member_assigns_one_block_per_member():
    changes = generate_changes(sampling.sample_each_member, 15, 3)
    assert (changes == np.repeat(OFFSETS, 3)).all()
