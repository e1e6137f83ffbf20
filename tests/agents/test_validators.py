import gin
import gymnasium as gym
import numpy as np
import pytest
from builders import UNCOMPILED, build_small_agent
from known_models import NoisyDynamics, build_cliff_rollouts

from metrpo_tf.agents.validators import EnsembleJudge, MeanJudge, OneModelJudge
from metrpo_tf.device import use_device

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results():
    """The `ValidationResult` of each validator class, for the same policy, models and seed."""
    gin.clear_config()
    generator, sampler = build_cliff_rollouts(dynamics=NoisyDynamics)
    results = {}
    for cls in EnsembleJudge, OneModelJudge, MeanJudge:
        with use_device("CPU:0", eager=True):
            validator = cls(generator, sampler, None, np.random.default_rng(0))
            results[cls] = validator.score_policy(generator.policy.deployed.value())
    return results


def test_ensemble_judge_returns_one_score_per_member(results):
    assert len(set(results[EnsembleJudge].scores)) == 3


def test_one_model_judge_returns_score_of_first_member(results):
    assert results[OneModelJudge].scores.tolist() == [results[EnsembleJudge].scores[0]]


def test_mean_judge_returns_mean_score(results):
    assert results[MeanJudge].scores.tolist() == [results[EnsembleJudge].scores.mean()]


@pytest.mark.parametrize("cls", [EnsembleJudge, OneModelJudge, MeanJudge])
def test_imagined_return_is_mean_of_member_scores(results, cls):
    assert results[cls].imagined_return == results[EnsembleJudge].scores.mean()


def test_real_judge_returns_real_return_within_step_budget():
    agent = build_small_agent("EdgeCase-v0", *UNCOMPILED, "Agent.judge = @RealJudge")
    with agent.use_device():
        agent.add_episodes(agent.collector.collect_episodes(agent.data, 329))
        env = gym.wrappers.RecordEpisodeStatistics(agent.task.get_instance(0))
        agent.task._instances[0] = env
        scores = [
            agent.judge.score_policy(agent.policy.get_parameters()).scores[0] for _ in range(3)
        ]
    np.testing.assert_allclose(scores, [*np.ravel(env.return_queue), np.nan], rtol=1e-5)
    assert (agent.data.step_count, agent.data.episode_count) == (320, 30)
