import numpy as np
import pytest
import tensorflow as tf
from builders import SEED, generate_transitions

from metrpo_tf.data.transitions import Transitions
from metrpo_tf.dynamics.ensemble import Ensemble
from metrpo_tf.tasks.task import Task


def add_member_axis(rows):
    return Transitions(*(tf.constant(field[None]) for field in rows))


@pytest.mark.parametrize("normalize_loss", [False, True])
def test_loss_is_squared_error_in_configured_units(normalize_loss):
    task = Task(env="LinearQuadratic-v0")
    rows = generate_transitions(task, 50)
    rows = rows._replace(next_observation=rows.observation + np.float32([30, 0.01]) * rows.action)
    ensemble = Ensemble(task, members=1, hidden=(8,), std_floor=0.1, normalize_loss=normalize_loss)
    ensemble.initialize_weights(SEED)
    ensemble.update_normalizers(rows)
    batch = add_member_axis(rows)
    error = ensemble.predict_outcome(batch.observation, batch.action, SEED) - batch.next_observation
    unit = [30 * rows.action.std(), 0.1] if normalize_loss else 1
    expected = np.square(error.numpy() / unit).sum(-1)
    np.testing.assert_allclose(ensemble.compute_losses(batch), expected, rtol=1e-3)


@pytest.fixture
def ensemble_with_batch():
    """An ensemble whose column 0 is hidden, and transitions `[1, 5]`."""
    task = Task(env="LinearQuadratic-v0", hidden_columns=[0])
    ensemble = Ensemble(task, members=1, hidden=(8,))
    ensemble.initialize_weights(SEED)
    return ensemble, add_member_axis(generate_transitions(task, 5))


def test_hidden_column_is_not_an_input(ensemble_with_batch):
    ensemble, batch = ensemble_with_batch
    outcome = ensemble.predict_outcome(batch.observation, batch.action, SEED)
    shifted_outcome = ensemble.predict_outcome(batch.observation + [100, 0], batch.action, SEED)
    np.testing.assert_allclose(shifted_outcome, outcome + [100, 0], atol=1e-4)


def test_hidden_column_is_predicted(ensemble_with_batch):
    ensemble, batch = ensemble_with_batch
    outcome = ensemble.predict_outcome(batch.observation, batch.action, SEED)
    assert abs(outcome - batch.observation)[..., 0].numpy().max() > 0.01
