from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from builders import SEED, generate_transitions

from metrpo_tf.data.dataset import Dataset
from metrpo_tf.device import use_device
from metrpo_tf.dynamics.ensemble import Ensemble
from metrpo_tf.dynamics.trainers import EarlyStopping, WarmStart
from metrpo_tf.tasks.task import Task


def build_ensemble_with_data(episode_lengths, **settings):
    task = Task(env="LinearQuadratic-v0")
    data, ensemble = Dataset(task), Ensemble(task, **settings)
    episodes = [generate_transitions(task, n, seed) for seed, n in enumerate(episode_lengths)]
    ensemble.update_normalizers(data.add_episodes(episodes))
    return ensemble, data


@use_device("CPU:0", eager=True)
def test_members_sample_independent_minibatches():
    ensemble, data = build_ensemble_with_data([100], members=2, hidden=(8,))
    ensemble.initialize_weights(SEED)
    for weight in ensemble.trainable_weights:
        weight.assign(tf.stack([weight[0]] * 2))
    trainer = EarlyStopping(ensemble, data, batch_size=10)
    trainer.train(tf.constant(3), SEED)
    assert not np.array_equal(*ensemble.network.kernels[0].numpy())


@pytest.fixture(scope="module")
def overfitted():
    """A fit to a few rows of pure noise, with the members' losses at each validation."""
    ensemble, data = build_ensemble_with_data([15, 15, 15], members=3, hidden=(64, 64))
    trainer = EarlyStopping(ensemble, data, batch_size=10, learning_rate=3e-3)
    compute_losses = trainer.best_weights.compute_losses
    history = [compute_losses(data.validation) for _ in trainer.fit(0, np.random.default_rng(0))]
    final_losses = compute_losses(data.validation).numpy()
    return SimpleNamespace(
        ensemble=ensemble, data=data, history=np.array(history), final_losses=final_losses
    )


@pytest.mark.slow
def test_early_stopping_restores_best_weights_of_each_member(overfitted):
    np.testing.assert_array_equal(overfitted.final_losses, overfitted.history.min(0))
    assert (overfitted.final_losses < overfitted.history[-1]).all()


@pytest.mark.slow
def test_early_stopping_stops_25_epochs_after_last_improvement(overfitted):
    last_improvement_index = overfitted.history.argmin(0).max()
    assert len(overfitted.history) == last_improvement_index + 1 + 25 // 5


@pytest.mark.slow
def test_validation_loss_is_mean_over_whole_validation_set(overfitted):
    batch = overfitted.data.validation.read(tf.tile([tf.range(15)], [3, 1]))
    expected = overfitted.ensemble.compute_losses(batch).numpy().mean(1)
    np.testing.assert_allclose(overfitted.final_losses, expected, rtol=1e-5)


def fit_first_kernel(ensemble, trainer, iteration):
    list(trainer.fit(iteration, np.random.default_rng(0)))
    return ensemble.network.kernels[0].numpy()


@pytest.mark.slow
@use_device("CPU:0", eager=True)
def test_weights_are_reinitialized_every_fifth_iteration():
    ensemble, data = build_ensemble_with_data([50], members=2, hidden=(8,))
    trainer = EarlyStopping(ensemble, data, batch_size=25, max_passes=2)
    first, second, sixth = (fit_first_kernel(ensemble, trainer, index) for index in (0, 1, 5))
    assert not np.array_equal(second, first)
    np.testing.assert_array_equal(sixth, first)


@pytest.mark.slow
@use_device("CPU:0", eager=True)
def test_adam_state_is_reset_at_each_fit():
    ensemble, data = build_ensemble_with_data([50], members=2, hidden=(8,))
    trainer, new_trainer = (
        EarlyStopping(ensemble, data, batch_size=25, max_passes=2) for _ in range(2)
    )
    first, second = (fit_first_kernel(ensemble, trainer, index) for index in (0, 1))
    assert not np.array_equal(second, first)
    fit_first_kernel(ensemble, trainer, 0)
    np.testing.assert_array_equal(fit_first_kernel(ensemble, new_trainer, 1), second)


@pytest.mark.parametrize(("rows_per_input", "factor"), [(0, 1), (10, 1), (100, 7.5), (10_000, 20)])
@use_device("CPU:0", eager=True)
def test_weight_decay_grows_when_there_are_few_rows_per_input(rows_per_input, factor):
    ensemble, data = build_ensemble_with_data([60], hidden=(4,), loss=lambda _, x: 0 * x[:, 0])
    ensemble.initialize_weights(SEED)
    kernel = ensemble.network.kernels[0]
    expected = kernel.numpy() * (1 - 0.1 * 0.05 * factor)  # 3 inputs, and 40 training rows.
    trainer = WarmStart(ensemble, data, steps=1, learning_rate=0.1, rows_per_input=rows_per_input)
    list(trainer.fit(1, np.random.default_rng(0)))
    np.testing.assert_allclose(kernel.numpy(), expected, rtol=1e-5)
