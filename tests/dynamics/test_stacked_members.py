"""Members share stacked weight tensors, but behave as independent networks."""

import numpy as np
import pytest
import tensorflow as tf
from builders import SEED, generate_transitions

from metrpo_tf.data.transitions import Transitions
from metrpo_tf.descent import Descent
from metrpo_tf.device import compiled
from metrpo_tf.dynamics.ensemble import Ensemble
from metrpo_tf.tasks.task import Task


@pytest.mark.slow
def test_minibatch_of_one_member_does_not_affect_other_members():
    task = Task(env="LinearQuadratic-v0")
    ensemble = Ensemble(task, members=3, hidden=(8, 8))
    ensemble.update_normalizers(generate_transitions(task, 50))
    descent = Descent(ensemble.trainable_weights, 1e-2)

    @compiled
    def run_descent(batch):
        return descent.run(lambda _: tf.reduce_mean(ensemble.compute_losses(batch), 1), 20, SEED)

    def train_weights(last_member_seed):
        ensemble.initialize_weights(SEED)
        descent.restart()
        rows = [generate_transitions(task, 16, seed) for seed in (1, 2, last_member_seed)]
        run_descent(Transitions(*map(tf.stack, zip(*rows, strict=True))))
        return [weight.numpy() for weight in ensemble.trainable_weights]

    for first, second in zip(train_weights(3), train_weights(4), strict=True):
        np.testing.assert_array_equal(first[:2], second[:2])
        assert not np.array_equal(first[2], second[2])


def test_members_have_different_initial_weights():
    ensemble = Ensemble(Task(env="LinearQuadratic-v0"), members=2, hidden=(8,))
    ensemble.initialize_weights(SEED)
    assert not np.array_equal(*ensemble.network.kernels[0].numpy())
