"""The driver, which steps real environments with an actor and records the episodes."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from metrpo_tf.collection.early_reset import TruncationRule
from metrpo_tf.collection.episode_recorder import (
    EpisodeRecorder,
    EpisodeStore,
    describe_invalid_step,
)
from metrpo_tf.data.outliers import REWARD_FACTOR, mark_outliers
from metrpo_tf.data.transitions import Episode, Transitions, split_by_episode
from metrpo_tf.errors import UserError, describe_exception
from metrpo_tf.interruption import raise_if_terminated, register_cleanup
from metrpo_tf.tasks.conformance import ConformanceError, reset_environment, step_environment
from metrpo_tf.tasks.spaces import InvalidObservation
from metrpo_tf.tasks.task import Task


class EnvironmentFailure(UserError):
    """The environment raised an exception, or returned an invalid observation or reward."""


class Actor(Protocol):
    """Selects the actions of N parallel environments."""

    def start_episode(self, env_index: int, episode_index: int, /) -> int:
        """Prepares for a new episode in one environment, and returns the seed of its reset."""

    def select_actions(self, observations: np.ndarray, env_indices: list[int], /) -> np.ndarray:
        """Returns actions `[N, A]` in the environment's units, for history windows `[N, W]`.

        Only the rows in `env_indices` are applied.
        """


def collect_episodes(
    task: Task,
    actor: Actor,
    indices: Iterable[int],
    max_steps: int,
    horizon: int,
    episode_store: EpisodeStore | None = None,
    should_truncate: TruncationRule | None = None,
) -> list[Episode]:
    """Runs episodes in `task.copies` environments, until `indices` or `max_steps` is exhausted.

    The result equals that of one environment running the episodes in sequence: an episode takes a
    step only if the remaining budget covers the maximum length of all earlier episodes.

    Args:
        task: Provides the environments.
        actor: Selects the actions and the reset seeds.
        indices: The index of each episode.
        max_steps: The step budget of all episodes together.
        horizon: The maximum number of steps in an episode.
        episode_store: Receives each episode when it ends. An episode that it already contains is
            not run again. On an `EnvironmentFailure` it receives the partial episodes too, so that
            the next call continues after them. With a single environment, which may be a physical
            system, any other exception or interruption has the same effect.
        should_truncate: Ends an episode before `horizon`.
    """
    indices, store = iter(indices), {} if episode_store is None else episode_store
    observations = np.zeros((task.copies, task.window.size), np.float32)
    episodes: list[_LiveEpisode | _ReplayedEpisode] = []
    running: dict[int, _LiveEpisode | _ReplayedEpisode] = {}  # By environment index, oldest first.
    remaining_steps = max_steps
    with _store_on_error(running, on_any_error=task.copies == 1):
        while True:
            env_indices, unreserved_steps = [], remaining_steps
            for env_index, episode in running.items():
                if unreserved_steps > 0:
                    env_indices.append(env_index)
                unreserved_steps -= horizon - episode.step_count
            while unreserved_steps > 0 and len(running) < task.copies:
                if (index := next(indices, None)) is None:
                    break
                env_index = next(i for i in itertools.count() if i not in running)
                if stored := store.get(index):
                    episodes.append(_ReplayedEpisode(task, stored))
                    if not len(stored.reward):
                        continue
                else:
                    episodes.append(_LiveEpisode(task, env_index, index, store, should_truncate))
                running[env_index] = episodes[-1]
                running[env_index].reset(actor.start_episode(env_index, index))
                env_indices.append(env_index)
                unreserved_steps -= horizon
            if not env_indices:
                return [episode.finish_episode() for episode in episodes]

            observations[env_indices] = [running[i].window for i in env_indices]
            actions = actor.select_actions(observations, env_indices)
            for env_index in env_indices:
                if running[env_index].step(actions[env_index], horizon):
                    running[env_index].finish_episode()
                    del running[env_index]
            remaining_steps -= len(env_indices)


def compute_returns(episodes: Sequence[Transitions]) -> list[float]:
    """Returns each episode's undiscounted return, excluding outlier rewards."""
    rewards = np.concatenate([episode.reward for episode in episodes])
    rewards[mark_outliers(rewards, REWARD_FACTOR)] = 0
    return [float(x.sum(dtype=np.float64)) for x in split_by_episode(episodes, rewards)]


