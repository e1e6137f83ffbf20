"""Readers for Minari datasets and D4RL-style arrays in `.npz` or HDF5. S is the step count."""

import contextlib
import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gin
import gymnasium as gym
import numpy as np

from metrpo_tf.config.parsing import configure
from metrpo_tf.errors import UserError
from metrpo_tf.importers import formats, signals, sources
from metrpo_tf.importers.table import MAX_BYTES, MAX_ROWS, Logs, Table, check_limit
from metrpo_tf.storage import atomic_io
from metrpo_tf.tasks.space_serialization import generate_column_names
from metrpo_tf.tasks.spaces import ActionSpec, flatten_observation, get_observation_size
from metrpo_tf.tasks.task import Task

_KEYS = "observations", "actions", "rewards", "terminals", "timeouts", "next_observations"
_ALIASES = {"terminals": ("terminations", "dones"), "timeouts": ("truncations",)}
_RESET_FACTOR = 1.5  # The minimum size of a reset step, relative to the adjacent steps.
_TIME_LIMITS = range(5, 20_000)  # The episode lengths that can be inferred.


def is_dataset(path: Path) -> bool:
    """Returns whether `path`, an entry of `list_files`, is an RL dataset and not a table."""
    if path.suffix.lower() != ".npz":
        return path.is_dir() or path.suffix.lower() in sources.HDF5_SUFFIXES
    with atomic_io.wrap_read_errors(path), zipfile.ZipFile(path) as archive:
        return {"observations.npy", "actions.npy"} <= {*archive.namelist()}


def bind_dataset_columns(logs: Logs) -> None:
    """Binds the missing `Columns` settings from a dataset's spaces, if there is no environment."""
    bindings = gin.get_bindings("Columns")
    is_bound = bindings.get("observations") and bindings.get("actions")
    if is_bound or not logs.path or logs.frame is not None or gin.get_bindings("Task").get("env"):
        return
    if not is_dataset(path := sources.list_files(logs)[0]):
        return
    with atomic_io.wrap_read_errors(path):
        if path.is_dir():
            storage = _open_minari(path)
            space, spec = storage.observation_space, ActionSpec(storage.action_space)
            bounds = zip(spec.low.tolist(), spec.high.tolist(), strict=True)
            names = generate_column_names(storage.action_space, "action")
            actions = dict(zip(names, bounds, strict=True))
        elif actions := bindings.get("actions", {}):
            with _open_arrays(path) as arrays:
                space = gym.spaces.Box(0, 1, arrays["observations"].shape[1:] or (1,))
                get_observation_size(space)  # Raises an error for images.
        else:
            raise UserError(
                f"{path} does not store the action bounds. Pass --env, or set a name and bounds "
                "for each action, as in Columns.actions = {'torque': (-2, 2)}."
            )
    values = {"observations": generate_column_names(space, "observation"), "actions": actions}
    configure((), (), {f"Columns.{key}": values[key] for key in values if not bindings.get(key)})


def read_datasets(paths: Sequence[Path], logs: Logs, task: Task) -> Table:
    """Returns one table of the datasets at `paths`. A row has the number of its step, from 1."""
    parts, warnings, is_exact = [], [], True
    for file_index, path in enumerate(paths):
        with atomic_io.wrap_read_errors(path):
            steps = _read_minari(path) if path.is_dir() else _read_arrays(path)
        for key, size in zip(_KEYS, [task.full_observation_size, task.action_size], strict=False):
            if (width := steps[key].shape[1]) != size:
                raise UserError(f"{path} has {key} of size {width}, but {task.env_id} has {size}.")
        is_exact &= "next_observations" in steps
        if "next_observations" not in steps and not steps["timeouts"].any():
            warnings += [f"{path} has no timeouts. {x}" for x in _infer_timeouts(steps, task)]
        steps["row_numbers"] = np.arange(1, len(steps["actions"]) + 1, dtype=np.int32)
        steps["file_indices"] = np.full(len(steps["actions"]), file_index, np.uint16)
        parts.append(_insert_final_rows(steps))
        check_limit(logs.name, sum(len(part["actions"]) for part in parts), 2 * MAX_ROWS, "rows")
    rows = {key: np.concatenate([part.pop(key) for part in parts]) for key in [*parts[0]]}
    names = [*task.observation_names, *task.action_names, "rewards", "terminals"]
    values = [*rows["observations"].T, *rows["actions"].T, rows["rewards"], rows["terminals"]]
    columns = dict(zip(names, values, strict=True))
    episode_ids = np.cumsum(np.append(0, rows["timeouts"][:-1]), dtype=np.float32)
    locations = [*map(str, paths)], rows["file_indices"], rows["row_numbers"]
    table = Table(logs.name, columns, *locations, episode_ids, "rewards", "terminals", "timeouts")
    table.has_exact_transitions, table.warnings = is_exact, warnings
    # Datasets often store the action that the policy sampled, which the environment then clipped.
    is_outside = task.actions.mark_out_of_bounds(rows["actions"]) & np.isfinite(rows["actions"])
    if (is_clipped := is_outside.any(1)).any():
        warnings.append(f"Actions clipped to their bounds: {table.describe_rows(is_clipped)}.")
        np.clip(rows["actions"], task.actions.low, task.actions.high, out=rows["actions"])
    return table


