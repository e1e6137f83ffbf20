"""Resuming a run, and warm-starting a new run from it."""

import contextlib
import io
import json
import shutil
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from builders import UNCOMPILED
from launching import (
    BINDINGS,
    ENV,
    EPISODE_FILES,
    FAULT_ENV,
    assert_same_run,
    load_agent,
    read_files,
)
from systems import EdgeCaseEnv

from metrpo_tf.collection.driver import EnvironmentFailure
from metrpo_tf.errors import UserError
from metrpo_tf.storage.migrations import UnsupportedFormat
from metrpo_tf.storage.run_directory import CorruptRun
from metrpo_tf.training.command import train
from metrpo_tf.training.evaluation import evaluate
from metrpo_tf.training.resume import ConfigurationChanged

pytestmark = pytest.mark.slow


def assert_resume_rejected(root, error_type, pattern=None, **arguments):
    original_files = read_files(root)
    with pytest.raises(error_type, match=pattern):
        train(root, **arguments)
    assert read_files(root) == original_files


def read_episode_mtimes(root):
    return {path: path.stat().st_mtime_ns for path in root.glob(EPISODE_FILES)}


def delete_checkpoints(root):
    for path in root.glob("checkpoints/*.npz"):
        path.unlink()


@pytest.fixture(scope="module")
def recovered_run(completed_run, tmp_path_factory):
    """A compiled run that was resumed with a truncated last checkpoint and temporary files."""
    root = shutil.copytree(completed_run[0], tmp_path_factory.mktemp("recovered") / "run")
    checkpoint_path = root / "checkpoints/3.npz"
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:5000])
    names = [f"{path}/.metrpo-tmp-1.npz" for path in (".", "checkpoints", "checkpoints/rollback")]
    for name in *names, "policy/.metrpo-tmp-3/file":
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(b"partial")
    episode_mtimes = read_episode_mtimes(root)
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        assert train(root) == root / "policy/3"
    return SimpleNamespace(root=root, episode_mtimes=episode_mtimes, stderr=stderr.getvalue())


def test_resume_recomputes_corrupt_checkpoint_exactly(recovered_run, completed_run):
    assert_same_run(recovered_run.root, completed_run[0], 3)


def test_resume_warns_about_corrupt_checkpoint(recovered_run):
    assert str(recovered_run.root / "checkpoints/3.npz") in recovered_run.stderr


def test_resume_does_not_collect_stored_episodes_again(recovered_run):
    assert read_episode_mtimes(recovered_run.root) == recovered_run.episode_mtimes


def test_resume_removes_temporary_files(recovered_run):
    assert not list(recovered_run.root.rglob(".metrpo-tmp-*"))


def test_resume_rejects_run_without_episodes(run_copy):
    shutil.rmtree(run_copy / "checkpoints/episodes")
    shutil.rmtree(run_copy / "policy/3")
    assert_resume_rejected(run_copy, CorruptRun, "iteration 2")


def test_resume_rejects_run_without_checkpoints(run_copy):
    delete_checkpoints(run_copy)
    assert_resume_rejected(run_copy, CorruptRun, "iteration 3")


def test_run_without_checkpoints_can_be_evaluated(run_copy):
    delete_checkpoints(run_copy)
    assert len(evaluate(run_copy, 1)) == 1


def test_run_retrains_exactly_from_stored_episodes(tmp_path):
    train(tmp_path / "original", [], [*BINDINGS, *UNCOMPILED], ENV, real_steps=400)
    root = shutil.copytree(tmp_path / "original", tmp_path / "retrained")
    delete_checkpoints(root)
    shutil.rmtree(root / "policy")
    train(root)
    assert_same_run(root, tmp_path / "original", 2)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"gin_bindings": BINDINGS, "env": ENV, "seed": 4}, r"Agent\.seed: stored 3, current 4"),
        ({"gin_bindings": ["TRPO.cg_steps = 9"]}, r"TRPO\.cg_steps: stored 10, current 9"),
        ({"gin_bindings": ["KL = 0.1"]}, r"TRPO\.max_kl: stored 0\.01, current 0\.1"),
        ({"real_steps": 700}, r"Run\.real_steps: stored 750, current 700"),
    ],
    ids=["flag", "binding", "macro", "smaller_budget"],
)
def test_resume_rejects_changed_setting(run_copy, arguments, pattern):
    assert_resume_rejected(run_copy, ConfigurationChanged, pattern, **arguments)


def test_resume_rejects_complete_gin_file_that_omits_setting(run_copy, tmp_path):
    path = tmp_path / "no_seed.gin"
    path.write_text((run_copy / "config.gin").read_text().replace("Agent.seed = 3", ""))
    pattern = r"Agent\.seed: stored 3, current 0"
    assert_resume_rejected(run_copy, ConfigurationChanged, pattern, gin_files=[path])


def test_resume_rejects_edited_config_file(run_copy):
    path = run_copy / "config.gin"
    text = path.read_text().replace("cg_steps = 10", "cg_steps = 8").replace("= 750", "= 749")
    path.write_text(text)
    pattern = r"TRPO\.cg_steps: stored 10, current 8\s+Run\.real_steps: stored 750, current 749"
    assert_resume_rejected(run_copy, ConfigurationChanged, pattern)


def test_resume_rejects_changed_time_limit(run_copy, monkeypatch):
    monkeypatch.setattr(gym.spec("EdgeCase-v0"), "max_episode_steps", 11)
    assert_resume_rejected(run_copy, ConfigurationChanged, "time_limit: stored 10, current 11")


