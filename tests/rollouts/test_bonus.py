import numpy as np
import pytest
import tensorflow as tf
from builders import SEED, SMALL_FAST, UNCOMPILED, build_small_agent, generate_transitions

from metrpo_tf.device import use_device
from metrpo_tf.dynamics.ensemble import Ensemble
from metrpo_tf.rollouts.bonus import DisagreementBonus
from metrpo_tf.tasks.task import Task


class StateDisagreement:
    """An ensemble whose disagreement is the state's first column."""

    def compute_pair_disagreement(self, observation, action):
        return observation[:, 0]


def compute_bonus(rewards, iteration):
    bonus = DisagreementBonus(StateDisagreement(), weight=2.0, iterations=10)
    rows = generate_transitions(Task(env="Cliff-v0"), len(rewards))
    bonus.update_normalizers(rows._replace(reward=np.float32(rewards)))
    bonus.anneal_weight(iteration)
    states = tf.constant([[0.0], [0.1 * (np.e**2 - 1)], [np.nan]])
    return bonus.compute_bonus(states, states, tf.constant([1.0, 1.0, 0.0])).numpy()


@pytest.mark.parametrize(("iteration", "expected"), [(0, 6), (5, 3), (10, 0), (25, 0)])
def test_bonus_is_centred_scaled_by_the_rewards_and_annealed(iteration, expected):
    bonus = compute_bonus([97, 103], iteration)
    np.testing.assert_allclose(bonus, [-expected, expected, 0], rtol=1e-5)


def test_bonus_is_not_zero_before_the_first_reward():
    low, high, _ = compute_bonus([0, 0], iteration=0)
    assert low < 0 < high


@pytest.mark.parametrize("members", [1, 2, 5])
def test_pair_disagreement_compares_adjacent_members_on_each_row(members):
    task = Task(env="Pendulum-v1")
    ensemble, rows = Ensemble(task, members=members, hidden=(8,)), generate_transitions(task, 13)
    ensemble.initialize_weights(SEED)
    ensemble.update_normalizers(rows)
    with use_device("CPU:0", eager=True):
        disagreement = ensemble.compute_pair_disagreement(*map(tf.constant, rows[:2]))
        means = ensemble(*map(ensemble.tile_for_members, rows[:2])).numpy()
    differences = [means[i % members, i] - means[(i + 1) % members, i] for i in range(13)]
    expected = np.sqrt(np.square(differences).mean(1))
    np.testing.assert_allclose(disagreement, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("bindings", "has_bonus"),
    [([], True), (["Collector.max_noise = 0.1"], False), (["DisagreementBonus.weight = 0"], False)],
)
def test_only_unlimited_exploration_changes_the_training_rewards(bindings, has_bonus):
    settings = *SMALL_FAST, *UNCOMPILED, *bindings
    files = ["fast/default.gin"]
    agent = build_small_agent("Pendulum-v1", *settings, files=files)
    agent.train_iteration(100)
    with agent.use_device():
        rollouts = agent.imagination.generate_rollouts(agent.starts.sample(20, SEED), SEED)
        difference = agent.imagination.compute_training_rewards(rollouts) - rollouts.reward
    assert np.any(difference) == has_bonus
