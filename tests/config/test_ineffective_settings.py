"""Warnings about settings that have no effect."""

import keras
import numpy as np
import pytest
from builders import (
    SMALL_FAST,
    UNCOMPILED,
    build_random_policy,
    build_small_agent,
    generate_transitions,
)
from plants import COLUMNS

from metrpo_tf.config import parsing
from metrpo_tf.config.ineffective_settings import describe_ineffective, find_ineffective_settings
from metrpo_tf.tasks.task import Task
from metrpo_tf.training.run_settings import RunSettings

ENV = "Task.env = 'EdgeCase-v0'"


@pytest.mark.parametrize(
    ("bindings", "expected"),
    [
        ([ENV, "SinglePath.warm_up = 5", "Trials.after = 5", "Task.horizon = 500"], []),
        ([ENV, "D = 1.0", "SinglePath.discount = %D"], ["SinglePath.warm_up"]),
        ([ENV, "Policy.normalize_inputs = False"], ["Dataset.mute_spikes"]),
        ([ENV, "SinglePath.rollouts = 5", "SinglePath.steps = 9"], ["SinglePath.steps"]),
        (
            [ENV, "Task.horizon = 11", "Task.arguments = {'max_episode_steps': 10}"],
            ["Task.horizon"],
        ),
        ([ENV, "Logs.decimal = ','", "Run.offline_iterations = 20"], ["Logs.decimal"]),
        (
            [ENV, "DisagreementBonus.weight = 1", "Collector.max_noise = 0.1"],
            ["DisagreementBonus.weight"],
        ),
        ([ENV, "EarlyReset.steps = None", "EarlyReset.margin = 1.0"], ["EarlyReset.margin"]),
        ([ENV, "SinglePath.pathwise = 0.5", "Agent.optimizer = @VPG"], ["SinglePath.pathwise"]),
        ([*COLUMNS[:3], "Run.eval_every = 2"], ["Run.eval_every"]),
        ([ENV, "Run.agent = @ModelFree", "Agent.judge = @MeanJudge"], ["Agent.judge"]),
    ],
)
def test_ineffective_setting_is_reported(bindings, expected):
    parsing.configure(["fast/default.gin"], SMALL_FAST)
    user_settings = parsing.configure([], bindings)
    agent = RunSettings().create_builder().build_agent(Task())
    reasons = find_ineffective_settings(agent, external_collection=False)
    warnings = describe_ineffective(user_settings, reasons)
    assert [warning.split()[0] for warning in warnings] == expected


def test_real_validator_uses_ensemble_before_first_real_step():
    agent = build_small_agent("EdgeCase-v0", *UNCOMPILED, "Agent.judge = @RealJudge")
    agent.add_episodes([generate_transitions(agent.task, 10)])
    with agent.use_device():
        scores = agent.judge.score_policy(agent.policy.get_parameters()).scores
    assert scores.shape == (5,)
    assert np.isfinite(scores).all()


def test_policy_network_regularizer_is_reported(capsys):
    def build_network(inputs, outputs):
        return keras.layers.Dense(outputs, kernel_regularizer="l2")

    build_random_policy("EdgeCase-v0", network=build_network)
    assert "Policy.network" in capsys.readouterr().err
