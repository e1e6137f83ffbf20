"""Runs a sweep's jobs on the local machine, and allocates its cores and GPUs to them."""

import os
import queue
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf

from metrpo_tf.errors import UserError
from metrpo_tf.sweeps.job import run_job

DEFAULT_RUNS_PER_GPU = 4


class ResourceAllocation(NamedTuple):
    """The hardware of one run."""

    core_ids: Sequence[int]
    gpu_id: str  # The value of CUDA_VISIBLE_DEVICES, which is empty for no GPU.


def allocate_resources(
    core_ids: Sequence[int], gpu_ids: Sequence[str], cores_per_run: int, runs_per_gpu: int
) -> list[ResourceAllocation]:
    """Returns an allocation for each run that can execute concurrently.

    The runs get disjoint sets of cores. GPUs, if there are any, are assigned round-robin.
    """
    if cores_per_run > len(core_ids):
        raise UserError(f"--cores={cores_per_run} exceeds the {len(core_ids)} available cores.")
    gpu_slots = [*gpu_ids] * runs_per_gpu or [""] * len(core_ids)
    offsets = range(0, len(core_ids) - cores_per_run + 1, cores_per_run)
    core_sets = [core_ids[offset : offset + cores_per_run] for offset in offsets]
    return [*map(ResourceAllocation, core_sets, gpu_slots)]


class LocalExecutor:
    """Runs jobs as local subprocesses. Up to `capacity` threads may call `execute_job` at once."""

    def __init__(self, max_jobs: int, cores: int, runs_per_gpu: int | None, retries: int) -> None:
        gpu_count = len(tf.config.list_physical_devices("GPU"))
        if runs_per_gpu and not gpu_count:
            raise UserError(f"--runs_per_gpu={runs_per_gpu} is set, but TensorFlow finds no GPU.")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpu_count))))
        gpu_ids = visible.split(",")[:gpu_count]
        has_affinity = hasattr(os, "sched_setaffinity")  # Only on Linux.
        core_ids = sorted(os.sched_getaffinity(0) if has_affinity else range(os.cpu_count() or 1))
        runs_per_gpu = DEFAULT_RUNS_PER_GPU if runs_per_gpu is None else runs_per_gpu
        self._free_allocations: queue.SimpleQueue[ResourceAllocation] = queue.SimpleQueue()
        for allocation in allocate_resources(core_ids, gpu_ids, cores, runs_per_gpu):
            self._free_allocations.put(allocation)
        self.capacity, self._retries = min(max_jobs, self._free_allocations.qsize()), retries
        # With spare cores, let the OS choose the idle ones, since another sweep may be running.
        self._pins_cores = has_affinity and self.capacity == len(core_ids) // cores

    def execute_job(self, root_dir: Path) -> str | None:
        """Trains a run, and blocks until it ends. Returns its error message, or None."""
        core_ids, gpu_id = allocation = self._free_allocations.get()
        try:
            if self._pins_cores:
                os.sched_setaffinity(0, core_ids)  # Applies to this thread and its subprocesses.
            return run_job(root_dir, len(core_ids), self._retries, {"CUDA_VISIBLE_DEVICES": gpu_id})
        finally:
            self._free_allocations.put(allocation)

    def close(self) -> None:
        """Does nothing, since this executor holds no resources between jobs."""
