"""Resumes a run with the same configuration, or warm-starts a new run from another one."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import gin

from metrpo_tf.agents.base import BaseAgent
from metrpo_tf.config import parsing
from metrpo_tf.config.python_bindings import get_bound_objects
from metrpo_tf.console import logger
from metrpo_tf.data.transitions import Episode, count_steps
from metrpo_tf.errors import UserError
from metrpo_tf.storage.manifest import check_run_exists
from metrpo_tf.storage.migrations import upgrade_settings
from metrpo_tf.storage.run_directory import CorruptRun, RunDirectory
from metrpo_tf.tasks.space_serialization import deserialize_space, serialize_space
from metrpo_tf.tasks.task import Task

# A resume may change these, which control placement, monitoring, safety limits and stopping.
_MUTABLE_SETTINGS = (
    "Collector.max_noise",
    "Columns.valid_ranges",
    "Agent.device",
    "Agent.eager",
    "Task.copies",
    "Run.real_steps",
    "Run.offline_iterations",
    "Run.target_return",
    "Run.eval_episodes",
    "Run.eval_every",
    "Run.keep_policies",
    "Run.check_new_steps",
)
_SPACE_KEYS = "observation_space", "action_space"
_FUNCTION_SETTINGS = "Task.reward", "Task.termination", "Columns.reward"
_FUNCTION_MODELS = "LearnedReward.", "LearnedTermination."
_LOG_SETTINGS = "Logs.path", "Columns.observations", "Columns.actions"
_MAX_LISTED_CHANGES = 5


class ConfigurationChanged(UserError):
    """The settings, the spaces or the Python objects differ from those of a stored run."""


def build_manifest(task: Task, real_steps: int) -> dict[str, Any]:
    """Returns the manifest entries that a resume compares. Call it after building the agent."""
    settings = _collect_settings(gin.operative_config_str())
    return {
        "settings": {name: x for name, x in settings.items() if name not in _MUTABLE_SETTINGS},
        "real_steps": real_steps,
        "time_limit": task.horizon,
        "valid_ranges": task.column_settings.valid_ranges,
        "columns": task.columns.tolist(),
        "visible_columns": task.visible_columns,
        **{key: serialize_space(getattr(task, key)) for key in _SPACE_KEYS},
    }


def validate_resume_config(directory: RunDirectory, task: Task, real_steps: int) -> None:
    """Raises `ConfigurationChanged` if the current configuration cannot resume the run.

    It compares with the manifest instead of `config.gin`, so it also detects edits of that file.
    """
    stored, current = directory.manifest.read(), build_manifest(task, real_steps)
    settings, bound_settings = current["settings"], _collect_settings(gin.config_str())
    stored_settings = upgrade_settings(stored["settings"], stored["format"], settings)
    # A function that failed validation on the first steps may be replaced, unless there are stored
    # logs, whose values it may have computed.
    if not (directory.policies.get_last_number() or directory.logs_path.exists()):
        settings |= {name: stored_settings.get(name) for name in _FUNCTION_SETTINGS}
        # The model that replaces a function has no stored settings.
        stored_settings = {
            name: value for name, value in settings.items() if name.startswith(_FUNCTION_MODELS)
        } | stored_settings
    changes = [
        _describe_change(name, stored_settings.get(name, "unset"), value)
        for name, value in settings.items()
        # A setting that was added after the run was created may keep its default.
        if value != stored_settings.get(name, None if name in bound_settings else value)
    ]
    if real_steps < stored["real_steps"]:
        changes.append(_describe_change("Run.real_steps", stored["real_steps"], real_steps))
    _reject_changes(
        f"The configuration differs from that of the run in {directory.root}. To resume it, pass "
        "only --root_dir. To change settings, use a new --root_dir with --start_from.",
        changes + _find_changes(stored, current, *_SPACE_KEYS, "time_limit"),
    )


def validate_python_objects(directory: RunDirectory, names: Collection[str] | None = None) -> None:
    """Raises `ConfigurationChanged` if a setting that was a Python object is now unbound.

    `config.gin` cannot store such objects, so their defaults would silently apply. If `names` is
    given, only those settings are checked.
    """
    bound_settings = _collect_settings(gin.config_str())
    _reject_changes(
        f"The run in {directory.root} used Python objects. Open it with a Learner that sets them:",
        [
            f"{name}: {x}"
            for name, x in directory.manifest.read()["settings"].items()
            if x.startswith("<") and name not in bound_settings and (names is None or name in names)
        ],
    )


def validate_same_data(directory: RunDirectory, task: Task) -> None:
    """Checks that refitted models would use the run's columns and its validation split."""
    stored, current = directory.manifest.read(), build_manifest(task, 0)
    changes = _find_changes(stored, current, *_SPACE_KEYS, "columns")
    changes += _find_setting_changes(
        stored, current, "Dataset.hold_out_every", "Task.action_repeat"
    )
    _reject_changes(f"These settings would change the data of {directory.root}:", changes)


