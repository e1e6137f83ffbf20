"""Evaluates a run's exported policy in the real environment."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path

import gin
import numpy as np

from metrpo_tf.collection.driver import collect_episodes, compute_returns
from metrpo_tf.config import parsing
from metrpo_tf.console import logger
from metrpo_tf.errors import UserError
from metrpo_tf.randomness import Stream, create_generator, draw_integer_seed
from metrpo_tf.serving.loader import LoadedPolicy
from metrpo_tf.storage.policy_versions import PolicyVersions
from metrpo_tf.storage.run_directory import RunDirectory
from metrpo_tf.tasks.space_serialization import serialize_space
from metrpo_tf.tasks.task import Task, open_task
from metrpo_tf.training import resume
from metrpo_tf.training.video import prepare_video, record_video


class _SavedModelActor:
    """An `Actor` that calls `record_frame`, if set, before each step of the first episode."""

    def __init__(self, policy: LoadedPolicy, seed: int) -> None:
        self._policy, self._seed = policy, seed
        self.record_frame: Callable[[], None] | None = None

    def start_episode(self, env_index: int, episode_index: int) -> int:
        if episode_index and env_index == 0:  # The first episode ran in environment 0.
            self.record_frame = None
        return draw_integer_seed(
            create_generator(self._seed, Stream.STANDALONE_EVALUATION, episode_index)
        )

    def select_actions(self, observations: np.ndarray, env_indices: list[int]) -> np.ndarray:
        if self.record_frame and 0 in env_indices:
            self.record_frame()
        actions = self._policy.serve(observations)
        self._policy.check_actions(observations[env_indices], actions[env_indices])
        return actions


def evaluate(
    root_dir: str | Path,
    episodes: int = 10,
    seed: int = 0,
    which: str = "last",
    video: str | Path | None = None,
    objects: Mapping[str, object] | None = None,
) -> list[float]:
    """Runs a SavedModel in the real environment, and logs and returns each episode's return.

    Args:
        root_dir: The run directory.
        episodes: The number of episodes.
        seed: Seeds the resets, from a random stream that training never uses.
        which: "last" or "best".
        video: An `.mp4` path for a recording of the first episode.
        objects: The Python objects, by setting name, that `config.gin` cannot store.
    """
    if episodes < 1:
        raise UserError(f"episodes must be at least 1, but is {episodes}.")
    directory = RunDirectory(root_dir)
    policy = PolicyVersions.from_run(directory.root).read(which, LoadedPolicy)
    gin.clear_config()
    parsing.configure([directory.config_path], (), objects)
    if directory.manifest.path.exists():
        resume.validate_python_objects(directory, ["Task.env", "Task.arguments", "Task.wrappers"])
    task_settings = gin.get_bindings("Task")
    if not task_settings.get("env"):
        raise UserError(
            f"The run in {directory.root} has no environment (Task.env is None). `metrpo diagnose` "
            "shows its imagined returns; load_policy or ControlLoop runs its policy on the plant."
        )
    arguments = task_settings.get("arguments") or {}
    if video_path := Path(video).expanduser() if video else None:
        prepare_video(video_path)
        if isinstance(task_settings["env"], str):
            arguments = {**arguments, "render_mode": "rgb_array"}
    with open_task(arguments=arguments) as task, contextlib.ExitStack() as stack:
        _match_task_to_policy(task, policy)
        actor = _SavedModelActor(policy, seed)
        if video_path:
            actor.record_frame = stack.enter_context(record_video(task, video_path))
        returns = compute_returns(
            collect_episodes(task, actor, range(episodes), episodes * task.horizon, task.horizon)
        )
    logger.info(f"Policy: {policy.path}")
    if video_path:
        logger.info(f"Video: {video_path}")
    logger.info("Returns: " + " ".join(f"{value:.5g}" for value in returns))
    logger.info(f"Standard deviation: {np.std(returns):.5g}")
    logger.info(f"Mean return: {np.mean(returns):.6g}")
    return returns


def _match_task_to_policy(task: Task, policy: LoadedPolicy) -> None:
    """Checks the task's interface, and gives its reading checks the range of the training data."""
    if task.action_repeat != policy.action_repeat:
        raise resume.ConfigurationChanged(
            f"Task.action_repeat = {task.action_repeat}, but {policy.path} was trained with "
            f"{policy.action_repeat}."
        )
    for name, space in ("observation", task.observation_space), ("action", task.action_space):
        if serialize_space(space) != policy.description[name]["space"]:
            message = f"The environment's {name}_space={space} differs from that of {policy.path}."
            raise resume.ConfigurationChanged(message)
    extremes = [policy.description["observation"][key] for key in ("lowest_seen", "highest_seen")]
    training_range = task.select_columns(np.array(extremes, np.float32))
    task.reading_validator.add_data(training_range, training_range)
