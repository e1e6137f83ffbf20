"""Real transitions, and the on-device buffers that store them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from metrpo_tf.randomness import sample_integers, split_seed
from metrpo_tf.tasks.arrays import Array
from metrpo_tf.tasks.spec import TaskSpec

# The initial capacity fits a typical run, because each resize costs seconds of recompilation.
_INITIAL_ROWS, _INITIAL_CELLS = 2**17, 2**25


class Transitions(NamedTuple):
    """A batch of transitions, as float32 arrays or tensors.

    Episodes hold full observations, and actions in the environment's units. A `Dataset` holds
    states (see `StateLayout`), and actions in [-1, 1].
    """

    observation: Array  # [..., O]
    action: Array  # [..., A]
    reward: Array  # [...]
    next_observation: Array  # [..., O]
    terminated: Array  # [...], 1 if the next state is terminal. Truncation does not count.


class Episode(Transitions):
    """The transitions `[T]` of one recorded episode."""

    initial_action: np.ndarray | None = None  # [A], the action applied before it, if known.
    interrupted = False  # Whether an error or a signal ended it early.


def concatenate_steps(episodes: Sequence[Transitions]) -> Transitions:
    return Transitions(*map(np.concatenate, zip(*episodes, strict=True)))


def select_steps(rows: Transitions, selection: Array | slice) -> Transitions:
    return Transitions._make(field[selection] for field in rows)


def count_steps(episodes: Iterable[Transitions]) -> int:
    return sum(len(episode.reward) for episode in episodes)


def compute_continuation_mask(rows: Transitions) -> tf.Tensor:
    """Returns a float mask `[B]` that is 1 where the next row continues the same episode."""
    is_connected = tf.reduce_all(rows.next_observation[:-1] == rows.observation[1:], -1)
    return tf.pad(tf.cast(is_connected, tf.float32), [[0, 1]]) * (1 - rows.terminated)


def split_by_episode(episodes: Sequence[Transitions], rows: np.ndarray) -> list[np.ndarray]:
    """Splits `rows` `[B, ...]`, which has one row for each step, into one array per episode."""
    return np.split(rows, np.cumsum([len(episode.reward) for episode in episodes])[:-1])


class RingBuffer:
    """An on-device circular buffer of the newest `limit` rows, each with `width` float32 columns.

    The capacity doubles up to the limit, and then new rows replace the oldest. A compiled
    function that reads the buffer is recompiled only when the capacity changes.
    """

    def __init__(self, width: int, limit: int) -> None:
        self._limit = limit
        # Tracked in Python, because `tf.shape` would copy the whole variable.
        self.capacity = min(_INITIAL_ROWS, _INITIAL_CELLS // width, limit)
        empty = tf.zeros([self.capacity, width])
        self.table = tf.Variable(empty, shape=[None, width], trainable=False)
        # int64, because TensorFlow keeps int32 variables where a GPU program cannot read them.
        self._added_count = tf.Variable(0, dtype=tf.int64, trainable=False)

    @property
    def size(self) -> tf.Tensor:
        """The number of rows currently stored."""
        return tf.cast(tf.minimum(self._added_count, self._limit), tf.int32)

    def add(self, rows: np.ndarray) -> None:
        """Appends `rows` `[B, width]`."""
        total, capacity = int(self._added_count) + len(rows), self.capacity
        while capacity < min(total, self._limit):
            capacity = min(2 * capacity, self._limit)
        if capacity > self.capacity:
            self.table.assign(tf.pad(self.table, [[0, capacity - self.capacity], [0, 0]]))
            self.capacity = capacity
        rows = rows[-capacity:]
        positions = np.arange(total - len(rows), total) % capacity
        self.table.scatter_nd_update(positions[:, None], rows)
        self._added_count.assign(total)

    def read(self, ages: tf.Tensor) -> tf.Tensor:
        """Returns rows `[..., width]` by age `[...]`, from 0 for the newest to `size - 1`."""
        positions = (self._added_count - 1 - tf.cast(ages, tf.int64)) % self._limit
        return tf.gather(self.table, positions)

    def read_by_index(self, indices: tf.Tensor) -> tf.Tensor:
        """Returns rows `[..., width]` by insertion index `[...]`. The first row added is 0."""
        return self.read(self._added_count - 1 - tf.cast(indices, tf.int64))

    def sample(self, shape: Sequence[int], seed: tf.Tensor, newest: int | None = None) -> tf.Tensor:
        """Samples rows `[*shape, width]` with replacement, optionally from the `newest` only."""
        return self.read(sample_integers(shape, seed, tf.minimum(self.size, newest or self._limit)))


class ReplayBuffer:
    """A `RingBuffer` with a transition in each row."""

    def __init__(self, task: TaskSpec, limit: int) -> None:
        self._widths = [task.observation_size, task.action_size, 1, task.observation_size, 1]
        self.rows = RingBuffer(sum(self._widths), limit)

    @property
    def size(self) -> tf.Tensor:
        return self.rows.size

    def add(self, transitions: Transitions) -> None:
        self.rows.add(np.column_stack(transitions))

    def read(self, ages: tf.Tensor) -> Transitions:
        """Returns transitions by age `[...]`, from 0 for the newest."""
        return self._unpack(self.rows.read(ages))

    def read_segments(self) -> Transitions:
        """Returns up to 50 evenly spaced segments of 200 consecutive transitions, oldest first."""
        size = int(self.size)
        ages = np.linspace(0, size, 50, endpoint=False, dtype=int)[:, None]
        return self.read(np.unique(np.minimum(ages + np.arange(200), size - 1))[::-1])

    def read_evenly(self, count: int) -> Transitions:
        """Returns `count` evenly spaced transitions as NumPy arrays. Rows may repeat."""
        ages = np.linspace(0, int(self.size), count, endpoint=False, dtype=int)
        return Transitions._make(field.numpy() for field in self.read(ages))

    def sample(self, shape: Sequence[int], seed: tf.Tensor, recent: int = 0) -> Transitions:
        """Samples transitions `[*shape]` with replacement.

        If `recent` is not 0, half of the last axis is sampled from the newest `recent` rows.
        """
        if not recent:
            return self._unpack(self.rows.sample(shape, seed))
        *batch_shape, count = shape
        uniform_seed, recent_seed = split_seed(seed, 2)
        halves = [
            self.rows.sample([*batch_shape, count // 2], uniform_seed),
            self.rows.sample([*batch_shape, count - count // 2], recent_seed, recent),
        ]
        return self._unpack(tf.concat(halves, -2))

    def _unpack(self, rows: tf.Tensor) -> Transitions:
        fields = Transitions._make(tf.split(rows, self._widths, -1))
        return fields._replace(reward=fields.reward[..., 0], terminated=fields.terminated[..., 0])
