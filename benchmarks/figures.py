"""Plots the paper's figures from the committed curves, and prints their tables for docs/results.md.

python benchmarks/figures.py
"""

from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from figure_runs import MAIN_TASKS, METHODS, OTHER_TASKS, PHASES, TRPO_CHECK_TASKS
from paths import FIGURES_DIRECTORY, RESULTS_DIRECTORY

from metrpo_tf.analysis.learning_curves import read_curves, summarize_curves
from metrpo_tf.analysis.plotting import plot_learning_curves

TARGET_FRACTIONS = 0.5, 0.9  # Fractions of ME-TRPO's final mean return.


def find_curves(
    experiment: str, methods: Sequence[str], tasks: Sequence[str] = (*MAIN_TASKS,)
) -> list[Path]:
    """Returns the paths of the committed results `EXPERIMENT/METHOD/TASK-SEED.csv`."""
    patterns = [f"{experiment}/{method}/{task}-*.csv" for task in tasks for method in methods]
    return [path for pattern in patterns for path in sorted(RESULTS_DIRECTORY.glob(pattern))]


def tabulate_final_returns(paths: Sequence[Path]) -> pd.DataFrame:
    """Returns the mean final return by method and task, with each seed's return in parentheses."""
    rows = [(x.name, x.task, x.table.eval_return.iloc[-1]) for x in read_curves(paths)]
    table = pd.DataFrame(rows, columns=["method", "task", "final_return"])
    returns = table.groupby(["method", "task"]).final_return
    cells = returns.agg(lambda x: f"{x.mean():.0f} ({', '.join(f'{y:.0f}' for y in x)})")
    return cells.unstack()


def tabulate_steps_to_target(paths: Sequence[Path]) -> pd.DataFrame:
    """Returns the real steps at which each mean curve first reaches each of `TARGET_FRACTIONS`."""
    summary, steps = summarize_curves(read_curves(paths), "real_steps", ["eval_return"]), {}
    for task, rows in summary.groupby("task", sort=False):
        final_return = rows[rows.group == "me-trpo"]["mean"].iloc[-1]
        for fraction in TARGET_FRACTIONS:
            target = fraction * final_return
            rows_at_target = rows[rows["mean"] >= target]
            steps[task, round(target)] = rows_at_target.groupby("group").real_steps.min()
    return pd.DataFrame(steps)


def plot_phase_times() -> pd.DataFrame:
    """Plots each phase's seconds per iteration. Returns each task's mean totals for a run."""
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained", sharey=True)
    totals = {}
    for task in *MAIN_TASKS, *OTHER_TASKS:
        if not (paths := find_curves("figures", ["me-trpo"], [task])):
            continue
        table = pd.concat(map(pd.read_csv, paths)).groupby("real_steps").mean()
        phase_seconds = table[PHASES].rename(columns=lambda name: name.removesuffix("_seconds"))
        iteration_seconds = table.wall_seconds.diff().fillna(table.wall_seconds)
        phase_seconds["start-up and checkpoints"] = iteration_seconds - phase_seconds.sum(axis=1)
        totals[task] = {**phase_seconds.sum(), "total": iteration_seconds.sum()}
        if task in MAIN_TASKS:
            panel = panels[[*MAIN_TASKS].index(task)]
            panel.stackplot(phase_seconds.index, phase_seconds.T, labels=phase_seconds.columns)
            panel.set(title=task, xlabel="real steps", ylabel="seconds per iteration")
            panel.margins(x=0)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.savefig(FIGURES_DIRECTORY / "phases.png", dpi=120)
    return pd.DataFrame(totals).T.round()


def main() -> None:
    optimizers = find_curves("same-models", ["trpo", "vpg", "bptt", "vine"])
    plot_learning_curves(optimizers, FIGURES_DIRECTORY / "same-models.png", "updates")
    ensemble_sizes = find_curves("figures", ["me-trpo", "single-model"])
    plot_learning_curves(
        ensemble_sizes, FIGURES_DIRECTORY / "model-bias.png", ys=["eval_return", "imagined_return"]
    )
    baselines = find_curves("figures", ["me-trpo", "vanilla", "model-free", "sac"])
    plot_learning_curves(baselines, FIGURES_DIRECTORY / "real-steps.png", log_x=True)
    other_tasks = find_curves("figures", ["me-trpo"], OTHER_TASKS)
    plot_learning_curves(other_tasks, FIGURES_DIRECTORY / "other-tasks.png")
    trpo_check = find_curves("trpo-check", ["model-free", "sb3-contrib"], TRPO_CHECK_TASKS)
    plot_learning_curves(trpo_check, FIGURES_DIRECTORY / "trpo-check.png")

    for table in (
        tabulate_final_returns(find_curves("figures", [*METHODS, "sac"])),
        tabulate_final_returns(optimizers),
        tabulate_steps_to_target(baselines),
        plot_phase_times(),
        tabulate_final_returns(other_tasks),
        tabulate_final_returns(trpo_check),
    ):
        print(f"\n{table.to_string()}")


if __name__ == "__main__":
    main()
