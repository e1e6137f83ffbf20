"""Model rollouts in Cliff's exact equations, so that the expected values are known."""

import numpy as np
import tensorflow as tf
from builders import build_random_policy
from systems import Cliff

from metrpo_tf.data.dataset import Dataset
from metrpo_tf.dynamics.ensemble import Ensemble
from metrpo_tf.dynamics.world_model import WorldModel
from metrpo_tf.optimizers.baselines import LinearBaseline
from metrpo_tf.randomness import sample_normal
from metrpo_tf.rollouts.generator import Imagination
from metrpo_tf.rollouts.initial_states import ResetStarts
from metrpo_tf.tasks.task import Task


class TrueDynamics:
    """Cliff's equations as an ensemble. The last member returns NaN for x < `nan_below`."""

    members = 3
    tile_for_members = Ensemble.tile_for_members

    def __init__(self, nan_below=-np.inf):
        self.limits = tf.constant([-np.inf, -np.inf, nan_below])[:, None, None]

    def predict_outcome(self, observation, action, seed):
        next_observation = Cliff.compute_next_state(observation, 3 + 2 * action)
        return tf.where(observation[..., :1] < self.limits, np.nan, next_observation)

    def detect_divergence(self, observation):
        return tf.zeros(observation.shape[1], tf.bool)

    def detect_extrapolation(self, observation):
        return observation[:, 0] > 0.5

    def compute_excess_disagreement(self, observation, action, min_reference=0.0):
        return tf.where(observation[:, 0] < -0.5, 1e3, 0.0)


class NoisyDynamics(TrueDynamics):
    """Each member adds its index, and noise, to the step count."""

    def predict_outcome(self, observation, action, seed):
        offset = tf.range(3.0)[:, None, None] + sample_normal(observation.shape, seed)
        return super().predict_outcome(observation, action, seed) + [0, 1] * offset


class AffineBaseline(LinearBaseline):
    """A baseline whose value is 100 + x."""

    def compute_values(self, observation):
        return 100 + observation[..., 0]

    def fit(self, observation, target, weight, seed):
        AffineBaseline.target = target


def build_cliff_rollouts(nan_below=-np.inf, dynamics=TrueDynamics, **settings):
    task, policy = Task(env="Cliff-v0"), build_random_policy("Cliff-v0", hidden=())
    policy.assign(tf.constant([0.3, 0.2, -1.2, 0.0]))  # Its means pass both action bounds.
    policy.deployed.assign(policy.get_parameters())
    starts = ResetStarts(task, Dataset(task), np.random.default_rng(0), fresh_resets=50)
    return Imagination(WorldModel(task, dynamics(nan_below)), policy, **settings), starts
