"""Sampling modes: how a model step gets one outcome from the K members of the ensemble.

A sampling mode takes the ensemble, states `[B, O]`, actions `[B, A]` and `Seeds`, and returns
outcomes `[B, D]`. The registered modes have the names that the ME-TRPO paper gives them.
"""

from collections.abc import Callable
from typing import NamedTuple

import gin
import tensorflow as tf
from tensorflow import Tensor

from metrpo_tf.protocols import DynamicsEnsemble
from metrpo_tf.randomness import sample_integers, sample_normal


class Seeds(NamedTuple):
    rollout: Tensor  # For the sampling mode. It is constant during a rollout.
    step: Tensor  # For the sampling mode. It changes at every step.
    model: Tensor  # For the noise of probabilistic members. It changes at every step.


Sampling = Callable[[DynamicsEnsemble, Tensor, Tensor, Seeds], Tensor]


@gin.register
def step_rand(model: DynamicsEnsemble, states: Tensor, actions: Tensor, seeds: Seeds) -> Tensor:
    """Uses a new random member for each rollout at each step."""
    return _route_to_members(model, states, actions, seeds.step, seeds.model)


@gin.register
def eps_rand(model: DynamicsEnsemble, states: Tensor, actions: Tensor, seeds: Seeds) -> Tensor:
    """Uses one random member for all steps of a rollout."""
    return _route_to_members(model, states, actions, seeds.rollout, seeds.model)


@gin.register
def model_mean(model: DynamicsEnsemble, states: Tensor, actions: Tensor, seeds: Seeds) -> Tensor:
    """Returns the mean of the members' outcomes."""
    return tf.reduce_mean(_predict_all(model, states, actions, seeds.model), 0)


@gin.register
def model_med(model: DynamicsEnsemble, states: Tensor, actions: Tensor, seeds: Seeds) -> Tensor:
    """Returns the median of the members' outcomes in each column."""
    sorted_outcomes = tf.sort(_predict_all(model, states, actions, seeds.model), axis=0)
    return (sorted_outcomes[(model.members - 1) // 2] + sorted_outcomes[model.members // 2]) / 2


@gin.register
def model_mean_std(
    model: DynamicsEnsemble, states: Tensor, actions: Tensor, seeds: Seeds
) -> Tensor:
    """Samples a Gaussian with the mean and standard deviation of the members' outcomes."""
    mean, variance = tf.nn.moments(_predict_all(model, states, actions, seeds.model), [0])
    # Where the members agree to within rounding, the square root's gradient would explode in BPTT.
    std = tf.where(variance > tf.square(1e-6 * mean), tf.sqrt(variance + 1e-30), 0.0)
    return mean + std * sample_normal(mean.shape, seeds.step)


@gin.register
def one_model(model: DynamicsEnsemble, states: Tensor, actions: Tensor, seeds: Seeds) -> Tensor:
    """Uses member 0 only."""
    return model.predict_outcome(states[None], actions[None], seeds.model)[0]


def sample_each_member(
    model: DynamicsEnsemble, states: Tensor, actions: Tensor, seeds: Seeds
) -> Tensor:
    """Uses member k for the k-th of K equal blocks of rows. Policy validation uses this mode."""
    states, actions = (tf.reshape(x, [model.members, -1, x.shape[-1]]) for x in (states, actions))
    outcomes = model.predict_outcome(states, actions, seeds.model)
    return tf.reshape(outcomes, [-1, outcomes.shape[-1]])


def _predict_all(model: DynamicsEnsemble, states: Tensor, actions: Tensor, seed: Tensor) -> Tensor:
    """Predicts the outcomes `[K, B, D]` of every member for every row."""
    states, actions = map(model.tile_for_members, (states, actions))
    return model.predict_outcome(states, actions, seed)


def _route_to_members(
    model: DynamicsEnsemble, states: Tensor, actions: Tensor, seed: Tensor, model_seed: Tensor
) -> Tensor:
    """Predicts each row's outcome with one uniformly random member, and evaluates no other member.

    The rows form groups of K, and each group is assigned to the members with a random cyclic
    shift. All members thus get equally many rows, as a single batched matrix product requires. An
    incomplete last group is padded with copies of the last row, whose outcomes are discarded.
    """
    members, batch_size = model.members, states.shape[0]
    group_count = -(-batch_size // members)
    shifts = sample_integers([group_count], seed, members)
    rows = tf.range(group_count) * members + (tf.range(members)[:, None] - shifts) % members
    rows = tf.minimum(rows, batch_size - 1)
    outcomes = model.predict_outcome(tf.gather(states, rows), tf.gather(actions, rows), model_seed)

    group_index, group_offset = tf.range(batch_size) // members, tf.range(batch_size) % members
    member_index = (group_offset + tf.gather(shifts, group_index)) % members
    outcomes = tf.reshape(outcomes, [members * group_count, -1])
    return tf.gather(outcomes, member_index * group_count + group_index)
