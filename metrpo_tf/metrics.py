"""Scalar metrics of the training loops."""

import contextlib
import time
from collections.abc import Iterator
from typing import Protocol

Metrics = dict[str, float]


class MetricsWriter(Protocol):
    def write_step(self, phase: str, metrics: Metrics) -> None:
        """Receives the metrics of one step of the "fit" or the "improve" phase."""


class NullMetricsWriter:
    def write_step(self, phase: str, metrics: Metrics) -> None:
        """Discards the metrics."""


NULL_WRITER = NullMetricsWriter()


@contextlib.contextmanager
def measure_seconds(metrics: Metrics, name: str) -> Iterator[None]:
    """Stores the wall time of the block in `metrics[name]`."""
    start_time = time.perf_counter()
    yield
    metrics[name] = time.perf_counter() - start_time


def run_phase(phase: str, step_metrics: Iterator[Metrics], writer: MetricsWriter) -> Metrics:
    """Exhausts `step_metrics`, passes each item to `writer`, and returns the last item."""
    for metrics in step_metrics:
        writer.write_step(phase, metrics)
    return metrics
