"""The report and the plot of `metrpo inspect`."""

import contextlib
import textwrap
from collections.abc import Sequence
from pathlib import Path

import gin
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from metrpo_tf.config import parsing
from metrpo_tf.console import logger
from metrpo_tf.errors import UserError
from metrpo_tf.importers.datasets import bind_dataset_columns
from metrpo_tf.importers.segmentation import SegmentedLog, build_episodes, segment_log
from metrpo_tf.importers.table import Logs, LogSource, Table, to_path_setting
from metrpo_tf.storage import atomic_io
from metrpo_tf.tasks.task import Task
from metrpo_tf.training.startup import validate_action_repeat

_MAX_PRINTED_RANGES, _MAX_PRINTED_EPISODES = 100, 10
_MAX_PANELS, _MAX_POINTS = 16, 4000


def inspect_logs(
    logs: LogSource | None,
    gin_files: Sequence[str] = (),
    gin_bindings: Sequence[str] = (),
    env: str | None = None,
    output_directory: str | Path = "inspection",
) -> None:
    """Reports which rows of `logs` training would use, and writes a plot and the excluded rows.

    Raises:
        UserError: If training would reject the logs. If possible, the report is written first.
    """
    gin.clear_config()
    overrides = {"Task.env": env, "Logs.path": to_path_setting(logs)}
    parsing.configure(gin_files, gin_bindings, overrides)
    if not (settings := Logs()).path:
        raise UserError("No logs to inspect: pass --logs, or set Logs.path.")
    bind_dataset_columns(settings)
    with contextlib.closing(Task()) as task:
        validate_action_repeat(task, external_collection=False)
        log = segment_log(settings, task)
        excluded = list_excluded_rows(log.table)
        logger.info(_format_report(log, task, excluded))
        directory = Path(output_directory).expanduser()
        atomic_io.write_table(directory / "excluded-rows.csv", excluded)
        with atomic_io.write_atomically(directory / "time-series.png") as temporary_path:
            draw_time_series(log, task).savefig(temporary_path, format="png")
        logger.info(f"\nWrote time-series.png and excluded-rows.csv to {directory}.")
        build_episodes(log, task)  # Raises the errors that training would raise.


def list_excluded_rows(table: Table) -> pd.DataFrame:
    """Returns one row for each range of consecutive rows that are excluded for one reason."""
    names = ["file", "first_row", "last_row", "reason"]
    parts = [pd.DataFrame(columns=names)]
    for reason, file_indices, row_numbers in table.exclusions:
        order = np.lexsort([row_numbers, file_indices])
        file_indices, row_numbers = file_indices[order], row_numbers[order]
        is_break = (np.diff(row_numbers) > 1) | (file_indices[1:] != file_indices[:-1])
        first, last = np.append(True, is_break), np.append(is_break, True)
        columns = file_indices[first], row_numbers[first], row_numbers[last], reason
        parts.append(pd.DataFrame(dict(zip(names, columns, strict=True))))
    ranges = pd.concat(parts).sort_values(names[:2], kind="stable", ignore_index=True)
    return ranges.assign(file=[table.file_names[index] for index in ranges.file])


