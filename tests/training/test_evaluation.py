"""`metrpo evaluate`, and its video recording."""

import shutil
import sys

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
from launching import TESTS, run_command

from metrpo_tf.errors import UserError
from metrpo_tf.storage.manifest import RunNotFound
from metrpo_tf.storage.policy_versions import PolicyNotFound
from metrpo_tf.training import video
from metrpo_tf.training.evaluation import evaluate

STORED_RUN = TESTS / "stored/format-1-fast"


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    return tmp_path_factory.mktemp("video") / "first episode.mp4"


@pytest.fixture(scope="module")
def launcher_output(video_path):
    """The stdout of the checkout's launcher, without a display. With EGL, it records a video."""
    launcher = TESTS.parent / "launchers/evaluate.py"
    command = sys.executable, launcher, f"--root_dir={STORED_RUN}", "--episodes=12"
    result = run_command(*command, f"--video={video_path}", DISPLAY="")
    if "apt install" in result.stderr:
        result = run_command(*command)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.slow
def test_launcher_prints_mean_return_last(launcher_output):
    expected = np.mean(evaluate(STORED_RUN, 12))
    assert float(launcher_output.split()[-1]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_video_records_first_episode_without_display(launcher_output, video_path):
    if "Video:" not in launcher_output:
        pytest.skip("EGL is not installed.")
    _, *frames = imageio_ffmpeg.read_frames(str(video_path))
    # InvertedPendulum's reward is 1 at each step except the last.
    assert len(frames) == float(launcher_output.split("Returns:")[1].split()[0]) + 1
    assert frames[0] != frames[-1]
    assert np.frombuffer(frames[0], np.uint8).std() > 5


def test_episodes_have_distinct_resets(completed_run):
    assert len(set(evaluate(completed_run[0], 12))) == 12


def test_evaluate_requires_run(tmp_path):
    with pytest.raises(RunNotFound, match="nowhere"):
        evaluate(tmp_path / "nowhere")


def test_evaluate_requires_policy(run_copy):
    shutil.rmtree(run_copy / "policy")
    with pytest.raises(PolicyNotFound):
        evaluate(run_copy)


def test_locomotion_video_uses_tracking_camera():
    env = gym.make("HalfCheetah-v5").unwrapped
    video._select_tracking_camera(env)
    assert env.model.camera(env.mujoco_renderer.camera_id).name == "track"


def test_video_requires_mp4_suffix(completed_run, tmp_path):
    with pytest.raises(UserError, match=r"video\.gif.*\.mp4"):
        evaluate(completed_run[0], video=tmp_path / "video.gif")


def test_video_requires_render_mode(completed_run, tmp_path):
    with pytest.raises(UserError, match="render_mode"), pytest.warns(UserWarning):
        evaluate(completed_run[0], video=tmp_path / "video.mp4")
    assert not list(tmp_path.glob("*.mp4"))


def test_evaluate_requires_at_least_one_episode(tmp_path):
    with pytest.raises(UserError, match="episodes"):
        evaluate(tmp_path, episodes=0)
