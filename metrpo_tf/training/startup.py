"""The read-only steps of opening a run: loading its configuration and logs, and validating them."""

from pathlib import Path

import gin
import tensorflow as tf

from metrpo_tf.agents.base import BaseAgent
from metrpo_tf.agents.metrpo import Agent
from metrpo_tf.agents.validators import RealJudge
from metrpo_tf.config import parsing
from metrpo_tf.config.preset_files import DEFAULT_PRESET
from metrpo_tf.console import logger
from metrpo_tf.errors import UserError
from metrpo_tf.importers.segmentation import read_episodes
from metrpo_tf.importers.stored import StoredLogs, compute_digest
from metrpo_tf.importers.table import Logs
from metrpo_tf.storage.manifest import RunNotFound
from metrpo_tf.storage.run_directory import RunDirectory
from metrpo_tf.tasks.conformance import check_action_bounds
from metrpo_tf.tasks.task import Task
from metrpo_tf.training import resume


def to_absolute_path(path: str | Path | None) -> str | None:
    return str(Path(path).expanduser().resolve()) if path else None


def select_default_presets(root: Path, start_from: str | Path | None) -> list[str]:
    """Returns the presets of a run for which none is named. A stored configuration needs none."""
    return [] if start_from or (root / "config.gin").exists() else [DEFAULT_PRESET]


def load_configuration(
    directory: RunDirectory, sources: parsing.ConfigSources, is_resumed: bool
) -> list[str]:
    """Applies `sources` on top of the `config.gin` of the resumed run or of `Run.start_from`.

    Returns:
        The names of the settings that `sources` binds outside presets.
    """
    gin.clear_config()
    files, bindings, overrides = sources
    if is_resumed or overrides.get("Run.start_from"):
        base_run = directory if is_resumed else resume.open_source_run(overrides["Run.start_from"])
        base_run.manifest.read()  # Rejects a newer format before its unknown settings are parsed.
        user_settings = parsing.configure_over_base(base_run.config_path, sources)
        resume.validate_python_objects(base_run, ["Task.env"] if is_resumed else None)
        return user_settings
    if not (files or bindings or overrides.get("Task.env") or overrides.get("Logs.path")):
        raise RunNotFound(
            f"No run found in root_dir={directory.root}: config.gin is missing. "
            "Pass --env, --logs or --gin_file to start a new run."
        )
    return parsing.configure(*sources)


def validate_action_repeat(task: Task, external_collection: bool) -> None:
    """Rejects an action repeat if some steps come from elsewhere, since it cannot apply to them."""
    if task.action_repeat > 1 and (external_collection or Logs().path):
        source = "a ControlLoop" if external_collection else "logs"
        raise UserError(
            f"Task.action_repeat = {task.action_repeat} cannot be combined with {source}: the "
            "library repeats actions only in the steps that it collects. If each recorded step "
            f"spans {task.action_repeat} environment steps, use the RepeatAction wrapper instead."
        )


def load_logs(task: Task, directory: RunDirectory, start_from: str | None) -> StoredLogs:
    """Returns the logs stored in `directory` or else in `start_from`, or else reads `Logs.path`."""
    if not (logs := Logs()).path:
        return StoredLogs()
    for root in filter(None, [directory.root, start_from]):
        if (stored_logs := StoredLogs.load(RunDirectory(root).logs_path)).episodes:
            if compute_digest(logs) not in (None, stored_logs.digest):
                logger.warning(f"{logs.name} has changed, but this run uses its stored copy.")
            return stored_logs
    with tf.device("CPU:0"):  # This calls the task's functions before the agent has a device.
        return StoredLogs(tuple(read_episodes(logs, task)), compute_digest(logs) or "")


def validate_new_run(agent: BaseAgent, external_collection: bool) -> None:
    """Rejects a configuration that cannot learn. These checks never block a resume."""
    task = agent.task
    if task.has_env:
        check_action_bounds(task.actions.space, task.env_id)
    elif not (agent.data.logged_step_count or external_collection):
        raise UserError("The run has no source of data: pass --env or --logs.")
    has_real_validator = isinstance(agent, Agent) and isinstance(agent.judge, RealJudge)
    if has_real_validator and (external_collection or not task.has_env):
        raise UserError(
            "Agent.judge = @RealJudge needs real episodes, but this run collects none. "
            "Use @EnsembleJudge."
        )
