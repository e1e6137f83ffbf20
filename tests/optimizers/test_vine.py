from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from builders import SEED
from known_models import NoisyDynamics, build_cliff_rollouts

from metrpo_tf.device import compiled, use_device
from metrpo_tf.optimizers.single_path import SinglePath
from metrpo_tf.optimizers.vine import Vine
from metrpo_tf.optimizers.vpg import compute_likelihood_ratio_gradient

pytestmark = pytest.mark.slow


def estimate_gradients(estimator, count):
    @compiled
    def estimate_gradient(seed):
        batch = estimator.generate_rollouts(seed)
        samples = batch.to_samples(batch.advantage)
        return compute_likelihood_ratio_gradient(estimator.imagination.policy, samples)

    # The first estimate is discarded, since its baseline is not yet fitted.
    return np.stack([estimate_gradient(tf.constant([3, seed])) for seed in range(count + 1)])[1:]


def test_vine_estimates_same_gradient_as_single_path():
    generator, sampler = build_cliff_rollouts(dynamics=NoisyDynamics)
    single_path = estimate_gradients(SinglePath(generator, sampler, None), 60)
    vine = estimate_gradients(Vine(generator, sampler, None), 60)
    standard_error = np.sqrt((single_path.var(0) + vine.var(0)) / 60)
    assert (abs(single_path.mean(0) - vine.mean(0)) < 3.5 * standard_error).all()
    assert (standard_error < 0.05 * abs(single_path.mean(0))).sum() >= 3


@pytest.fixture(scope="module")
def branches():
    """A vine batch, and arrays `[T, 3, N]` of the N trunks whose 3 branches do not terminate."""
    generator, sampler = build_cliff_rollouts(dynamics=NoisyDynamics, horizon=5)
    with use_device("CPU:0", eager=True):
        batch = Vine(generator, sampler, None, branches=3).generate_rollouts(SEED)
    rollouts = batch.rollouts
    is_complete = rollouts.alive[-1].numpy().reshape(3, -1).all(0)

    def select_complete(values):
        return values.numpy().reshape(len(values), 3, -1)[..., is_complete]

    distribution = generator.policy(tf.reshape(rollouts.observation[:-1], [-1, 2]))
    mean = tf.reshape(distribution.mean(), rollouts.action.shape)
    action_noise = select_complete((rollouts.action - mean) / distribution.stddev()[0])
    return SimpleNamespace(
        batch=batch,
        is_branch_point=np.ptp(action_noise, axis=1) > 1e-4,  # [T, N]
        # Column 1 depends only on the members' offsets and noise.
        model_noise=select_complete(rollouts.observation[..., 1]),
        advantage=select_complete(batch.advantage),
    )


def test_branches_differ_in_action_noise_of_one_step(branches):
    assert (branches.is_branch_point.sum(0) == 1).all()


def test_branch_points_cover_all_steps(branches):
    assert branches.is_branch_point.mean(1).min() > 0.15


def test_branch_point_precedes_trunk_termination(branches):
    # A branch point after the termination would leave the rollout with no advantage.
    assert branches.batch.advantage.numpy().any(0).mean() > 0.95


def test_branches_have_equal_model_noise(branches):
    assert np.ptp(branches.model_noise, axis=1).max() == 0 < branches.model_noise[-1].std()


def test_advantage_is_zero_except_at_branch_point(branches):
    assert not branches.advantage.transpose(1, 0, 2)[:, ~branches.is_branch_point].any()


def test_advantages_of_branches_sum_to_zero(branches):
    np.testing.assert_allclose(branches.advantage.sum(1), 0, atol=1e-3)
