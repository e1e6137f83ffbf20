"""The dataset of real transitions, split into a training set and a validation set."""

import itertools
import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from annotated_types import Interval

from metrpo_tf.data.outliers import mark_outlier_steps
from metrpo_tf.data.spike_detection import SpikeDetector
from metrpo_tf.data.transitions import (
    Episode,
    ReplayBuffer,
    RingBuffer,
    Transitions,
    concatenate_steps,
    count_steps,
    select_steps,
    split_by_episode,
)
from metrpo_tf.settings import RowCount, check_size, configurable
from metrpo_tf.tasks.action_estimator import ActionEstimator
from metrpo_tf.tasks.task import Task

_LOG_BLOCK_COUNT = 40  # Logs are split into about this many blocks, or more.
_LOG_HOLD_OUT = 10  # The default of `hold_out_every` for logs.
_ESTIMATOR_ROWS = 5000
_NEW_GOAL_MARGIN = 2  # In multiples of a column's range.
# The largest exact float32 index. Initial states need their external rows after steps are evicted.
_EXTERNAL_BUFFER_ROWS = 2**24


@configurable
class Dataset:
    """Replay buffers of real transitions, split into a training set and a validation set.

    Args:
        hold_out_every: Validation split. One in this many episodes, or blocks of the logs, is
            permanently assigned to the validation set. If None, every episode is used for training,
            and one in ten blocks of the logs is still held out.
        training_rows: Replay buffer capacity of the training set, in transitions. The newest
            transitions are kept.
        validation_rows: Replay buffer capacity of the validation set, in transitions.
        mute_spikes: Input masking of spiky columns. If True, observation columns that are often
            constant and then spike, such as contact forces, are not predicted, and are masked in
            the input of every network that normalises it.
    """

    def __init__(
        self,
        task: Task,
        *,
        hold_out_every: Annotated[int, Interval(ge=2, le=10**9)] | None = 3,
        training_rows: RowCount = 200_000,
        validation_rows: RowCount = 100_000,
        mute_spikes: bool = False,
    ) -> None:
        self._task, self._hold_out_every = task, hold_out_every
        self.training = ReplayBuffer(task, training_rows)
        self.validation = ReplayBuffer(task, validation_rows)
        self.episode_starts = RingBuffer(task.observation_size, training_rows)
        self.terminal_states = RingBuffer(task.observation_size, training_rows)
        # Row i has the external columns and the step index that follow the step with index i.
        self._replayed_columns = task.layout.external + task.layout.step_index_columns
        width = len(self._replayed_columns)
        self.external_buffer = RingBuffer(width, _EXTERNAL_BUFFER_ROWS) if width else None
        self._spikes = SpikeDetector(len(task.columns), task.action_size) if mute_spikes else None
        self.masked_columns = task.layout.step_index_columns
        self.episodes_per_batch: list[int] = []  # One entry for each call of `add_episodes`.
        self.online_step_count = 0  # The steps added after the first call of `add_episodes`.
        self.episode_count = self.step_count = self.logged_step_count = 0
        self._block_count = self._step_index = 0
        self.outlier_descriptions: list[str] = []  # Of the latest episodes.
        self.has_new_goal = False  # Whether the latest episodes hold an unseen goal or setpoint.
        # The minimum and maximum `[2, N]` of full observations, rewards and unscaled actions.
        self.ranges: dict[str, np.ndarray] = {}

    @property
    def has_validation_split(self) -> bool:
        return bool(self._hold_out_every or self.logged_step_count)

    @property
    def validation_buffer(self) -> ReplayBuffer:
        """The validation set, or the training set while the validation set is empty."""
        return self.validation if self.validation.size else self.training

    @property
    def is_empty(self) -> bool:
        return not (self.step_count or self.logged_step_count)

    @property
    def validates_on_logs(self) -> bool:
        """Whether the validation set has logged steps only."""
        return bool(self.logged_step_count) and not (self.step_count and self._hold_out_every)

    @property
    def has_new_data(self) -> bool:
        """Whether the last call of `add_episodes` received any episodes."""
        return bool(self.episodes_per_batch and self.episodes_per_batch[-1])

    def add_episodes(self, episodes: Sequence[Transitions]) -> Transitions | None:
        """Stores episodes. Returns the rows added to the training set, or None if none were."""
        rows = self._store_episodes(episodes, self._task.horizon, self._hold_out_every)
        self.online_step_count += count_steps(episodes) if self.episodes_per_batch else 0
        self.episodes_per_batch.append(len(episodes))
        self.episode_count += len(episodes)
        self.step_count += count_steps(episodes)
        return rows

    def add_unstored_steps(self, count: int) -> None:
        """Adds `count` real steps, which were taken but not stored, to `step_count`."""
        self.step_count += count

    def add_logs(self, episodes: Sequence[Transitions]) -> Transitions | None:
        """Like `add_episodes`, for logged episodes, which count only in `logged_step_count`."""
        self.logged_step_count = count_steps(episodes)
        check_size(
            "The logs and Task.history", self.logged_step_count, 2, self._task.observation_size
        )
        block_size = min(self._task.horizon, math.ceil(self.logged_step_count / _LOG_BLOCK_COUNT))
        return self._store_episodes(episodes, block_size, self._hold_out_every or _LOG_HOLD_OUT)

    def convert_episode(self, episode: Transitions) -> Transitions:
        """Converts an episode's observations `[T]` to states, and its actions to [-1, 1]."""
        task, before, after = self._task, episode.observation, episode.next_observation
        if task.window.history:
            initial_action = episode.initial_action if isinstance(episode, Episode) else None
            if initial_action is None and not task.has_env:
                initial_action = episode.action[0]  # A plant was running before its episode began.
            frames = np.concatenate([before[:1], after])
            windows = task.window.build_episode_windows(frames, episode.action, initial_action)
            before, after = windows[:-1], windows[1:]
        return Transitions(*episode)._replace(
            observation=task.select_state_columns(before),
            action=task.actions.to_unit(episode.action),
            next_observation=task.select_state_columns(after),
        )

    def fit_action_estimator(self) -> ActionEstimator | None:
        """Fits an estimator of the initial action, which pads the first history window of a plant.

        Returns None if the task has an environment or no history, or if there is no training data.
        """
        task = self._task
        if task.has_env or not task.window.history or not self.training.size:
            return None
        rows = self.training.read_evenly(_ESTIMATOR_ROWS)
        observations = task.layout.select_newest_frame(rows.observation)
        return ActionEstimator.fit(observations, task.actions.from_unit(rows.action))

    def _store_episodes(
        self, episodes: Sequence[Transitions], block_size: int, hold_out_every: int | None
    ) -> Transitions | None:
        """Stores episodes, and returns the rows added to the training set.

        An episode longer than `block_size` is split into blocks, which are treated as episodes.
        """
        if not (episodes := self._preprocess_episodes(episodes)):
            return None
        if self.external_buffer:
            self._record_externals(self.external_buffer, episodes)
        blocks = [block for episode in episodes for block in _split_episode(episode, block_size)]
        self.episode_starts.add(np.stack([block.observation[0] for block in blocks]))
        training_blocks: list[Transitions] = []
        validation_blocks: list[Transitions] = []
        for block in blocks:
            self._block_count += 1
            is_held_out = hold_out_every and self._block_count % hold_out_every == 0
            (validation_blocks if is_held_out else training_blocks).append(block)
        if validation_blocks:
            self.validation.add(concatenate_steps(validation_blocks))
        if not training_blocks:
            return None
        rows = concatenate_steps(training_blocks)
        self.training.add(rows)
        self.terminal_states.add(rows.next_observation[rows.terminated > 0])
        if self._spikes:
            layout = self._task.layout
            frames = layout.select_newest_frame(rows.observation)
            next_frames = layout.select_newest_frame(rows.next_observation)
            self._spikes.update(frames, rows.action, next_frames)
            spiky = [column for column in layout.predicted if self._spikes.marked[column]]
            spiky_at_all_lags = layout.window.get_column_indices(spiky)
            self.masked_columns = spiky_at_all_lags + layout.step_index_columns
        return rows

    def _preprocess_episodes(self, episodes: Sequence[Transitions]) -> list[Transitions]:
        """Returns the converted episodes, without the steps whose window contains an outlier.

        Also updates `outlier_descriptions`, `has_new_goal` and `ranges`.
        """
        task, self.outlier_descriptions, self.has_new_goal = self._task, [], False
        if not count_steps(episodes):
            return []
        rows = concatenate_steps(episodes)
        outlier_mask = mark_outlier_steps(task, rows)
        valid_rows = select_steps(rows, ~outlier_mask.any(1))
        self.has_new_goal = self._detect_new_goal(valid_rows)
        self._update_ranges(valid_rows)

        converted = []
        for index, mask in enumerate(split_by_episode(episodes, outlier_mask)):
            if (is_invalid := mask.any(1)).any():
                step, column = np.argwhere(mask)[0]
                is_reward = column == len(task.columns)
                name = "the reward" if is_reward else task.describe_column(task.columns[column])
                location = f"step {step + 1} of episode {self.episode_count + index}"
                self.outlier_descriptions.append(f"{name}, at {location}")
                is_invalid = np.convolve(is_invalid, np.ones(task.history + 1))[: len(mask)] > 0
            if not is_invalid.all():
                converted.append(select_steps(self.convert_episode(episodes[index]), ~is_invalid))
        return converted

    def _detect_new_goal(self, rows: Transitions) -> bool:
        """Returns whether, in most steps, a column is constant and far outside its past range."""
        if "observation" not in self.ranges or not len(rows.reward):
            return False
        select = self._task.select_columns
        (low, high), values = select(self.ranges["observation"]), select(rows.observation)
        margin = _NEW_GOAL_MARGIN * (high - low) + 1e-4 * abs(high) + 1e-9
        is_far = (values < low - margin) | (values > high + margin)
        is_constant = values == select(rows.next_observation)
        return bool(((is_far & is_constant).mean(0) > 0.5).any())

    def _update_ranges(self, rows: Transitions) -> None:
        if not len(rows.reward):
            return
        frames = np.concatenate([rows.observation, rows.next_observation])
        fields = {"observation": frames, "action": rows.action, "reward": rows.reward[:, None]}
        for name, values in fields.items():
            values = np.concatenate([values, self.ranges.get(name, values[:0])])
            self.ranges[name] = np.stack([values.min(0), values.max(0)])
        select = self._task.select_columns
        self._task.reading_validator.add_data(
            select(rows.observation), select(self.ranges["observation"])
        )

    def _record_externals(self, buffer: RingBuffer, episodes: Sequence[Transitions]) -> None:
        """Writes step indices into `episodes` in place, and adds their external rows to `buffer`.

        The last step of an episode is its own successor, so a model rollout that runs past the end
        keeps the last external values and does not jump to another episode.
        """
        for episode in episodes:
            indices = episode.observation[:, -1] = self._step_index + np.arange(len(episode.reward))
            episode.next_observation[:, -1] = np.minimum(indices + 1, indices[-1])
            self._step_index += len(indices)
        buffer.add(np.vstack([x.next_observation[:, self._replayed_columns] for x in episodes]))


def _split_episode(episode: Transitions, max_steps: int) -> list[Transitions]:
    """Splits an episode into blocks of about equal length, each of at most `max_steps`."""
    step_count = len(episode.reward)
    edges = np.linspace(0, step_count, math.ceil(step_count / max_steps) + 1).astype(int)
    return [select_steps(episode, slice(*bounds)) for bounds in itertools.pairwise(edges)]
