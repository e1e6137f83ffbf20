"""Runs a sweep's jobs on a Ray cluster."""

import logging
import os
from pathlib import Path
from typing import Any

from metrpo_tf.errors import UserError
from metrpo_tf.sweeps.job import run_job
from metrpo_tf.sweeps.local_executor import DEFAULT_RUNS_PER_GPU

_MAX_CONCURRENT_JOBS = 1000  # Each job blocks one local thread.
# A dead node holds its NFS lock until the lease expires, which takes 90 seconds by default.
_LOCK_TIMEOUT_SECONDS = 300


class RayExecutor:
    """Runs jobs as Ray tasks. Up to `capacity` threads may call `execute_job` at once.

    Ray queues the tasks for which the cluster has no free resources.
    """

    def __init__(
        self, address: str, max_jobs: int, cores: int, runs_per_gpu: int | None, retries: int
    ) -> None:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"  # Ray would send them to an external host.
        try:
            import ray
        except ImportError as error:
            raise UserError("--ray_address requires `pip install ray`.") from error
        try:
            ray.init(address, logging_level=logging.ERROR)
        except Exception as error:
            raise UserError(f"Cannot connect to --ray_address={address}: {error}") from error
        if runs_per_gpu is None:
            runs_per_gpu = DEFAULT_RUNS_PER_GPU if ray.cluster_resources().get("GPU") else 0
        # Ray's resolution is 1/10,000. It sets CUDA_VISIBLE_DEVICES for a task that requests a GPU.
        gpu_fraction = 10_000 // runs_per_gpu / 10_000 if runs_per_gpu else 0
        self._ray, self.capacity = ray, min(max_jobs, _MAX_CONCURRENT_JOBS)
        self._task = ray.remote(num_cpus=cores, num_gpus=gpu_fraction, max_retries=retries)(run_job)
        variables = {} if gpu_fraction else {"CUDA_VISIBLE_DEVICES": ""}
        self._job_arguments: tuple[Any, ...] = cores, retries, variables, _LOCK_TIMEOUT_SECONDS

    def execute_job(self, root_dir: Path) -> str | None:
        """Trains a run, and blocks until it ends. Returns its error message, or None.

        If the worker dies, Ray retries the task, which resumes the run.
        """
        try:
            return self._ray.get(self._task.remote(root_dir, *self._job_arguments))
        except self._ray.exceptions.RayError as error:
            return f"The Ray task failed: {str(error).strip()}"

    def close(self) -> None:
        """Disconnects from the cluster."""
        self._ray.shutdown()
