"""Runs each example as its docstring describes, at a reduced size."""

import contextlib
import re
import runpy
import sys

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from builders import SMALL_FAST, UNCOMPILED, build_small_agent, parse_bindings
from launching import METRPO, TESTS, run_command

import metrpo_tf
from metrpo_tf.analysis.diagnose import diagnose_run
from metrpo_tf.device import use_device

pytestmark = pytest.mark.slow

EXAMPLES = TESTS.parent / "examples"
SMALL_TANK = ["Ensemble.members = 2", "Critic.hidden = (32, 32)", "SinglePath.steps = 3000"]
SMALL_OVEN = [
    "Run.offline_iterations = 1",
    "Ensemble.hidden = (8,)",
    "WarmStart.steps = 20",
    "Policy.hidden = (16,)",
    "Critic.hidden = (8,)",
    "SinglePath.steps = 400",
    "AveragingRule.updates = 1",
    "EnsembleJudge.horizon = 10",
]


@pytest.fixture(scope="module")
def tank_run(tmp_path_factory):
    """The directory of a run of `tank.gin` with `own_model.gin`, with the default `XLA_FLAGS`."""
    root = tmp_path_factory.mktemp("tank")
    flags = [f"--root_dir={root}", "--gin_file=tank.gin", "--gin_file=own_model.gin"]
    flags += ["--real_steps=1000", *(f"--gin_bindings={binding}" for binding in SMALL_TANK)]
    with contextlib.chdir(EXAMPLES):
        result = run_command(METRPO, "train", *flags, XLA_FLAGS=None)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return root


@pytest.fixture(scope="module")
def tank_policy(tank_run):
    return metrpo_tf.load_policy(tank_run)


def test_tank_return_improves(tank_run):
    metrics = pd.read_csv(tank_run / "metrics.csv")
    assert metrics.collected_return[0] < -15
    assert metrics.eval_return.iloc[-1] > -8


def test_tank_policy_pumps_only_below_setpoint(tank_policy):
    below_setpoint, above_setpoint = tank_policy.predict(np.array([[0.6, 1.8], [1.8, 0.6]]))[0]
    assert below_setpoint > 35
    assert above_setpoint < 5


def test_tank_policy_description_lists_wrappers(tank_policy):
    expected = ["gymnasium.wrappers.common.RecordEpisodeStatistics"]
    assert tank_policy.description["wrappers"] == expected


def test_gin_scope_sets_residual_block_count(tank_run):
    with np.load(tank_run / "checkpoints/3.npz") as arrays:
        prefixes = "ensemble/w", "policy/network/w"
        weight_counts = [sum(name.startswith(prefix) for name in arrays) for prefix in prefixes]
    assert weight_counts == [12, 8]  # Two residual blocks, and one.


def test_diagnose_loads_custom_model(tank_run, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    with use_device("CPU:0", eager=True):
        diagnose_run(tank_run)
    assert re.search(r"iteration 2\b.* 250 ", capsys.readouterr().out)


@pytest.fixture(scope="module")
def ppo_iteration():
    """One iteration with `own_optimizer.gin`: (agent, initial parameters, metrics)."""
    files = ["fast/pendulum.gin", EXAMPLES / "own_optimizer.gin"]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(EXAMPLES)
        agent = build_small_agent("Pendulum-v1", *SMALL_FAST, *UNCOMPILED, files=files)
    initial_parameters = agent.policy.get_parameters()
    return agent, initial_parameters, agent.train_iteration(100)[1]


def test_custom_optimizer_improves_surrogate_objective(ppo_iteration):
    agent, initial_parameters, metrics = ppo_iteration
    assert metrics["gain"] > 0
    assert np.any(agent.policy.get_parameters() != initial_parameters)


def test_custom_optimizer_state_is_checkpointed(ppo_iteration):
    adam_step_count, *_ = ppo_iteration[0].state()["optimizer"]["adam"]
    assert adam_step_count == 5


def test_from_python_prints_action_of_trained_policy(monkeypatch, capsys):
    learner_class = metrpo_tf.Learner
    overrides = parse_bindings([*UNCOMPILED, "SinglePath.steps = 300", "Run.eval_episodes = 1"])

    def create_small_learner(env, preset, settings):
        return learner_class(env, preset, settings=settings | overrides)

    monkeypatch.setattr(metrpo_tf, "Learner", create_small_learner)
    monkeypatch.setattr(sys, "argv", ["from_python.py", "600"])
    learner = runpy.run_path(str(EXAMPLES / "from_python.py"))["learner"]

    assert learner.metrics().real_steps.tolist() == [600]
    observation, _ = gym.make("Pendulum-v1").reset(seed=0)
    (expected,), _ = learner.policy().predict(observation)
    assert capsys.readouterr().out.endswith(f" {expected:.3f}.\n")


@pytest.fixture(scope="module")
def oven_run(tmp_path_factory):
    """The run directory and the stdout of `oven_loop.py`, on the log that `oven.py` writes."""
    directory = tmp_path_factory.mktemp("oven")
    root, log, overlay = (directory / name for name in ("run", "oven.csv", "small.gin"))
    overlay.write_text("\n".join(SMALL_OVEN))
    with contextlib.chdir(EXAMPLES):
        assert run_command(sys.executable, "oven.py", log).returncode == 0
        pd.read_csv(log)[:3000].to_csv(log, index=False)
        result = run_command(sys.executable, "oven_loop.py", root, log, overlay)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return root, result.stdout


def test_oven_loop_counts_real_steps(oven_run):
    assert pd.read_csv(oven_run[0] / "metrics.csv").real_steps.iloc[-1] == 3000


def test_oven_policy_tracks_setpoint(oven_run):
    rewards = [float(x.split()[-1]) for x in oven_run[1].splitlines() if "Mean reward" in x]
    assert len(rewards) == 3
    assert min(rewards) > -6  # Constant half power has a mean reward of about -15.
