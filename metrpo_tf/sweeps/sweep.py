"""Trains every combination of seeds, presets, variants and values as a separate run."""

import contextlib
import textwrap
from collections.abc import Collection, Mapping, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path

import pandas as pd

from metrpo_tf.config import parsing
from metrpo_tf.config.ineffective_settings import describe_ineffective
from metrpo_tf.console import logger
from metrpo_tf.settings import SETTINGS
from metrpo_tf.storage import atomic_io
from metrpo_tf.storage.manifest import RunManifest
from metrpo_tf.sweeps import grid, job, summary
from metrpo_tf.sweeps.local_executor import LocalExecutor
from metrpo_tf.sweeps.ray_executor import RayExecutor

_COMPLETION_MARKER = "sweep.done"


def run_sweep(
    root_dir: str | Path,
    *,
    presets: Sequence[str] = (),
    gin_files: Sequence[str] = (),
    variants: Sequence[str] = (),
    gin_bindings: Sequence[str] = (),
    vary: Sequence[str] = (),
    env: str | None = None,
    real_steps: int | None = None,
    seeds: Sequence[int] = (0,),
    cores: int = 1,
    runs_per_gpu: int | None = None,
    parallel: int | None = None,
    retries: int = 2,
    ray_address: str | None = None,
) -> pd.DataFrame:
    """Trains the unfinished runs of a sweep, and returns a row of results per configuration.

    The arguments from `presets` to `real_steps` are applied in order, so later ones override
    earlier ones. A run that fails does not stop the others.

    Args:
        root_dir: The parent directory of the runs.
        presets: A grid axis of presets or gin files. `+` joins several files into one choice.
            Without `presets` and `gin_files`, every run gets `fast/default.gin`.
        gin_files: Gin files for every run.
        variants: A grid axis of overlays, written like `presets`. "none" selects no overlay.
        gin_bindings: Gin bindings for every run.
        vary: One grid axis per entry, such as "TRPO.max_kl = 0.01, 0.05".
        env: The value of `Task.env`.
        real_steps: The value of `Run.real_steps`.
        seeds: The values of `Agent.seed`.
        cores: The number of CPU cores per run.
        runs_per_gpu: The maximum number of runs per GPU. 0 uses no GPU. None means 4 if there is
            a GPU.
        parallel: The maximum number of concurrent runs. If None, only the hardware limits it.
        retries: How many times to resume a run that a signal has killed.
        ray_address: The address of a Ray cluster. If None, the runs are local subprocesses.
    """
    sweep_path = Path(root_dir).expanduser().resolve()
    overrides = {"Task.env": env, "Run.real_steps": real_steps}
    configurations = grid.build_configurations(
        presets, gin_files, variants, gin_bindings, vary, overrides, seeds
    )
    run_paths = {x.name: [sweep_path / x.name / f"seed-{n}" for n in seeds] for x in configurations}
    # Ordered by seed, so that an interrupted sweep has results for every configuration.
    run_configs = {
        run_paths[name][index]: f"{gin_config}\nAgent.seed = {seed}\n".encode()
        for index, seed in enumerate(seeds)
        for name, gin_config, _ in configurations
    }
    with atomic_io.lock_directory(sweep_path, f"Another process has locked root_dir={sweep_path}."):
        pending = {path: x for path, x in run_configs.items() if not _is_finished(path, x)}
        logger.info(f"{len(pending)} of {len(run_configs)} runs are pending in {sweep_path}.")
        options = min(parallel or len(pending), len(pending)), cores, runs_per_gpu, retries
        executor = RayExecutor(ray_address, *options) if ray_address else LocalExecutor(*options)
        with contextlib.closing(executor):
            errors = _train_runs(pending, executor, sweep_path)

    table = summary.build_table(run_paths, errors)
    setting_names = {name for x in configurations for name in x.user_setting_names}
    _warn_about_unused_settings(setting_names, run_configs.keys() - errors.keys())
    for path, message in errors.items():
        logger.info(f"\nFailed: {path / job.LOG_FILE}\n{textwrap.indent(message, '  ')}")
    logger.info(f"\n{summary.format_table(table)}")
    return table


def _build_marker(path: Path, config: bytes) -> bytes:
    """Returns the contents of `sweep.done`, which change with the config and with more training."""
    return config + b"# " + (path / "metrics.csv").read_bytes().splitlines()[-1]


def _is_finished(path: Path, config: bytes) -> bool:
    with contextlib.suppress(OSError, IndexError):
        return (path / _COMPLETION_MARKER).read_bytes() == _build_marker(path, config)
    return False


def _train_runs(
    configs: Mapping[Path, bytes], executor: LocalExecutor | RayExecutor, sweep_path: Path
) -> dict[Path, str]:
    """Trains each run directory with its gin config. Returns the failed runs' error messages."""

    def train_run(path: Path) -> tuple[Path, str | None]:
        try:
            atomic_io.write_bytes(path / job.CONFIG_FILE, configs[path])
            if not (message := executor.execute_job(path)):
                atomic_io.write_bytes(path / _COMPLETION_MARKER, _build_marker(path, configs[path]))
            (path / job.CONFIG_FILE).unlink()
        except (atomic_io.WriteFailure, OSError) as error:
            message = str(error)
        return path, message

    errors = {}
    with ThreadPool(max(executor.capacity, 1)) as pool:
        for count, (path, message) in enumerate(pool.imap_unordered(train_run, configs), 1):
            if message:
                errors[path] = message
            outcome = f"failed: {message.splitlines()[0]}" if message else "finished"
            logger.info(f"[{count}/{len(configs)}] {path.relative_to(sweep_path)} {outcome}")
    return errors


def _warn_about_unused_settings(names: set[str], finished_runs: Collection[Path]) -> None:
    """Warns of each setting in `names` that had no effect on the finished runs.

    Otherwise, a varied setting that is never read would appear not to affect the return.
    """
    configs = ((path / "config.gin").read_text(encoding="utf-8") for path in finished_runs)
    used_names = {name for config in configs for name in parsing.parse_settings(config)}
    if "Agent.seed" in names:
        logger.warning("Agent.seed has no effect: --seeds overrides it.")
    for name in sorted(names - used_names):
        if finished_runs and name in SETTINGS:
            logger.warning(f"{name} is set, but no finished run uses it.")
    reasons = (RunManifest(path).read().get("ineffective_settings", {}) for path in finished_runs)
    for warning in sorted({line for x in reasons for line in describe_ineffective(names, x)}):
        logger.warning(f"In some or all runs, {warning}")