@contextlib.contextmanager
def _open_arrays(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    import h5py

    if is_npz := path.suffix.lower() == ".npz":
        formats.check_archive_size(path)
    open_archive = np.lib.npyio.NpzFile if is_npz else h5py.File  # NpzFile does not unpickle.
    with path.open("rb") as file, open_archive(file) as arrays:
        if missing := [key for key in _KEYS[:3] if key not in arrays]:
            raise UserError(f"{path} lacks the arrays {missing}. It has {[*arrays][:30]}.")
        yield arrays


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Returns arrays by `_KEYS`: `[S, n]` for observations and actions, and `[S]` for the rest."""
    steps: dict[str, np.ndarray] = {}
    with _open_arrays(path) as arrays:
        for key in _KEYS:
            if names := [name for name in (key, *_ALIASES.get(key, ())) if name in arrays]:
                check_limit(path, len(array := arrays[names[0]]), MAX_ROWS, "rows")
                check_limit(path, 4 * math.prod(array.shape), 2 * MAX_BYTES, "bytes")
                steps[key] = np.asarray(array, np.float32).reshape(len(array), -1)
    shapes, count = {key: x.shape for key, x in steps.items()}, len(steps["observations"])
    expected = {"actions": (count, shapes["actions"][1])} | dict.fromkeys(_KEYS[2:5], (count, 1))
    if any(shape != expected.get(key, shapes["observations"]) for key, shape in shapes.items()):
        raise UserError(f"The arrays of {path} must have one row for each step: {shapes}.")
    return steps | {key: steps.get(key, np.zeros(count, "f4")).ravel() for key in _KEYS[2:5]}


def _open_minari(path: Path) -> Any:
    """Returns the `MinariStorage` at `path`. Minari is an optional dependency."""
    try:
        from minari.dataset.minari_storage import MinariStorage
    except ImportError as error:
        raise UserError(f"{path} requires Minari: pip install 'metrpo-tf[minari]'.") from error
    metadata = MinariStorage.read_raw_metadata(path)
    # Without the spaces, Minari would import and run the environment that the file names.
    if not {"observation_space", "action_space"} <= {*metadata}:
        raise UserError(f"{path} stores no spaces. Save it again with a current Minari version.")
    check_limit(path, metadata["total_steps"], MAX_ROWS, "rows")
    if not metadata["total_steps"]:
        raise UserError(f"{path} has no steps.")
    storage = MinariStorage.read(path)
    get_observation_size(storage.observation_space)  # Raises an error for images.
    return storage


def _read_minari(path: Path) -> dict[str, np.ndarray]:
    """Returns the arrays of `_read_arrays`, and the mask `is_final` `[S]` of episode ends."""
    storage, episodes = _open_minari(path), []
    for episode in storage.get_episodes(range(storage.total_episodes)):
        states = flatten_observation(storage.observation_space, episode["observations"])
        actions = flatten_observation(storage.action_space, episode["actions"])
        flags = episode["terminations"], np.arange(len(actions)) == len(actions) - 1
        episodes.append([states[:-1], actions, episode["rewards"], *flags, states[1:]])
    arrays = (np.concatenate(parts, dtype=np.float32) for parts in zip(*episodes, strict=True))
    steps = dict(zip(_KEYS, arrays, strict=True))
    return steps | {"is_final": steps["timeouts"] > 0}


def _infer_timeouts(steps: dict[str, np.ndarray], task: Task) -> Iterator[str]:
    """Sets `steps["timeouts"]` from periodic jumps or the task's time limit. Yields warnings."""
    sizes = np.pad(signals.compute_step_sizes(steps["observations"].T), 1)
    is_jump = sizes[1:-1] > _RESET_FACTOR * np.maximum(sizes[:-2], sizes[2:])
    is_terminal, indices = steps["terminals"][:-1] > 0, np.arange(1, len(is_jump) + 1)
    lengths = indices - np.maximum.accumulate(indices * is_terminal)  # Since the last termination.
    # A limit scores 1 for each of its episode ends that has a jump, and -2 for each other one.
    scores = np.bincount(lengths, np.where(is_jump, 1, -2))
    limit = max(_TIME_LIMITS, key=lambda limit: scores[limit::limit].sum())
    if not (is_periodic := scores[limit::limit].sum() >= 3):
        limit = task.time_limit or len(scores)
    if limit < len(scores):
        steps["timeouts"] = np.append((lengths % limit == 0) & ~is_terminal, True)
        source = "the interval between its jumps" if is_periodic else "the environment's time limit"
        yield f"Its episodes are assumed to end after {limit} steps, which is {source}."
    elif not is_terminal.any():
        yield "It is read as one episode. If it has resets, add the array 'timeouts'."


def _insert_final_rows(steps: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Inserts a row without an action for each next observation that the next row lacks."""
    is_end = np.append(steps["timeouts"][:-1] > 0, True)
    if (next_observations := steps.pop("next_observations", None)) is None:
        return steps | {"timeouts": is_end}
    if (is_final := steps.pop("is_final", None)) is None:
        is_final = np.append((next_observations[:-1] != steps["observations"][1:]).any(1), True)
    steps["timeouts"] = is_end & ~is_final
    values = {"observations": next_observations[is_final], "timeouts": True, "terminals": 0}
    values |= {key: steps[key][is_final] for key in ("row_numbers", "file_indices")}
    indices = np.flatnonzero(is_final) + 1
    return {key: np.insert(x, indices, values.get(key, np.nan), 0) for key, x in steps.items()}
