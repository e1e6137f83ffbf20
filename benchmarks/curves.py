"""Plots the learning curves of docs/results.md from the committed results.

python benchmarks/curves.py
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from paths import FIGURES_DIRECTORY, RESULTS_DIRECTORY
from references import REFERENCES
from result_files import MAIN_LABEL, list_test_seeds, read_curves, read_results
from suites import SUITES

PEER_LABELS = {"sb3": "SB3 SAC", "sbx": "SBX SAC"}


def plot_paper_curves() -> Figure:
    """Plots the real and the model return of two `paper/` presets against real steps."""
    figure, panels = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    for panel, task in zip(panels, ["half_cheetah", "swimmer"], strict=True):
        table = pd.read_csv(RESULTS_DIRECTORY / f"paper/{task}.csv")
        panel.plot(table.real_steps, table.eval_return, "o-", label="real")
        panel.plot(table.real_steps, table.imagined_return, "o--", label="imagined")
        panel.set(title=f"paper/{task}.gin", xlabel="real steps", ylabel="return")
        panel.locator_params("x", nbins=5)
        panel.legend()
    return figure


def plot_suite_curves(suite_name: str, column_count: int, results_root: Path) -> Figure:
    """Plots a panel per task, with each test seed's curve and score, SAC and the references."""
    suite, results = SUITES[suite_name], read_results(results_root, MAIN_LABEL)
    seeds = list_test_seeds(suite, results)
    figure, panels = plt.subplots(
        2, column_count, figsize=(2 + 3 * column_count, 6), layout="constrained"
    )
    lines = {}
    for panel, task in zip(panels.flat, suite.tasks, strict=True):
        runs = [results[task.name][seed] for seed in seeds if seed in results[task.name]]
        for run in runs:
            lines["ME-TRPO"] = _plot_curve(panel, run.curve, "C0")
            (lines["its score on 20 new resets"],) = panel.plot(run.real_steps, run.score, "C0.")
        for index, (peer, label) in enumerate(PEER_LABELS.items(), 1):
            for curve in read_curves(results_root / peer, task.name).values():
                lines[label] = _plot_curve(panel, curve, f"C{index}")
        for index, (method, _, returns) in enumerate(REFERENCES[suite_name], 3):
            if task.name in returns:
                label = f"{method} at the last step of ME-TRPO"
                lines[label] = panel.axhline(returns[task.name], color=f"C{index}", linestyle="--")
        title = f"{task.title}\n{len(runs)} of {len(seeds)} seeds"
        panel.set(title=title, xlabel="real steps", ylabel="return")
        panel.set_xlim(0, max(panel.get_xlim()[1], 1.04 * task.real_steps))
        panel.locator_params("x", nbins=4)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=3)
    return figure


def _plot_curve(panel: Axes, curve: pd.DataFrame, color: str) -> Line2D:
    points = curve[["real_steps", "eval_return"]].dropna().to_numpy().T
    return panel.plot(*points, color, linewidth=1.2)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--results", type=Path, default=RESULTS_DIRECTORY, help="the CSV root directory"
    )
    parser.add_argument("--out", type=Path, default=FIGURES_DIRECTORY, help="output directory")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    plot_paper_curves().savefig(args.out / "paper-curves.png")
    plot_suite_curves("gymnasium", 3, args.results).savefig(args.out / "fast-curves.png")
    plot_suite_curves("control", 5, args.results).savefig(args.out / "control-curves.png")


if __name__ == "__main__":
    main()
