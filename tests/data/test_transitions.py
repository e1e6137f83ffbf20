import numpy as np
import pytest
import tensorflow as tf
from builders import SEED, generate_transitions

from metrpo_tf.data.transitions import ReplayBuffer, RingBuffer
from metrpo_tf.device import compiled
from metrpo_tf.tasks.task import Task

LIMIT = 600_000
BATCH_SIZES = 0, 5, 131_067, 1, 200_000, 300_000, 700_000


def test_ring_buffer_capacity_doubles_up_to_limit():
    buffer, capacities = RingBuffer(1, LIMIT), []
    for batch_size in BATCH_SIZES:
        buffer.add(np.zeros((batch_size, 1), np.float32))
        capacities.append(buffer.capacity)
    assert capacities == [131_072] * 3 + [262_144, 524_288, LIMIT, LIMIT]


def test_wide_ring_buffer_has_smaller_initial_capacity():
    assert RingBuffer(8192, LIMIT).capacity == 4096


@pytest.mark.slow
def test_compiled_read_returns_newest_rows_after_each_resize():
    buffer, row_count = RingBuffer(1, LIMIT), 0
    read_rows = compiled(lambda ages: buffer.read(ages)[:, 0])
    for batch_size in BATCH_SIZES:
        buffer.add(np.arange(row_count, row_count + batch_size, dtype=np.float32)[:, None])
        row_count += batch_size
        expected = np.arange(row_count)[::-1][:LIMIT]
        np.testing.assert_array_equal(read_rows(tf.range(buffer.size)), expected)


@pytest.mark.parametrize(("recent", "expected_fraction"), [(0, 0.1), (10, 0.55), (500, 0.1)])
def test_half_of_sample_comes_from_recent_rows(recent, expected_fraction):
    task = Task(env="Cliff-v0")
    buffer = ReplayBuffer(task, 1000)
    buffer.add(generate_transitions(task, 100)._replace(reward=np.arange(100, dtype=np.float32)))
    row_indices = buffer.sample([2, 5001], SEED, recent).reward.numpy()
    assert set(row_indices.ravel()) == set(range(100))
    assert np.mean(row_indices >= 90) == pytest.approx(expected_fraction, abs=0.015)
