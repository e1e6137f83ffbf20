"""Reads learning curves, groups them by their settings, and aggregates each group over seeds."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from metrpo_tf.console import logger
from metrpo_tf.errors import UserError
from metrpo_tf.storage import atomic_io
from metrpo_tf.storage.manifest import RunManifest


class Curve(NamedTuple):
    """The metrics of one run, or of one standalone CSV file."""

    task: str
    settings: Mapping[str, str]  # Without the task and the seed. Empty for a standalone file.
    name: str  # The group's label if no setting distinguishes the group.
    table: pd.DataFrame
    csv_path: Path
    seed: str  # For a standalone file, its path.


def read_curves(paths: Sequence[str | Path]) -> list[Curve]:
    """Reads the runs at or under each directory, and each CSV file named `GROUP/TASK-SEED.csv`.

    Of several runs with the same settings and seed, only the one with the most rows is returned.
    """
    sources = (source for path in paths for source in _find_sources(Path(path).expanduser()))
    curves: dict[tuple[object, ...], Curve] = {}
    for curve in (_read_curve(source.resolve()) for source in sources):
        key = curve.task, curve.seed, *sorted(curve.settings.items())
        curves[key], shorter = sorted([curves.get(key, curve), curve], key=lambda x: -len(x.table))
        if shorter.csv_path != (kept := curves[key].csv_path):
            logger.warning(f"Skipping {shorter.csv_path}: {kept} has the same settings and seed.")
    return list(curves.values())


def summarize_curves(curves: Sequence[Curve], x: str, ys: Sequence[str]) -> pd.DataFrame:
    """Aggregates the metrics columns `ys` over seeds, at each value of the column `x`.

    Each curve is interpolated linearly between its points, and is never extrapolated.

    Returns:
        A table with the columns `task`, `group`, `figure` (the name of the y column), `x`,
        `seeds` (the number of curves that cover the point), `mean`, `min` and `max`.
    """
    columns = dict.fromkeys(name for curve in curves for name in curve.table)
    for name in x, *ys:
        if columns and name not in columns:
            raise UserError(f"Unknown metrics column {name!r}. Use one of: {', '.join(columns)}.")
    series_by_group, skipped_paths = defaultdict(list), defaultdict(list)
    for task in dict.fromkeys(curve.task for curve in curves):
        task_curves = [curve for curve in curves if curve.task == task]
        for curve, label in zip(task_curves, _build_group_labels(task_curves), strict=True):
            for y in ys:
                if not (points := _extract_points(curve.table, x, y)).empty:
                    series_by_group[task, label, y].append(points)
                else:
                    path = curve.csv_path.parent if curve.settings else curve.csv_path
                    skipped_paths[y].append(str(path))
    hint = " For a run without an environment, use --x=iteration --y=imagined_return."
    hint = hint if any(curve.task == "plant" for curve in curves) else ""
    if not series_by_group:
        raise UserError(f"No run has a value of {' or '.join(ys)} yet.{hint}")
    for y, paths in skipped_paths.items():
        logger.warning(f"Skipping runs with no value of {y} against {x}: {', '.join(paths)}.{hint}")

    summaries = []
    for (task, label, y), series in series_by_group.items():
        table = pd.concat(series, axis=1).sort_index().interpolate("index", limit_area="inside")
        summary = {"task": task, "group": label, "figure": y, x: table.index}
        summary |= {"seeds": table.count(axis=1), "mean": table.mean(axis=1)}
        summary |= {"min": table.min(axis=1), "max": table.max(axis=1)}
        summaries.append(pd.DataFrame(summary))
    return pd.concat(summaries, ignore_index=True)


def _find_sources(path: Path) -> list[Path]:
    """Returns `path` if it is a file, and otherwise the run directories at or under it."""
    if path.is_file():
        return [path]
    if not (manifests := sorted(path.rglob("checkpoints/run.json"))):
        raise UserError(f"{path} is neither a CSV file nor a directory that contains a run.")
    return [manifest.parents[1] for manifest in manifests]


def _read_curve(path: Path) -> Curve:
    if path.is_file():
        task, seed, settings, csv_path = re.sub(r"-\d+$", "", path.stem), str(path), {}, path
    else:
        settings, csv_path = RunManifest(path).read()["settings"], path / "metrics.csv"
        task, seed = settings.pop("Task.env").strip("'<>"), settings.pop("Agent.seed")
        task = "plant" if task == "None" else task
    with atomic_io.wrap_read_errors(csv_path):
        table = pd.read_csv(csv_path) if csv_path.exists() else pd.DataFrame()
    return Curve(task, settings, "metrpo" if settings else path.parent.name, table, csv_path, seed)


def _extract_points(table: pd.DataFrame, x: str, y: str) -> pd.Series:
    """Returns the finite values of column `y`, indexed by `x`. For a repeated `x`, the last."""
    xs, values = (pd.to_numeric(table.reindex(columns=[c])[c], errors="coerce") for c in (x, y))
    is_finite = np.isfinite(xs) & np.isfinite(values)
    return values[is_finite].groupby(xs[is_finite]).last()


def _build_group_labels(curves: Sequence[Curve]) -> list[str]:
    """Labels each curve with a greedily chosen subset of settings that separates all groups.

    Listing every difference would be too long, since two presets differ in most settings.
    """
    runs = [curve.settings for curve in curves if curve.settings]
    all_names = sorted({name for settings in runs for name in settings})
    selected: list[str] = []

    def count_groups(names: Sequence[str]) -> int:
        return len({tuple(settings.get(name) for name in names) for settings in runs})

    def rank_setting(name: str) -> tuple[int, bool]:
        return count_groups([*selected, name]), all(name in settings for settings in runs)

    while count_groups(selected) < count_groups(all_names):
        # Ties go to the first name, which favors `Agent` settings. These select whole algorithms.
        selected.append(max(all_names, key=rank_setting))
    return [
        ", ".join(f"{name} = {curve.settings[name]}" for name in selected if name in curve.settings)
        or curve.name
        for curve in curves
    ]
