"""Whole agents with the overlays in `gin/variants/`."""

import shutil
from types import SimpleNamespace

import gin
import numpy as np
import pandas as pd
import pytest
from builders import SMALL, SMALL_FAST, UNCOMPILED, build_small_agent, compute_mean_return
from launching import assert_same_run
from systems import FaultInjectionEnv, compute_riccati_return

from metrpo_tf.config import parsing
from metrpo_tf.protocols import ValidationResult
from metrpo_tf.tasks.task import Task
from metrpo_tf.training.command import train
from metrpo_tf.training.run_settings import RunSettings

SMALL_PAPER = [*SMALL, "StoppingRule.max_updates = 100"]
SMALL_MODEL_FREE = ["Collector.steps = 600", "Policy.hidden = (16,)", "Critic.steps = 40"]


def get_gin_files(family, variant):
    return [f"{family}/default.gin", f"variants/{variant}.gin"]


def parse_preset(preset):
    gin.clear_config()
    parsing.configure([preset])
    return parsing.parse_settings(gin.config_str())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "variant", "bindings", "iteration_count"),
    [
        pytest.param("paper", "vanilla", SMALL_PAPER, 3, id="vanilla"),
        pytest.param("paper", "vine", SMALL_PAPER, 3, id="vine"),
        pytest.param("paper", "model_free", SMALL_MODEL_FREE, 40, id="model_free"),
        pytest.param("fast", "vpg", SMALL_FAST, 4, id="vpg"),
        pytest.param("fast", "likelihood_ratio", SMALL_FAST, 4, id="likelihood_ratio"),
    ],
)
def test_return_approaches_riccati_optimum(family, variant, bindings, iteration_count):
    parsing.configure(get_gin_files(family, variant), bindings)
    agent = RunSettings().create_builder().build_agent(Task(env="LinearQuadratic-v0", copies=30))
    for _ in range(iteration_count):
        agent.train_iteration(10**6)
    episodes = agent.evaluate_policy(50)
    optimum = compute_riccati_return(np.stack([episode.observation[0] for episode in episodes]), 20)
    assert 1.2 * optimum < compute_mean_return(episodes) <= optimum


@pytest.fixture(scope="module", params=["bptt", "model_free", "judge_real"])
def variant_run(request, tmp_path_factory):
    """An uninterrupted run of 325 steps: (variant, root directory, environment step count)."""
    gin.clear_config()
    root, files = tmp_path_factory.mktemp(request.param), get_gin_files("paper", request.param)
    bindings = [*SMALL, *UNCOMPILED, "Run.eval_episodes = 0", "StoppingRule.check_every = 1"]
    FaultInjectionEnv.steps = 0
    train(root, files, [*bindings, "Collector.steps = 100"], "FaultInjection-v0", 0, 325)
    return request.param, root, FaultInjectionEnv.steps


@pytest.mark.slow
def test_real_steps_counts_every_environment_step(variant_run):
    variant, root, env_step_count = variant_run
    real_steps = pd.read_csv(root / "metrics.csv").real_steps.tolist()
    assert env_step_count == real_steps[-1] == 325
    # RealJudge runs the incumbent and one candidate for 10 steps each, if the budget allows.
    assert real_steps[:2] == ([120, 240] if variant == "judge_real" else [100, 200])


@pytest.mark.slow
def test_resumed_run_equals_uninterrupted_run(variant_run, tmp_path, inject_fault):
    _, root, _ = variant_run
    iteration_count = len(pd.read_csv(root / "metrics.csv"))
    resumed_root = shutil.copytree(root, tmp_path / "resumed")
    (resumed_root / f"checkpoints/{iteration_count}.npz").unlink()
    inject_fault("none 0")
    train(resumed_root)
    # The last collection is on disk, and it left no step budget for RealJudge.
    assert FaultInjectionEnv.steps == 0
    assert_same_run(resumed_root, root, iteration_count)


def test_judge_none_keeps_every_update():
    agent = build_small_agent(
        "Cliff-v0", "Ensemble.hidden = ()", files=get_gin_files("paper", "judge_none")
    )
    scores = iter(range(0, -100, -1))  # Each candidate is worse than the one before.
    validator = SimpleNamespace(
        score_policy=lambda _: ValidationResult(np.full(5, next(scores)), 0)
    )
    *_, metrics = agent.stopping_rule.run_updates(0, dict, validator)
    assert metrics["updates"] == metrics["kept_updates"] == 50


def test_paper_default_overrides_only_environment_specific_settings():
    default, hopper = parse_preset("paper/default.gin"), parse_preset("paper/hopper.gin")
    assert dict(default.items() - hopper.items()) == {
        "Ensemble.std_floor": "0.0",
        "Ensemble.normalize_loss": "True",
        "ResetStarts.fresh_resets": "0",
    }
