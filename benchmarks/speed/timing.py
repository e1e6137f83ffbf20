"""Timers, and a matrix multiplication job that measures the machine's peak throughput."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping

import tensorflow as tf

from metrpo_tf.device import compiled

Job = Callable[[], object]
_MATRIX_SIZE, _MATMUL_COUNT = 2048, 8
MATMUL_FLOP = 2 * _MATRIX_SIZE**3 * _MATMUL_COUNT


def measure_seconds(job: Job) -> float:
    """Returns the wall-clock time of one call, including pending device operations."""
    start_time = time.perf_counter()
    job()
    tf.test.experimental.sync_devices()
    return time.perf_counter() - start_time


def measure_median_seconds(jobs: Mapping[str, Job], round_count: int) -> dict[str, float]:
    """Returns each job's median time. Jobs are interleaved, so machine load affects all equally."""
    rounds = [
        {name: measure_seconds(job) for name, job in jobs.items()} for _ in range(round_count)
    ]
    return {name: statistics.median(seconds[name] for seconds in rounds) for name in jobs}


@functools.cache
def build_matmul_job() -> Job:
    """Returns an already compiled job that takes `MATMUL_FLOP` floating-point operations."""
    matrix = tf.random.normal([_MATRIX_SIZE, _MATRIX_SIZE]) / _MATRIX_SIZE**0.5

    # The products are chained in one program, so that no time is spent on allocating outputs.
    @compiled
    def multiply_repeatedly(factor: tf.Tensor) -> tf.Tensor:
        return tf.foldl(lambda product, _: product @ factor, tf.range(_MATMUL_COUNT), factor)[0]

    multiply_repeatedly(matrix)
    return lambda: multiply_repeatedly(matrix)