def restore_agent(agent: BaseAgent, directory: RunDirectory) -> Mapping[str, Any]:
    """Restores a newly built agent from the newest checkpoint, and returns its `progress`."""
    checkpoint = directory.checkpoints.read_newest()
    checkpoint.restore(agent, directory.config_path)
    return checkpoint.progress


def open_source_run(root: str | Path) -> RunDirectory:
    """Returns the directory that `Run.start_from` names, which must contain a run."""
    source = RunDirectory(root)
    check_run_exists(source.root, "start_from")
    return source


def load_source_run(agent: BaseAgent, root: str, real_steps: int) -> dict[int, Episode]:
    """Restores a newly built agent from the run in `root`, and returns all its episodes by index.

    `real_steps` is the new run's budget, which must exceed the steps of the source run.
    """
    source = open_source_run(root)
    stored, current = source.manifest.read(), build_manifest(agent.task, real_steps)
    # Without an environment, the spaces are derived from `Columns`, so those settings are compared.
    space_keys = _SPACE_KEYS if stored["settings"].get("Task.env") != "None" else ()
    changes = _find_changes(stored, current, *space_keys, "columns", "visible_columns")
    changes += _find_setting_changes(stored, current, "Task.action_repeat")
    if not space_keys or current["settings"]["Logs.path"] != "None" or source.logs_path.exists():
        changes += _find_setting_changes(stored, current, *_LOG_SETTINGS)
    label = f"start_from={source.root}"
    _reject_changes(
        f"The run in {label} has different spaces, columns, logs or time steps:", changes
    )
    if not (checkpoint := source.checkpoints.read_newest()).iteration:
        if source.policies.get_last_number():
            raise CorruptRun(f"The run in {label} has no readable checkpoint.")
        logger.warning(f"The run in {label} finished no iteration. Only its episodes are copied.")
    episodes = dict(enumerate(episode for batch in checkpoint.batches for episode in batch))
    for index in source.episodes.list_indices():
        if index not in episodes and (episode := source.episodes.get(index)):
            episodes[index] = episode
    step_count = max(count_steps(episodes.values()), int(checkpoint.arrays.get("steps", 0)))
    if real_steps <= step_count:
        raise UserError(
            f"The {step_count} real steps of {label} count towards Run.real_steps={real_steps}. "
            f"Set --real_steps above {step_count}."
        )
    for component in checkpoint.restore_partially(agent):
        mismatch = f"The {component} variables in {label} differ in shape from the new run's"
        if component in ("policy", "ensemble"):
            raise ConfigurationChanged(f"{mismatch}.")
        logger.warning(f"{mismatch}, so they are reinitialised.")
    with agent.use_device():
        agent.deployment.reset_reference_return()
    return episodes


def copy_source_run(
    agent: BaseAgent, directory: RunDirectory, episodes: dict[int, Episode]
) -> None:
    """Saves what `load_source_run` loaded, so the new run is self-contained. Empties `episodes`."""
    for index in list(episodes):
        directory.episodes[index] = episodes.pop(index)
    if agent.iteration:
        directory.checkpoints.save(agent, {})


def _collect_settings(config_text: str) -> dict[str, str]:
    """Returns the settings in `config_text`, and the bound Python objects that gin omits."""
    return parsing.parse_settings(config_text) | get_bound_objects()


def _find_changes(stored: Mapping[str, Any], current: Mapping[str, Any], *keys: str) -> list[str]:
    changed_keys = (key for key in keys if stored.get(key) != current[key])
    return [_describe_change(key, stored.get(key), current[key]) for key in changed_keys]


def _find_setting_changes(
    stored: Mapping[str, Any], current: Mapping[str, Any], *names: str
) -> list[str]:
    """Describes each of the settings `names` that differs between two manifests."""
    stored_settings = upgrade_settings(stored["settings"], stored["format"], current["settings"])
    return _find_changes(stored_settings, current["settings"], *names)


def _describe_change(key: str, stored: Any, current: Any) -> str:
    if key in _SPACE_KEYS:  # NumPy prints long bounds on several lines.
        stored, current = (" ".join(str(deserialize_space(x)).split()) for x in (stored, current))
    return f"{key}: stored {stored}, current {current}"


def _reject_changes(message: str, changes: list[str]) -> None:
    if len(changes) > _MAX_LISTED_CHANGES:
        changes[_MAX_LISTED_CHANGES:] = [f"and {len(changes) - _MAX_LISTED_CHANGES} more"]
    if changes:
        raise ConfigurationChanged("\n  ".join([message, *changes]))
