"""Records a video of an environment. No display is required."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv

from metrpo_tf.errors import UserError
from metrpo_tf.storage import atomic_io
from metrpo_tf.tasks.control_suite import is_control_suite
from metrpo_tf.tasks.task import Task

_INSTALL_COMMAND = "pip install imageio-ffmpeg pygame-ce"
_EGL_HINT = (
    "Without a display, MuJoCo renders through EGL. On Debian or Ubuntu: "
    "sudo apt install libegl1 libgl1-mesa-dri libopengl0"
)


def prepare_video(path: Path) -> None:
    """Checks `path` and the encoder, and selects headless rendering. Call it before `gym.make`."""
    if path.suffix.lower() != ".mp4":
        raise UserError(f"--video={path} must end in .mp4.")
    if not importlib.util.find_spec("imageio_ffmpeg"):
        raise UserError(f"--video needs the `video` extra: {_INSTALL_COMMAND}")
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")


@contextlib.contextmanager
def record_video(task: Task, path: Path) -> Iterator[Callable[[], None]]:
    """Yields a function that appends the current frame of instance 0 to the video at `path`."""
    import imageio.v2 as imageio

    env = task.get_instance(0)
    fps = env.metadata.get("render_fps") or 30
    if is_control_suite(env):
        fps = _prepare_control_suite(env.unwrapped)
    fps /= task.action_repeat  # One frame for each decision, played in real time.
    _select_tracking_camera(env.unwrapped)
    with (
        atomic_io.write_atomically(path) as output,
        imageio.get_writer(output, fps=fps, macro_block_size=2, ffmpeg_log_level="error") as writer,
    ):
        yield lambda: writer.append_data(_render_frame(env))


def _prepare_control_suite(env: Any) -> float:
    """Selects the renderer and the camera of Shimmy's adapter `env`, and returns its step rate."""
    from dm_control import _render

    # dm_control selects its renderer on import, which may have preceded `prepare_video`.
    with _wrap_render_errors(env):
        importlib.reload(_render)
    if env.physics.model.ncam:  # The default free camera does not follow the body.
        env.render_kwargs.setdefault("camera_id", 0)
    return 1 / env.dt  # Shimmy's `render_fps` is the step's duration in milliseconds.


def _select_tracking_camera(env: gym.Env) -> None:
    """Replaces Gymnasium's fixed default camera, whose view a locomotion task would leave."""
    if isinstance(env, MujocoEnv) and env.mujoco_renderer.camera_id == -1:
        camera_id = mujoco.mj_name2id(env.model, mujoco.mjtObj.mjOBJ_CAMERA, "track")
        env.mujoco_renderer.camera_id = camera_id  # Still -1 if the model has no such camera.


def _render_frame(env: gym.Env) -> np.ndarray:
    with _wrap_render_errors(env):
        frame = env.render()
    if not isinstance(frame, np.ndarray):
        raise UserError(f"--video needs an RGB array from render(), not {type(frame).__name__}.")
    return frame


@contextlib.contextmanager
def _wrap_render_errors(env: gym.Env) -> Iterator[None]:
    try:
        yield
    except gym.error.DependencyNotInstalled as error:
        raise UserError(f"The environment needs pygame to render: {_INSTALL_COMMAND}") from error
    except Exception as error:
        uses_mujoco = isinstance(env.unwrapped, MujocoEnv) or is_control_suite(env)
        hint = f"\n{_EGL_HINT}" if uses_mujoco else ""
        raise UserError(f"The environment's render() raised {error!r}.{hint}") from error
