"""Checkpoints: an agent's variables after an iteration, as arrays in `<iteration>.npz`."""

import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from metrpo_tf.agents.base import BaseAgent
from metrpo_tf.console import logger
from metrpo_tf.data.transitions import Episode
from metrpo_tf.errors import UserError
from metrpo_tf.storage import atomic_io
from metrpo_tf.storage.episode_store import EpisodeFileStore
from metrpo_tf.storage.migrations import FORMAT, OPTIONAL_COMPONENTS, upgrade_checkpoint

_MAX_TO_KEEP = 2


class Checkpoint(NamedTuple):
    """A finished iteration in memory. The defaults describe a run with no finished iteration."""

    iteration: int = 0
    batches: tuple[list[Episode], ...] = ()  # The episodes that each iteration added.
    arrays: Mapping[str, np.ndarray] = {}  # By path in `BaseAgent.state()`.
    progress: Mapping[str, Any] = {}  # The training loop's counters.

    def restore_partially(self, agent: BaseAgent) -> list[str]:
        """Restores a newly built agent's data, and each component whose variable shapes match.

        Returns:
            The names of the incompatible components, which keep their initial values.
        """
        if not self.iteration:
            return []
        with agent.use_device():
            agent.iteration = self.iteration
            for batch in self.batches:
                agent.add_episodes(batch)
            # The steps of unreadable and rejected episodes still count as real steps.
            agent.data.add_unstored_steps(int(self.arrays["steps"]) - agent.data.step_count)
            return [name for name, x in agent.state().items() if not self._assign_state(name, x)]

    def restore(self, agent: BaseAgent, config_path: Path) -> None:
        """Restores an agent that was built from the run's `config_path`. All shapes must match."""
        if names := self.restore_partially(agent):
            raise UserError(f"The checkpoint's {names[0]} variables do not match {config_path}.")

    def _assign_state(self, component: str, state: object) -> bool:
        """Assigns one component's variables. Returns False if their keys or shapes differ."""
        variables = _flatten_state({component: state})
        shapes = {key: x.shape for key, x in self.arrays.items() if key.split("/")[0] == component}
        if shapes != {key: tuple(variable.shape) for key, variable in variables.items()}:
            return not shapes and component in OPTIONAL_COMPONENTS
        for key, variable in variables.items():
            variable.assign(self.arrays[key])
        return True


class Checkpoints:
    """Keeps the two newest checkpoints. Episodes are stored separately, so the size is constant."""

    def __init__(self, directory: Path, episodes: EpisodeFileStore) -> None:
        self._directory, self._episodes = directory, episodes

    def save(self, agent: BaseAgent, progress: Mapping[str, object]) -> None:
        """Saves the agent's variables and the training loop's JSON-serialisable `progress`."""
        with agent.use_device():
            arrays = {key: x.numpy() for key, x in _flatten_state(agent.state()).items()}
        arrays |= {
            "batches": agent.data.episodes_per_batch,
            "steps": agent.data.step_count,
            "format": FORMAT,
        }
        arrays["progress"] = json.dumps(progress)
        atomic_io.write_arrays(self._directory / f"{agent.iteration}.npz", arrays)
        for path in self.list_after(-1)[:-_MAX_TO_KEEP]:
            atomic_io.remove_path(path)

    def read_newest(self, before: float = np.inf) -> Checkpoint:
        """Returns the newest readable checkpoint whose iteration is less than `before`."""
        for iteration, path in reversed(atomic_io.list_numbered(self._directory, ".npz").items()):
            if iteration >= before:
                continue
            try:
                arrays = upgrade_checkpoint(atomic_io.read_arrays(path), path)
                with atomic_io.wrap_read_errors(path):
                    episodes_per_batch, progress = (
                        arrays["batches"],
                        json.loads(str(arrays["progress"])),
                    )
                episodes = iter(self._read_episodes(episodes_per_batch.sum()))
                batches = tuple(
                    list(itertools.islice(episodes, size)) for size in episodes_per_batch
                )
                return Checkpoint(iteration, batches, arrays, progress)
            except atomic_io.ReadFailure as error:
                logger.warning(f"{error.message} Skipping the checkpoint of iteration {iteration}.")
        return Checkpoint()

    def list_after(self, iteration: int) -> list[Path]:
        """Returns the paths of the checkpoints after `iteration`, oldest first."""
        paths = atomic_io.list_numbered(self._directory, ".npz")
        return [path for number, path in paths.items() if number > iteration]

    def _read_episodes(self, count: int) -> list[Episode]:
        """Reads the first `count` episodes.

        Up to 10% of them (or one) may be unreadable, and are returned with no steps, so that a few
        corrupt files do not invalidate the checkpoint.
        """
        episodes, errors = {}, {}
        for index in range(count):
            try:
                episodes[index] = self._episodes[index]
            except atomic_io.ReadFailure as error:
                errors[index] = error.message
        if errors and (not episodes or len(errors) > max(count // 10, 1)):
            summary = f"{len(errors)} of {count} episodes are unreadable."
            raise atomic_io.ReadFailure(f"{errors[min(errors)]} {summary}")
        for index, message in errors.items():
            logger.warning(f"{message} Episode {index} is excluded from the data.")
            episodes[index] = Episode._make(field[:0] for field in next(iter(episodes.values())))
        return [episodes[index] for index in range(count)]


def _flatten_state(state: Mapping[str, object]) -> dict[str, tf.Variable]:
    """Returns the variables of a nested structure by their slash-separated paths."""
    return {"/".join(map(str, path)): x for path, x in keras.tree.flatten_with_path(state)}
