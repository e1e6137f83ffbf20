"""Replaces ensemble members whose fit diverged, so that model rollouts never use them."""

import keras
import numpy as np
import tensorflow as tf

from metrpo_tf.data.dataset import Dataset
from metrpo_tf.data.transitions import Transitions
from metrpo_tf.errors import UserError
from metrpo_tf.protocols import DynamicsEnsemble

_MAX_MAGNITUDE = 100.0  # Mean absolute z-score. That of the real targets is at most about 1.
_BATCH_SIZE, _RECENT_ROW_COUNT = 400, 10_000


def sample_calibration_batch(
    ensemble: DynamicsEnsemble, data: Dataset, seed: tf.Tensor
) -> Transitions:
    """Samples real transitions `[K, B]`, half of them recent, to check the members after a fit."""
    return data.training.sample([ensemble.members, _BATCH_SIZE], seed, _RECENT_ROW_COUNT)


def replace_diverged_members(
    ensemble: DynamicsEnsemble, optimizer_state: object, batch: Transitions
) -> int:
    """Overwrites each diverged member, and its optimiser state, with a copy of a valid member.

    A member has diverged if its predictions for the real transitions `batch` `[K, B]` are NaN or
    far too large. A copy differs from its source again after the next fit, since each member
    samples its own minibatches. Returns the number of replaced members.
    """
    magnitudes = ensemble.compute_prediction_magnitudes(batch.observation, batch.action).numpy()
    is_valid = magnitudes < _MAX_MAGNITUDE
    if not is_valid.any():
        raise UserError(
            f"The fit of every dynamics model diverged (Ensemble.members = {ensemble.members}), so "
            "the policy was not updated. Train in a new --root_dir, with --start_from set to this "
            "run and a lower EarlyStopping.learning_rate or WarmStart.learning_rate."
        )
    if diverged_count := int((~is_valid).sum()):
        source_indices = np.arange(ensemble.members)
        source_indices[~is_valid] = np.resize(source_indices[is_valid], diverged_count)
        for variable in keras.tree.flatten([ensemble.trainable_weights, optimizer_state]):
            if len(variable.shape):  # Adam's step count is a scalar, which all members share.
                variable.assign(tf.gather(variable, source_indices))
    return diverged_count
