"""Compares this library's TRPO step with sb3-contrib's, given the same weights and the same batch.

python benchmarks/same_step.py HalfCheetah-v5 Hopper-v5
"""

import argparse
from typing import TYPE_CHECKING
from unittest import mock

import numpy as np
import peers
import tensorflow as tf

from metrpo_tf.optimizers.advantages import Samples
from metrpo_tf.optimizers.masking import standardize
from metrpo_tf.optimizers.trpo import TRPO
from metrpo_tf.policy import Policy
from metrpo_tf.tasks.task import Task

if TYPE_CHECKING:
    from stable_baselines3.common.policies import ActorCriticPolicy

UPDATE_COUNT = 10


def flatten_parameters(policy: "ActorCriticPolicy") -> np.ndarray:
    """Returns the parameters `[P]` of an SB3 policy, in the order of `Policy.parameters`."""
    weights = [*policy.mlp_extractor.policy_net.parameters(), *policy.action_net.parameters()]
    return np.concatenate([x.detach().numpy().T.ravel() for x in (*weights, policy.log_std)])


def compute_max_step_error(env_id: str) -> float:
    """Returns the maximum relative distance between the two steps over `UPDATE_COUNT` updates."""
    peer, errors = peers.create_sb3_trpo(env_id, seed=0), []
    task, update_peer = Task(env=env_id), peer.train
    policy = Policy(task, np.random.default_rng(0), hidden=(64, 64))
    # sb3-contrib averages the KL over the action dimensions, whereas the TRPO paper sums it.
    optimizer = TRPO(
        policy,
        mock.sentinel.estimator,  # `TRPO.step` takes its samples as an argument.
        max_kl=peer.target_kl * task.action_size,
        damping=peer.cg_damping * task.action_size,
        cg_steps=peer.cg_max_steps,
    )

    def update_both_policies() -> None:
        batch, old_parameters = peer.rollout_buffer, flatten_parameters(peer.policy)
        observation, action, advantage = (
            tf.constant(x.reshape(-1, *x.shape[2:]), tf.float32)
            for x in (batch.observations, batch.actions, batch.advantages)
        )
        weight = tf.ones_like(advantage)
        policy.assign(tf.constant(old_parameters))
        optimizer.step(Samples(observation, action, standardize(advantage, weight), weight))
        update_peer()
        expected = flatten_parameters(peer.policy)
        step_length = np.linalg.norm(expected - old_parameters)
        errors.append(np.linalg.norm(policy.get_parameters() - expected) / step_length)

    with mock.patch.object(peer, "train", update_both_policies):
        peer.learn(UPDATE_COUNT * peer.n_steps * peer.n_envs)
    return float(np.max(errors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="+", help="Gymnasium ids")
    for env_id in parser.parse_args().envs:
        print(f"{env_id}: {compute_max_step_error(env_id):.1e}")


if __name__ == "__main__":
    main()
