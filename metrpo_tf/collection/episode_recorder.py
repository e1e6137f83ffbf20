"""Records a real episode step by step, for the driver or a control loop."""

from typing import Protocol

import numpy as np

from metrpo_tf.data.transitions import Episode, Transitions
from metrpo_tf.tasks.task import Task

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class EpisodeStore(Protocol):
    """A mapping from episode index to collected episode. A `dict` implements it."""

    def get(self, index: int, /) -> Episode | None: ...

    def __setitem__(self, index: int, episode: Episode, /) -> None: ...


class EpisodeRecorder:
    """Accumulates the transitions of episode `index`, and writes the episode to `episode_store`.

    Attributes:
        observation: The latest flattened observation.
        window: The history window `[W]`, which is the policy's next input.
        initial_action: The action `[A]` that was in effect before the episode, if it is known.
        step_count: The number of recorded transitions.
    """

    def __init__(self, task: Task, index: int, episode_store: EpisodeStore) -> None:
        self._task, self.index, self._episode_store = task, index, episode_store
        self._rows: list[Transitions] = []
        self._finished_episode: Episode | None = None
        self.initial_action: np.ndarray | None = None
        self.step_count = 0

    def start_episode(self, observation: np.ndarray, action: np.ndarray | None = None) -> None:
        """Initialises the window from a valid `observation` and the `action` `[A]` in effect."""
        self.observation = observation
        self.window = self._task.window.build_initial_window(observation, action)

    def add_step(self, step: Transitions) -> None:
        """Records one transition from the latest observation, with the applied action."""
        self._rows.append(step)
        self.observation = step.next_observation
        self.window = self._task.window.shift_window(self.window, step.action, self.observation)
        self.step_count += 1

    def finish_episode(self, interrupted: bool = False) -> Episode:
        """Returns the recorded episode. The first call also writes it to the episode store."""
        if self._finished_episode is None:
            observation_shape = [self._task.full_observation_size]
            shapes = [observation_shape, [self._task.action_size], [], observation_shape, []]
            rows = [*self._rows]  # A copy, because a signal's cleanup runs in another thread.
            episode = Episode._make(
                np.array([row[field] for row in rows], np.float32).reshape(-1, *shape)
                for field, shape in enumerate(shapes)
            )
            episode.initial_action, episode.interrupted = self.initial_action, interrupted
            self._episode_store[self.index] = episode
            self._finished_episode = episode
            self._rows.clear()
        return self._finished_episode


def describe_invalid_step(
    task: Task, observation: np.ndarray, reward: float = 0.0, previous: np.ndarray | None = None
) -> str | None:
    """Returns a noun phrase that describes the first invalid value, or None if all are valid.

    Args:
        task: Defines the observation's size and its valid readings.
        observation: A flattened observation.
        reward: The reward, which must be finite in float32.
        previous: The preceding observation of the episode, if there is one.
    """
    if observation.size != (size := task.full_observation_size):
        return f"{observation.size} observation columns where its space has {size}"
    if not (is_finite := np.isfinite(observation)).all():
        column = int(is_finite.argmin())
        return f"{observation[column]} in {task.describe_column(column)}"
    previous = None if previous is None else previous[task.columns]
    if description := task.reading_validator.describe_invalid(observation[task.columns], previous):
        return description
    return None if abs(reward) <= _FLOAT32_MAX else f"a reward of {reward}"
