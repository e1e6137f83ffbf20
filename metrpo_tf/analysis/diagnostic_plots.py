"""The plots of `metrpo diagnose`."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from metrpo_tf.agents.model_errors import Trajectories

_MAX_BARS, _MAX_COLUMN_PANELS = 60, 11


def draw_errors(names: Sequence[str], relative_errors: np.ndarray) -> Figure:
    """Draws a bar chart of the columns' relative one-step errors `[C]`, or of the 60 largest."""
    indices = np.sort(np.argsort(-relative_errors)[:_MAX_BARS])
    figure = Figure((7, 1.3 + 0.22 * len(indices)), layout="constrained")
    axes = figure.add_subplot(title="One-step prediction error")
    bars = axes.barh([names[index] for index in indices], 100 * relative_errors[indices])
    axes.bar_label(bars, fmt=" %.1f")
    axes.set(xlabel="RMSE, in % of the std of the column's change", ylim=(len(indices) - 0.4, -0.6))
    axes.margins(x=0.12)
    return figure


def draw_trajectories(
    names: Sequence[str],
    relative_errors: np.ndarray,
    trajectories: Trajectories,
    error: np.ndarray,
    disagreement: np.ndarray,
) -> Figure:
    """Draws the open-loop error by step, and the first trajectory in the least accurate columns.

    Args:
        names: The names of the C predicted columns.
        relative_errors: The one-step errors `[C]`, which select the columns to draw.
        trajectories: The real trajectories and each ensemble member's open-loop predictions.
        error: The open-loop error `[T + 1]` over all trajectories and columns.
        disagreement: The ensemble disagreement `[T + 1]`, in standard deviations like `error`.
    """
    indices = np.sort(np.argsort(-relative_errors)[:_MAX_COLUMN_PANELS])
    column_count = 2 if len(indices) <= 3 else 3
    grid = math.ceil((len(indices) + 1) / column_count), column_count
    figure = Figure((4 * column_count, 0.4 + 2.5 * grid[0]), layout="constrained")
    axes = figure.add_subplot(*grid, 1, title="all trajectories and columns")
    axes.plot(error, "C3", label="error")
    axes.plot(disagreement, "C0--", label="ensemble disagreement")
    axes.set(xlabel="steps ahead", ylabel="standard deviations")
    axes.legend()
    for panel_number, index in enumerate(indices, 2):
        axes = figure.add_subplot(*grid, panel_number, title=names[index], xlabel="steps ahead")
        real, predicted = trajectories.real[:, 0, index], trajectories.predicted[:, :, 0, index]
        axes.fill_between(range(len(real)), predicted.min(1), predicted.max(1), alpha=0.2)
        lines = axes.plot(predicted, "C0", linewidth=0.7)[:1] + axes.plot(real, "k")
        if margin := 2 * np.ptp(real):  # A diverging member must not determine the axis limits.
            low, high = axes.get_ylim()
            axes.set_ylim(max(low, real.min() - margin), min(high, real.max() + margin))
    figure.legend(lines, ["ensemble members", "real"], loc="outside lower center", ncols=2)
    return figure


def draw_returns(metrics: pd.DataFrame, imagined_horizon: int, real_horizon: int) -> Figure:
    """Draws the imagined and the real returns in `metrics`, with their horizons in the legend."""
    figure = Figure((6.4, 4), layout="constrained")
    x = "iteration" if metrics.real_steps.duplicated().any() else "real_steps"
    axes = figure.add_subplot(title="Imagined return", xlabel=x.replace("_", " "))
    label = f"imagined, up to {imagined_horizon} steps"
    axes.plot(metrics[x], metrics.imagined_return, "C0.--", label=label)
    if len(rows := metrics.dropna(subset="eval_return")):
        axes.set_title("Imagined and real return")
        axes.plot(rows[x], rows.eval_return, "ko-", label=f"real, up to {real_horizon} steps")
    axes.locator_params(axis="x", integer=True)
    axes.legend()
    axes.grid(alpha=0.3)
    return figure


def draw_controller_returns(logged: np.ndarray, imagined: np.ndarray) -> Figure:
    """Draws a scatter plot of the imagined against the logged returns `[B]` of log segments."""
    figure = Figure((5, 4.5), layout="constrained")
    axes = figure.add_subplot(title="Controller return per log segment")
    axes.plot(logged, imagined, "o", alpha=0.7)
    axes.axline((logged.mean(), logged.mean()), slope=1, color="k", linewidth=0.7)
    axes.set(xlabel="logged", ylabel="imagined")
    return figure


def draw_reward_and_termination(
    real_reward: np.ndarray, predicted_reward: np.ndarray, confusion: np.ndarray
) -> Figure:
    """Draws a scatter plot of rewards `[B]`, and the termination confusion matrix `[2, 2]`.

    The rows of `confusion` are the real classes, and its columns are the predicted classes.
    """
    figure = Figure((9, 4), layout="constrained")
    axes = figure.add_subplot(1, 2, 1, title="Reward", xlabel="real", ylabel="predicted")
    axes.plot(real_reward, predicted_reward, ".", markersize=3, alpha=0.4)
    axes.axline((real_reward.mean(), real_reward.mean()), slope=1, color="k", linewidth=0.7)
    axes = figure.add_subplot(1, 2, 2, title="Termination", xlabel="predicted", ylabel="real")
    axes.imshow(np.log1p(confusion), "Blues", vmin=0, vmax=2 * np.log1p(confusion.max()))
    for (row, column), count in np.ndenumerate(confusion):
        axes.text(column, row, str(count), horizontalalignment="center")
    axes.set_xticks([0, 1], ["non-terminal", "terminal"])
    axes.set_yticks([0, 1], ["non-terminal", "terminal"])
    return figure
