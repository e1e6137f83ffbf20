import gin
import numpy as np
import pytest
import tensorflow as tf
from builders import build_random_policy, generate_transitions

from metrpo_tf.collection.collector import Collector
from metrpo_tf.collection.deployment import Deployment
from metrpo_tf.data.dataset import Dataset
from metrpo_tf.data.transitions import Episode, count_steps
from metrpo_tf.tasks.task import Task


def create_constant_parameters(bias):
    """Returns parameters whose mean action is `bias`. On Cliff, a lower one has a lower return."""
    return tf.constant([0.0, 0.0, bias, 0.0])


class TrialHarness:
    """Collects 100 steps at a time with `Trials.every = 200`. It starts after one collection."""

    def __init__(self, env="Cliff-v0", after=0):
        gin.parse_config(f"Trials.every = 200\nTrials.after = {after}")
        task, self.policy = Task(env=env), build_random_policy(env, hidden=())
        self.data, self.collector = Dataset(task), Collector(task, self.policy, 0, steps=100)
        self.policy.deployed.assign(create_constant_parameters(0.0))
        self.collect_episodes()

    @property
    def deployed_bias(self):
        return float(self.policy.deployed[2])

    def collect_episodes(self):
        """Adds one collection to the dataset, and returns its first episode."""
        self.data.add_episodes(episodes := self.collector.collect_episodes(self.data, 100))
        assert count_steps(episodes) == 100
        return episodes[0]

    def propose_bias(self, bias):
        self.collector.deployment.propose(create_constant_parameters(bias))

    def run_trial(self, bias):
        """Proposes `bias`, collects up to the next multiple of 200 steps, and returns the trial."""
        self.propose_bias(bias)
        episode = self.collect_episodes()
        return self.collect_episodes() if self.data.step_count % 200 else episode


def is_deterministic(episode):
    return len(np.unique(episode.action)) == 1


def test_candidate_is_deployed_only_after_its_trial():
    harness = TrialHarness()
    harness.propose_bias(-0.5)
    assert harness.deployed_bias == 0
    assert set(harness.collect_episodes().action.ravel()) == {2}
    assert harness.deployed_bias == -0.5


def test_no_trial_runs_between_multiples_of_the_interval():
    harness = TrialHarness()
    harness.collect_episodes()
    harness.propose_bias(-0.5)
    assert not is_deterministic(harness.collect_episodes())
    assert harness.deployed_bias == 0


def test_trials_share_one_initial_state():
    harness = TrialHarness()
    first, second = harness.run_trial(-0.5), harness.run_trial(-1.0)
    np.testing.assert_array_equal(second.observation[0], first.observation[0])


def test_much_worse_candidate_is_rejected():
    harness = TrialHarness()
    reference, trial = harness.run_trial(-0.5), harness.run_trial(-1.0)
    assert trial.reward.sum() < reference.reward.sum() - 1
    assert harness.deployed_bias == -0.5


def test_rejected_candidate_gets_no_second_trial():
    harness = TrialHarness()
    harness.run_trial(-0.5)
    harness.run_trial(-1.0)
    harness.collect_episodes()
    assert not is_deterministic(harness.collect_episodes())


def test_slightly_worse_candidate_is_deployed():
    harness, bias = TrialHarness(), -0.5 - 2**-12
    reference, trial = harness.run_trial(-0.5), harness.run_trial(bias)
    assert trial.reward.sum() < reference.reward.sum()
    assert harness.deployed_bias == bias


def test_successive_drops_do_not_compound():
    harness = TrialHarness()
    harness.collect_episodes()
    for bias, real_return in [(-0.25, 100), (-0.5, 92), (-0.75, 85)]:
        harness.propose_bias(bias)
        harness.collector.deployment.finish_trial(real_return)
    assert harness.deployed_bias == -0.5


def test_worse_candidate_is_deployed_after_reference_return_is_reset():
    harness = TrialHarness()
    harness.run_trial(-0.5)
    harness.collector.deployment.reset_reference_return()
    harness.run_trial(-1.0)
    assert harness.deployed_bias == -1


@pytest.mark.parametrize(
    ("env", "after"),
    [("Cliff-v0", 101), ("LinearQuadratic-v0", 0)],
    ids=["too_few_steps", "no_terminal_states"],
)
def test_candidate_is_deployed_at_once_before_trials_begin(env, after):
    harness = TrialHarness(env, after)
    harness.propose_bias(-0.5)
    assert harness.deployed_bias == -0.5


def test_interrupted_trial_does_not_deploy_candidate():
    harness = TrialHarness()
    harness.propose_bias(-0.5)
    (episode,) = harness.collector.collect_evaluation_episodes(1)
    partial = Episode._make(field[:2] for field in episode)
    partial.interrupted = True
    harness.collector.collect_episodes(harness.data, 100, {harness.data.episode_count: partial})
    assert harness.deployed_bias == 0


def test_normalizer_update_preserves_actions_of_pending_candidate():
    task, policy = Task(env="Cliff-v0"), build_random_policy("Cliff-v0", normalize_inputs=True)
    deployment, data = Deployment(policy, every=1, after=0), Dataset(task)
    data.terminal_states.add(np.zeros((1, 2), np.float32))
    rows = generate_transitions(task, 50)
    expected = policy.compute_mean(rows.observation, policy.deployed)
    deployment.deploy(tf.zeros_like(policy.deployed))
    deployment.enable_trials(data)
    deployment.propose(policy.get_parameters())
    policy.update_normalizers(rows._replace(observation=3 * rows.observation + 5))
    actual = policy.compute_mean(rows.observation, deployment.get_due_candidate(0, 1))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
