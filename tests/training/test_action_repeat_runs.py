"""A Control Suite run with `Task.action_repeat`, and the commands that use it afterwards."""

import json
import shutil

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
from builders import SMALL_FAST, UNCOMPILED
from launching import TESTS, copy_stored_run, load_agent

from metrpo_tf import ControlLoop, Learner, load_policy
from metrpo_tf.analysis.log_inspection import inspect_logs
from metrpo_tf.errors import UserError
from metrpo_tf.randomness import Stream, create_generator, draw_integer_seed
from metrpo_tf.serving.exporter import export_policy
from metrpo_tf.storage.policy_versions import DESCRIPTION_PATH
from metrpo_tf.storage.run_directory import RunDirectory
from metrpo_tf.training import resume
from metrpo_tf.training.command import train
from metrpo_tf.training.evaluation import evaluate
from metrpo_tf.training.resume import ConfigurationChanged

pytestmark = pytest.mark.slow

ENV = "dm_control/fish-swim-v0"  # Its observation is a `Dict` of float64, with a scalar entry.
REPEAT_BINDING = "Task.action_repeat = 2"


@pytest.fixture(scope="module")
def run_root(tmp_path_factory):
    """A run that names no preset."""
    root = tmp_path_factory.mktemp("repeat")
    bindings = [*SMALL_FAST, *UNCOMPILED, REPEAT_BINDING, "Task.horizon = 4", "Task.copies = 2"]
    train(root, gin_bindings=bindings, env=ENV, real_steps=20)
    return root


def test_run_without_preset_gets_fast_default(run_root):
    assert "Collector.first_horizon = 200" in (run_root / "config.gin").read_text()


def test_evaluation_equals_client_loop_on_export(run_root, tmp_path):
    policy = load_policy(export_policy(run_root, tmp_path))
    assert (policy.action_repeat, policy.description["real_steps"]) == (2, 20)
    env, rewards = gym.make(ENV), []
    seed = draw_integer_seed(create_generator(0, Stream.STANDALONE_EVALUATION, 0))
    observation, _ = env.reset(seed=seed)
    for _ in range(4):
        action, _ = policy.predict(observation)
        for _ in range(policy.action_repeat):
            observation, reward, *_ = env.step(action)
            rewards.append(reward)
    assert Learner(root_dir=run_root).evaluate(1) == pytest.approx([np.sum(rewards)], rel=1e-5)


def test_video_plays_in_real_time(run_root, tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {})  # No display, and `prepare_video` sets variables.
    try:
        evaluate(run_root, 1, video=tmp_path / "video.mp4")
    except UserError as error:
        if "apt install" not in error.message:
            raise
        pytest.skip("EGL is not installed.")
    metadata, *frames = imageio_ffmpeg.read_frames(str(tmp_path / "video.mp4"))
    assert (len(frames), metadata["fps"]) == (4, 1 / (2 * 0.04))


def test_export_rejects_different_repeat(run_root, tmp_path):
    path = export_policy(run_root, tmp_path) / DESCRIPTION_PATH
    description = json.loads(path.read_text())
    del description["action_repeat"]  # As in an export by an earlier release.
    path.write_text(json.dumps(description))
    with pytest.raises(UserError, match="action_repeat 2 instead of 1"):
        export_policy(run_root, tmp_path)


def test_resume_and_warm_start_reject_different_repeat(run_root, tmp_path):
    for root, start_from in (run_root, None), (tmp_path, run_root):
        with pytest.raises(ConfigurationChanged, match="action_repeat: stored 2, current 1"):
            train(root, gin_bindings=["Task.action_repeat = 1"], start_from=start_from)


def test_evaluate_rejects_edited_repeat(run_root, tmp_path):
    path = shutil.copytree(run_root, tmp_path / "copy") / "config.gin"
    path.write_text(path.read_text().replace(REPEAT_BINDING, ""))
    with pytest.raises(ConfigurationChanged, match="action_repeat = 1.*2"):
        evaluate(path.parent)


def test_control_loop_rejects_repeat(run_root):
    with pytest.raises(UserError, match="action_repeat = 2.*ControlLoop"):
        ControlLoop.load(run_root)


def test_logs_reject_repeat(tmp_path):
    arguments = {"logs": TESTS / "log.csv", "gin_bindings": [REPEAT_BINDING], "env": "Pendulum-v1"}
    with pytest.raises(UserError, match="action_repeat = 2.*logs"):
        train(tmp_path, **arguments)
    with pytest.raises(UserError, match="action_repeat = 2.*logs"):
        inspect_logs(**arguments, output_directory=tmp_path)


def test_earlier_run_has_repeat_of_one(tmp_path):
    root = copy_stored_run("format-1-model-free", tmp_path)
    assert load_policy(root).action_repeat == 1
    resume.validate_same_data(RunDirectory(root), load_agent(root).task)
    with pytest.raises(ConfigurationChanged, match="action_repeat: stored 1, current 2"):
        train(tmp_path / "next", gin_bindings=[REPEAT_BINDING], start_from=root)