def draw_time_series(log: SegmentedLog, task: Task) -> Figure:
    """Returns a figure with one panel per column, marking excluded rows and episode starts."""
    table = log.table
    names = [*task.action_names, *filter(None, [table.reward_name])][: _MAX_PANELS // 2]
    names = [*task.observation_names[: _MAX_PANELS - len(names)], *names]
    figure = Figure((11, 0.8 + 1.5 * len(names)), layout="constrained")
    panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    # A long log is drawn as the extremes of each bin, so that no spike is lost.
    bins = np.arange(0, len(table), -(-len(table) // _MAX_POINTS))
    is_start = np.isin(np.arange(len(table)), log.find_episodes()[1:, 0])
    marks = {"excluded, or after a gap": (table.find_excluded_rows(), "C3", 2)}
    marks["episode start"] = is_start, "0.7", 1
    for axes, name in zip(panels, names, strict=True):
        values = np.where(np.isfinite(table.columns[name]), table.columns[name], np.nan)
        extremes = np.column_stack([x.reduceat(values, bins) for x in (np.fmin, np.fmax)])
        axes.plot(np.repeat(bins, 2), extremes.ravel(), linewidth=0.7, zorder=3)
        axes.set_title(name, loc="left", fontsize="medium", parse_math=False)
        for label, (mask, color, order) in marks.items():
            positions = bins[np.logical_or.reduceat(mask, bins)]
            transform = axes.get_xaxis_transform()
            axes.vlines(positions, 0, 1, color, label=label, transform=transform, zorder=order)
    panels[-1].set_xlabel(f"sample index (period: {log.describe_period()})")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    return figure


def _format_report(log: SegmentedLog, task: Task, excluded: pd.DataFrame) -> str:
    table, episodes = log.table, log.find_episodes()
    lengths = np.diff(episodes)[:, 0]
    lines = [log.describe_counts(), "", _describe_columns(table, task), ""]
    lines += [f"Period: {log.describe_period()}", *table.notes, ""]
    lines.append(f"Episodes: {len(episodes):,}")
    if len(episodes):
        lines[-1] += (
            f", of {lengths.min():,} to {lengths.max():,} steps "
            f"(median {np.median(lengths):,.0f}). "
            f"Terminated: {int(log.steps.terminated[log.is_used].sum()):,}."
        )
    for start, stop in episodes[:_MAX_PRINTED_EPISODES]:
        first, last = table.label_row(start), table.label_row(stop)
        lines.append(f"  row {first} to row {last}: {stop - start:,} steps")
    lines += ["  and more"] * (len(episodes) > _MAX_PRINTED_EPISODES)

    lines += ["", "Excluded rows:" + " none" * excluded.empty]
    for file, first, last, reason in excluded[:_MAX_PRINTED_RANGES].itertuples(index=False):
        rows = f"row {first}" if first == last else f"rows {first} to {last}"
        suffix = f" of {Path(file).name}" if len(table.file_names) > 1 else ""
        lines.append(f"  {rows}{suffix}: {reason}")
    if (count := len(excluded) - _MAX_PRINTED_RANGES) > 0:
        lines.append(f"  and {count:,} more, which excluded-rows.csv lists")

    lines += ["", "Excitation (fraction of the standard deviation independent of the state):"]
    lines += [f"  {excitation.describe()}" for excitation in log.excitations]
    lines += ["\n" + textwrap.fill(f"Warning: {warning}", 100) for warning in table.warnings]
    return "\n".join(lines)


def _describe_columns(table: Table, task: Task) -> str:
    roles = dict.fromkeys(task.observation_names, "observation")
    roles |= dict.fromkeys(task.column_settings.external, "external")
    roles |= dict.fromkeys(task.action_names, "action")
    roles |= {table.reward_name or "": "reward", table.terminated_name or "": "terminated"}
    rows = []
    for name, values in table.columns.items():
        finite = values[np.isfinite(values)]
        extremes = [f"{x:.6g}" for x in (finite.min(), finite.max())] if len(finite) else ["", ""]
        rows.append([name, roles[name], *extremes, len(values) - len(finite)])
    if table.times is not None:
        extremes = [
            _format_time(x, table) for x in (np.nanmin(table.times), np.nanmax(table.times))
        ]
        rows.append([task.column_settings.time, "time", *extremes, np.isnan(table.times).sum()])
    if table.episode_name:
        rows.append([table.episode_name, "episode", "", "", ""])
    columns = ["column", "role", "minimum", "maximum", "missing"]
    return pd.DataFrame(rows, columns=columns).to_string(index=False)


def _format_time(time: float, table: Table) -> str:
    if not table.time_unit:
        return f"{time:.12g}"
    return str(np.datetime64(round(time), "s")).replace("T", " ").removeprefix("1900-01-01 ")