@pytest.fixture
def changed_action_space(monkeypatch):
    monkeypatch.setattr(EdgeCaseEnv, "action_space", gym.spaces.Box(-5, 5, (2,)))


def test_resume_rejects_changed_action_space(run_copy, changed_action_space):
    pattern = r"action_space: stored Box\(\[-0\.1.*, current Box\(-5\.0"
    assert_resume_rejected(run_copy, ConfigurationChanged, pattern)


def test_evaluate_rejects_changed_action_space(run_copy, changed_action_space):
    with pytest.raises(ConfigurationChanged, match="action_space"):
        evaluate(run_copy)


def test_resume_accepts_changed_mutable_settings(run_copy, tmp_path):
    (overlay := tmp_path / "no_evaluation.gin").write_text("N = 0\nRun.eval_episodes = %N")
    # The list equals the stored tuple `(8,)`.
    bindings = ["Agent.device = 'CPU:1'", "Run.keep_policies = 2", "Policy.hidden = [8]"]
    assert train(run_copy, [overlay], bindings) == run_copy / "policy/3"
    assert "keep_policies = 2" in (run_copy / "config.gin").read_text()


def test_incomplete_run_is_not_overwritten(run_copy):
    (run_copy / "config.gin").unlink()
    assert_resume_rejected(run_copy, CorruptRun, "config.gin", gin_bindings=BINDINGS, env=ENV)


@pytest.mark.parametrize("open_run", [train, evaluate])
def test_newer_format_is_rejected_before_parsing_config(run_copy, open_run):
    (run_copy / "checkpoints/run.json").write_text(json.dumps({"format": 99}))
    (run_copy / "config.gin").write_text("Future.setting = 1")
    original_files = read_files(run_copy)
    with pytest.raises(UnsupportedFormat, match="format 99"):
        open_run(run_copy)
    assert read_files(run_copy) == original_files


@pytest.mark.parametrize(
    ("bindings", "real_steps", "error_type", "pattern"),
    [
        ([], None, UserError, "--real_steps.*750"),
        (["Policy.hidden = (9,)"], 800, ConfigurationChanged, "The policy "),
        (["Task.columns = [1, 0]"], 800, ConfigurationChanged, r"columns: .*\[0, 1\].*\[1, 0\]"),
    ],
    ids=["exhausted_budget", "policy_shape", "columns"],
)
def test_warm_start_rejects_incompatible_settings(
    completed_run, tmp_path, bindings, real_steps, error_type, pattern
):
    with pytest.raises(error_type, match=pattern):
        train(tmp_path / "new", [], bindings, real_steps=real_steps, start_from=completed_run[0])
    assert not (tmp_path / "new").exists()


def test_warm_start_rejects_changed_action_space(run_copy, tmp_path, changed_action_space):
    with pytest.raises(ConfigurationChanged, match="action_space"):
        train(tmp_path / "new", start_from=run_copy, real_steps=1000)


def test_warm_start_rejects_source_without_episodes(run_copy, tmp_path):
    shutil.rmtree(run_copy / "checkpoints/episodes")
    with pytest.raises(CorruptRun, match="start_from"):
        train(tmp_path / "new", start_from=run_copy, real_steps=1000)


@pytest.fixture(scope="module")
def warm_started_run(completed_run, tmp_path_factory):
    """A run of one iteration that started from a copy of `completed_run`, which is then deleted."""
    directory = tmp_path_factory.mktemp("warm_start")
    source, root = shutil.copytree(completed_run[0], directory / "source"), directory / "new"
    bindings = [*UNCOMPILED, "KL = 0.02", "SinglePath.steps = 1000"]
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        train(root, [], bindings, real_steps=800, start_from=source)
    source_files = read_files(source)
    shutil.rmtree(source)
    return SimpleNamespace(root=root, source_files=source_files, stderr=stderr.getvalue())


def test_warm_start_does_not_modify_source(warm_started_run, completed_run):
    assert warm_started_run.source_files == read_files(completed_run[0])


def test_warm_start_warns_about_reinitialized_component(warm_started_run):
    assert "estimator" in warm_started_run.stderr


def test_warm_start_counts_source_steps(warm_started_run):
    assert pd.read_csv(warm_started_run.root / "metrics.csv").real_steps.tolist() == [800]


def test_warm_started_run_resumes_without_source(warm_started_run):
    assert train(warm_started_run.root) == warm_started_run.root / "policy/4"


def test_warm_start_copies_source_state(warm_started_run, completed_run, tmp_path):
    root = shutil.copytree(warm_started_run.root, tmp_path / "copy")
    (root / "checkpoints/4.npz").unlink()
    agent, source = load_agent(root), load_agent(completed_run[0])
    np.testing.assert_array_equal(agent.policy.deployed, source.policy.deployed)
    np.testing.assert_array_equal(agent.ensemble.weights[0], source.ensemble.weights[0])
    np.testing.assert_array_equal(agent.data.training.rows.table, source.data.training.rows.table)


def test_resume_does_not_copy_source_episodes_again(tmp_path, inject_fault):
    def train_until_failure(root, **arguments):
        inject_fault("fail 25")
        with pytest.raises(EnvironmentFailure):
            train(root, **arguments)

    source, root = tmp_path / "source", tmp_path / "new"
    train_until_failure(source, gin_bindings=[*BINDINGS, *UNCOMPILED], env=FAULT_ENV)
    train_until_failure(root, start_from=source, seed=9)
    train_until_failure(source)  # The runs now have different episodes at the same indices.
    original_files = read_files(root, EPISODE_FILES)
    train_until_failure(root)
    assert len(original_files) == 20
    assert original_files.items() < read_files(root, EPISODE_FILES).items()
