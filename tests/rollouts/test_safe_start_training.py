"""Complete runs that start from logs."""

import contextlib
import io
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from builders import SMALL_FAST, UNCOMPILED, build_small_agent
from launching import METRPO, load_agent, run_command
from plants import SMALL_PLANT, compute_control_action, generate_log, step_plant

from metrpo_tf import Learner, UserError, load_policy
from metrpo_tf.agents import behavior_cloning, model_errors
from metrpo_tf.data.transitions import concatenate_steps
from metrpo_tf.storage.run_directory import RunDirectory
from metrpo_tf.training.command import train
from metrpo_tf.training.evaluation import evaluate
from metrpo_tf.training.failure_causes import find_failure_causes

pytestmark = pytest.mark.slow

PRESETS = ["fast/default.gin"]


@pytest.fixture(scope="module")
def offline_run(tmp_path_factory):
    """The directory and the result of `metrpo train --logs`. The log file is then deleted."""
    directory = tmp_path_factory.mktemp("offline")
    log_path, root = directory / "log.csv", directory / "run"
    generate_log(2000).to_csv(log_path, index=False)
    # Collector settings have no effect without an environment, and would cause a warning.
    bindings = [x for x in (*SMALL_PLANT, "Run.offline_iterations = 7") if "Collector" not in x]
    flags = [f"--root_dir={root}", f"--logs={log_path}", f"--gin_file={PRESETS[0]}"]
    result = run_command(METRPO, "train", *flags, *(f"--gin_bindings={x}" for x in bindings))
    log_path.unlink()
    return SimpleNamespace(root=root, result=result)


@pytest.fixture
def offline_run_copy(offline_run, tmp_path):
    return shutil.copytree(offline_run.root, tmp_path / "copy")


def compute_mean_reward(select_action):
    level, rewards = 0.0, []
    for target in np.repeat([0.7, -0.3, 0.1, -0.8], 20):
        level = step_plant(level, select_action(np.array([target, level])))
        rewards.append(-abs(level - target))
    return np.mean(rewards)


def find_action_warnings(root):
    """The run's failure causes that name both action columns."""
    causes = find_failure_causes(load_agent(root), RunDirectory(root), 0)
    return [cause for cause in causes if "valve" in cause and "heater" in cause]


def test_offline_command_succeeds_with_empty_stderr(offline_run):
    assert (offline_run.result.returncode, offline_run.result.stderr) == (0, "")


def test_logs_with_dither_are_not_reported(offline_run):
    assert find_action_warnings(offline_run.root) == []


def test_offline_command_prints_only_imagined_return(offline_run):
    assert "Imagined return: " in offline_run.result.stdout
    assert "Return: " not in offline_run.result.stdout


def test_offline_metrics_count_only_logged_steps(offline_run):
    table = pd.read_csv(offline_run.root / "metrics.csv")
    assert table.iteration.tolist() == [*range(1, 8)]
    assert table.eval_return.isna().all()
    assert {*table.real_steps} == {*table.eval_steps} == {0}
    assert {*table.logged_steps} == {1999}


def test_offline_policy_keeps_action_column_order(offline_run):
    assert load_policy(offline_run.root).description["action"]["columns"] == ["valve", "heater"]


def test_offline_policy_outperforms_logged_controller(offline_run):
    policy = load_policy(offline_run.root)
    controller_reward = compute_mean_reward(lambda x: compute_control_action(*x))
    # Rewards are negative, so the policy's tracking error is below 40% of the controller's.
    assert compute_mean_reward(lambda x: policy.predict(x)[0]) > 0.4 * controller_reward


def test_offline_run_resumes_without_log_file(offline_run_copy):
    assert train(offline_run_copy) == offline_run_copy / "policy/7"
    assert len(pd.read_csv(offline_run_copy / "metrics.csv")) == 7


def test_evaluate_rejects_run_without_environment(offline_run):
    with pytest.raises(UserError, match="environment"):
        evaluate(offline_run.root)


def test_start_from_rejects_run_with_no_remaining_iterations(offline_run, tmp_path):
    with pytest.raises(UserError, match="Run.offline_iterations"):
        train(tmp_path / "next", start_from=offline_run.root)


def test_diagnosed_model_return_matches_logged_return(offline_run_copy, monkeypatch, capsys):
    compute_returns, results = model_errors.compute_controller_returns, []

    def record_returns(*arguments):
        results.append(compute_returns(*arguments))
        return results[-1]

    monkeypatch.setattr(model_errors, "compute_controller_returns", record_returns)
    Learner(root_dir=offline_run_copy).diagnose()
    logged_return, model_return = (returns.mean() for returns in results[0])
    assert model_return == pytest.approx(logged_return, rel=0.1)
    output = capsys.readouterr().out
    assert f"{logged_return:.4g}" in output
    assert f"{model_return:.4g}" in output


@pytest.fixture(scope="module")
def run_without_dither(tmp_path_factory):
    directory, table = tmp_path_factory.mktemp("deterministic"), generate_log(2000, dither=0)
    table.to_csv(directory / "log.csv", index=False)
    bindings = [*SMALL_PLANT, "Run.offline_iterations = 8"]
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        train(directory / "run", PRESETS, bindings, logs=directory / "log.csv")
    return SimpleNamespace(table=table, root=directory / "run", stdout=stdout.getvalue())


def test_logs_without_dither_are_reported(run_without_dither):
    (warning,) = find_action_warnings(run_without_dither.root)
    assert warning in " ".join(run_without_dither.stdout.split())


def test_policy_stays_near_controller_without_dither(run_without_dither):
    table, policy = run_without_dither.table, load_policy(run_without_dither.root)
    actions, _ = policy.predict(table[["target", "level"]].to_numpy())
    assert (abs(actions - table[["valve", "heater"]]) / [1, 900]).to_numpy().mean() < 0.03


def train_from_environment_logs(directory, action_bounds):
    """Trains on 300 logged steps of LinearQuadratic-v0, and then on 200 real steps."""
    agent = build_small_agent("LinearQuadratic-v0")
    rows = concatenate_steps(agent.collector.collect_episodes(agent.data, 300))
    columns = dict(zip("xvu", np.hstack([rows.observation, rows.action]).T, strict=True))
    np.savez(log_path := directory / "log.npz", **columns, episode=np.arange(300) // 20)
    bindings = [*SMALL_FAST, *UNCOMPILED, "Run.offline_iterations = 2"]
    bindings += ["Columns.observations = ['x', 'v']", "Columns.episode = 'episode'"]
    bindings += [f"Columns.actions = {{'u': {action_bounds}}}"]
    train(directory / "run", PRESETS, bindings, "LinearQuadratic-v0", real_steps=200, logs=log_path)


def test_action_bounds_must_match_environment(tmp_path):
    with pytest.raises(UserError, match=r"'u'.*\(-1, 1\).*\(-4, 4\)"):
        train_from_environment_logs(tmp_path, (-1, 1))


def test_training_continues_online_after_offline_iterations(tmp_path, monkeypatch):
    monkeypatch.setattr(behavior_cloning, "_CLONING_STEP_RANGE", (5, 5))  # Eager steps are slow.
    train_from_environment_logs(tmp_path, (-4, 4))
    table = pd.read_csv(tmp_path / "run/metrics.csv")
    assert table.real_steps.tolist() == [0, 0, 100, 200]
    assert {*table.logged_steps} == {285}
    assert np.isfinite(table.eval_return.iloc[-1])