def collect_initial_windows(task: Task, seeds: Iterable[int]) -> np.ndarray:
    """Resets the environment with each of `seeds`, and returns the history windows `[B, W]`."""
    return np.stack([_LiveEpisode(task, 0, i, {}).reset(seed) for i, seed in enumerate(seeds)])


class _LiveEpisode(EpisodeRecorder):
    """Steps one environment. The recorded arrays share no memory with the environment's."""

    def __init__(
        self,
        task: Task,
        env_index: int,
        index: int,
        store: EpisodeStore,
        should_truncate: TruncationRule | None = None,
    ) -> None:
        super().__init__(task, index, store)
        self._env, self._should_truncate = task.get_instance(env_index), should_truncate
        self._windows: list[np.ndarray] = []

    def reset(self, seed: int) -> np.ndarray:
        """Resets the environment, and returns the initial history window `[W]`."""
        raise_if_terminated()
        try:
            observation = self._convert_observation(reset_environment(self._env, seed))
        except Exception as error:
            raise self._create_failure(_describe_failure(error), 0) from error
        if invalid_value := describe_invalid_step(self._task, observation):
            raise self._create_failure(f"returned {invalid_value}", 0)
        self.start_episode(observation)
        return self.window

    def step(self, action: np.ndarray, horizon: int) -> bool:
        """Applies `action` `[A]`, and returns whether the episode has ended."""
        raise_if_terminated()
        task, env_action = self._task, self._task.actions.to_environment(action)
        action = env_action.astype(np.float32).ravel()  # The action space's dtype may round it.
        try:
            env_observation, reward, terminated, truncated = step_environment(self._env, env_action)
            next_observation = self._convert_observation(env_observation)
        except Exception as error:
            raise self._create_failure(_describe_failure(error), self.step_count + 1) from error
        if invalid_value := describe_invalid_step(task, next_observation, reward, self.observation):
            raise self._create_failure(f"returned {invalid_value}", self.step_count + 1)
        self.add_step(Transitions(self.observation, action, reward, next_observation, terminated))
        if self.step_count == task.horizon and not (terminated or truncated):
            task.warn_about_default_horizon()
        if self._should_truncate:
            self._windows.append(self.window)
            truncated = truncated or self._should_truncate(self._windows)
        return terminated or truncated or self.step_count == horizon

    def _convert_observation(self, observation: object) -> np.ndarray:
        self._task.observation_checker.check(observation)
        return self._task.flatten_observation(observation)

    def _create_failure(self, description: str, step: int) -> EnvironmentFailure:
        location = f"{f'step {step}' if step else 'the reset'} of episode {self.index}"
        return EnvironmentFailure(f"At {location}, {self._task.env_id} {description}.")


class _ReplayedEpisode:
    """Replays a stored episode without stepping the environment.

    It occupies an environment index for as many steps as it did originally, so that the other
    episodes keep their batch rows. Floating-point rounding may depend on the row.
    """

    def __init__(self, task: Task, episode: Episode) -> None:
        self._task, self._episode, self.step_count = task, episode, 0

    def reset(self, seed: int) -> None:
        self.window = self._task.window.build_initial_window(self._episode.observation[0])

    def step(self, action: np.ndarray, horizon: int) -> bool:
        self.step_count += 1
        return self.step_count == len(self._episode.reward)

    def finish_episode(self, interrupted: bool = False) -> Episode:
        return self._episode


@contextlib.contextmanager
def _store_on_error(
    running: dict[int, _LiveEpisode | _ReplayedEpisode], on_any_error: bool
) -> Iterator[None]:
    """Stores the `running` episodes on an `EnvironmentFailure`, or on any error or interruption."""

    def store_running() -> None:
        for episode in [*running.values()]:
            episode.finish_episode(interrupted=True)

    with register_cleanup(store_running) if on_any_error else contextlib.nullcontext():
        try:
            yield
        except EnvironmentFailure:
            store_running()
            raise


def _describe_failure(error: Exception) -> str:
    """Returns the text that follows the environment's id in a message, such as "raised ..."."""
    if isinstance(error, ConformanceError):
        return str(error)
    if isinstance(error, InvalidObservation):
        return f"returned an observation that does not match its space. {error.message.rstrip('.')}"
    return f"raised {describe_exception(error)}"
