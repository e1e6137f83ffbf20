"""Plots learning curves, and optionally writes their summary as a CSV file."""

import itertools
import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from matplotlib.typing import ColorType

from metrpo_tf.analysis.learning_curves import read_curves, summarize_curves
from metrpo_tf.console import logger
from metrpo_tf.errors import UserError
from metrpo_tf.storage import atomic_io

_IMAGE_SUFFIXES = ".png", ".svg", ".pdf"
_MAX_PANELS, _MAX_PANELS_PER_ROW = 60, 3


def plot_learning_curves(
    paths: Sequence[str | Path],
    out: str | Path,
    x: str = "real_steps",
    ys: Sequence[str] = ("eval_return",),
    log_x: bool = False,
    csv: str | Path | None = None,
) -> pd.DataFrame:
    """Plots a panel per task and metric, with a line per group of runs with equal settings.

    Args:
        paths: Directories that contain runs, or CSV files named `GROUP/TASK-SEED.csv`.
        out: The image file to write.
        x: The metrics column on the x axis.
        ys: The metrics columns to plot.
        log_x: If True, the x axis is logarithmic.
        csv: If given, the summary is also written to this file.

    Returns:
        The summary table from `summarize_curves`.
    """
    out = Path(out).expanduser()
    if out.suffix.lower() not in _IMAGE_SUFFIXES:
        raise UserError(f"--out={out} must end in one of {', '.join(_IMAGE_SUFFIXES)}.")
    if not paths:
        raise UserError("No paths were given. Pass run directories, or a parent directory of runs.")
    curves = read_curves(paths)
    if csv and Path(csv).expanduser().resolve() in [curve.csv_path for curve in curves]:
        raise UserError(f"--csv={csv} would overwrite an input file. Use a different path.")
    summary = summarize_curves(curves, x, ys)
    panels = summary.groupby(["task", "figure"], sort=False)
    if len(panels) > _MAX_PANELS:
        raise UserError(f"The plot has {len(panels)} panels, but the maximum is {_MAX_PANELS}.")

    column_count = len(ys) if len(ys) > 1 else min(len(panels), _MAX_PANELS_PER_ROW)
    row_count = math.ceil(len(panels) / column_count)
    legend_lines = max(sum(len(_wrap_label(x)) for x in rows.group.unique()) for _, rows in panels)
    size = max(5 * column_count, 6.4), (3.8 + 0.2 * legend_lines) * row_count
    palette = matplotlib.color_sequences["tab10"] + matplotlib.color_sequences["tab20b"]
    colors = dict(zip(summary.group.unique(), itertools.cycle(palette)))
    with matplotlib.rc_context({"text.parse_math": False}):  # A `$` in a name is literal text.
        figure = Figure(size, layout="constrained")
        for panel_number, ((task, y), rows) in enumerate(panels, 1):
            axes = figure.add_subplot(row_count, column_count, panel_number, title=task)
            axes.set(xlabel=x.replace("_", " "), ylabel=y.replace("_", " "))
            _draw_panel(axes, rows, x, colors, log_x)
        with atomic_io.write_atomically(out) as temporary_path:
            figure.savefig(temporary_path, dpi=120)
    logger.info(f"Plot: {out}")

    if csv:
        atomic_io.write_table(Path(csv).expanduser(), summary)
        logger.info(f"Summary: {csv}")
    return summary


def _draw_panel(
    axes: Axes, rows: pd.DataFrame, x: str, colors: Mapping[str, ColorType], log_x: bool
) -> None:
    """Draws each group's mean and min-max band. The mean is dotted where seeds are missing."""
    lines, labels = [], []
    for label, group in rows.groupby("group", sort=False):
        seed_count, color = int(group.seeds.max()), colors[label]
        complete_mean = group["mean"].where(group.seeds == seed_count)
        marker = "o" if complete_mean.count() == 1 else None
        axes.fill_between(
            group[x], group["min"], group["max"], alpha=0.15, linewidth=0, color=color
        )
        axes.plot(group[x], group["mean"], ":", color=color)
        lines += axes.plot(group[x], complete_mean, marker=marker, color=color)
        suffix = f" ({seed_count} seed{'s' * (seed_count != 1)})"
        labels.append("\n".join(_wrap_label(label)) + suffix)
    axes.legend(lines, labels, fontsize="small", loc="upper left", bbox_to_anchor=(0, -0.17))
    axes.grid(alpha=0.3)
    if log_x:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:,.10g}")  # The default needs mathtext, which is off.
        axes.xaxis.set_minor_formatter(NullFormatter())
        if rows[x].max() < 50 * rows[x].min():
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))


def _wrap_label(label: str) -> list[str]:
    """Splits a legend label into lines, between settings where possible."""
    return textwrap.wrap(label.replace(" = ", "\xa0=\xa0"), 52)
