import gin
import numpy as np
import pytest
import tensorflow as tf
from builders import SEED, generate_transitions

from metrpo_tf.data.dataset import Dataset
from metrpo_tf.data.transitions import Transitions
from metrpo_tf.dynamics.gaussian import GaussianEnsemble
from metrpo_tf.dynamics.trainers import WarmStart
from metrpo_tf.tasks.task import Task

pytestmark = pytest.mark.slow


def fit_ensemble(task, rows, **settings):
    gin.clear_config()
    gin.parse_config(["Ensemble.members = 2", "Ensemble.hidden = (32, 32)"])
    data, ensemble = Dataset(task), GaussianEnsemble(task, **settings)
    data.training.add(rows)
    ensemble.update_normalizers(rows)
    list(WarmStart(ensemble, data, steps=300).fit(0, np.random.default_rng(0)))
    ensemble.calibrate(data.training.sample([2, 1000], SEED))
    return ensemble


@pytest.fixture(scope="module")
def rows():
    """State changes are the action plus noise with std (0.1, 0.5) and correlation 0.6."""
    rows = generate_transitions(Task(env="EdgeCase-v0"), 5000)
    change = rows.action + rows.next_observation @ np.float32([[0.1, 0.3], [0.0, 0.4]])
    return rows._replace(next_observation=rows.observation + change, reward=3 * rows.action[:, 0])


@pytest.fixture(scope="module")
def ensemble(rows):
    # The scale of the Student's t that best fits a Gaussian is 0.857 standard deviations.
    return fit_ensemble(Task(env="EdgeCase-v0"), rows, noise=1 / 0.857)


@pytest.fixture(scope="module")
def outcomes(ensemble):
    """Samples `[2, 4000, 3]` for the state (0, 0) and the action (0.5, 0.5)."""
    states, actions = tf.zeros([2, 4000, 2]), tf.fill([2, 4000, 2], 0.5)
    return ensemble.predict_outcome(states, actions, SEED).numpy()


def test_samples_have_true_mean(outcomes):
    np.testing.assert_allclose(outcomes.mean(1), [[0.5, 0.5, 1.5]] * 2, atol=0.06)


def test_samples_have_true_standard_deviation(outcomes):
    np.testing.assert_allclose(outcomes[..., :2].std(1), [[0.1, 0.5]] * 2, rtol=0.15)


def test_samples_have_true_correlation(outcomes):
    assert np.corrcoef(outcomes[0, :, 0], outcomes[0, :, 1])[0, 1] == pytest.approx(0.6, abs=0.06)


def test_reward_has_no_noise(outcomes):
    assert outcomes[..., 2].std(1).max() < 1e-4


def test_outcomes_are_clipped_near_data_range(ensemble):
    outcome = ensemble.predict_outcome(tf.fill([2, 1, 2], 1e4), tf.zeros([2, 1, 2]), SEED)
    assert abs(outcome).numpy().max() < 20


def test_clipped_states_are_extrapolated_and_real_states_are_not(ensemble, rows):
    outcome = ensemble.predict_outcome(tf.fill([2, 1, 2], 1e4), tf.zeros([2, 1, 2]), SEED)
    assert ensemble.detect_extrapolation(outcome[:, 0, :2]).numpy().all()
    assert not ensemble.detect_extrapolation(rows.next_observation).numpy().any()


def test_two_percent_of_training_rows_have_excess_disagreement(ensemble, rows):
    excess = ensemble.compute_excess_disagreement(rows.observation, rows.action)
    assert np.mean(excess > 0) == pytest.approx(0.02, abs=0.015)


def test_out_of_distribution_states_have_excess_disagreement(ensemble, rows):
    excess = ensemble.compute_excess_disagreement(rows.observation + 20, rows.action)
    assert np.mean(excess > 1) > 0.95


def test_minimum_reference_applies_only_above_calibrated_reference(ensemble, rows):
    inputs = rows.observation + 20, rows.action
    reference = float(ensemble.state()["usual_disagreement"])
    excess = ensemble.compute_excess_disagreement(*inputs).numpy()
    for factor, expected in [(0.5, excess), (4.0, np.maximum((excess + 1) / 4 - 1, 0))]:
        actual = ensemble.compute_excess_disagreement(*inputs, factor * reference)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_bfloat16_calibration_approximates_float32():
    task, mixing_matrices = Task(env="EdgeCase-v0"), []
    rows = generate_transitions(task, 200)
    gin.bind_parameter("Ensemble.hidden", (8,))
    for bfloat16 in (False, True):
        gin.bind_parameter("Ensemble.bfloat16", bfloat16)
        ensemble = GaussianEnsemble(task)
        ensemble.initialize_weights(SEED)
        ensemble.update_normalizers(rows)
        ensemble.calibrate(Transitions(*(tf.stack([field] * 5) for field in rows)))
        mixing_matrices.append(ensemble.state()["mixing"].numpy())
    np.testing.assert_allclose(*mixing_matrices, atol=0.01)
    assert not np.array_equal(*mixing_matrices)


def test_angle_is_predicted_across_wrap_point():
    task = Task(env="EdgeCase-v0")
    rows = generate_transitions(task, 3000)
    angles = np.random.default_rng(1).uniform(0, 360, (3000, 2)).astype(np.float32)
    rows = rows._replace(observation=angles, next_observation=(angles + 10 * rows.action) % 360)
    ensemble = fit_ensemble(task, rows, noise=0.0)
    states = tf.constant([[[355.0, 3.0], [355.0, 3.0]]])
    outcome = ensemble.predict_outcome(states, tf.constant([[[1.0, -1.0], [0.4, -0.2]]]), SEED)
    np.testing.assert_allclose(outcome[0, :, :2], [[5, 353], [359, 1]], atol=0.5)


def test_sampled_unit_vector_keeps_unit_length():
    task = Task(env="EdgeCase-v0")
    rows = generate_transitions(task, 200)
    vectors = [x / np.linalg.norm(x, axis=1)[:, None] for x in (rows[0], rows.next_observation)]
    rows = rows._replace(observation=vectors[0], next_observation=vectors[1])
    gin.bind_parameter("Ensemble.hidden", (8,))
    ensemble = GaussianEnsemble(task, unit_vectors=True)
    ensemble.initialize_weights(SEED)
    ensemble.update_normalizers(rows)
    outcome = ensemble.predict_outcome(rows.observation[None], rows.action[None], SEED)
    np.testing.assert_allclose(np.linalg.norm(outcome[0, :, :2], axis=1), 1, atol=1e-5)
