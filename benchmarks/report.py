"""Prints the benchmark's Markdown tables from its CSV files.

python benchmarks/report.py
python benchmarks/report.py --label short-runs --suites control

The tables describe one label, and compare the other labels with it. Intervals are 95% bootstrap
intervals. CPU seconds and MB are the maximum over the seeds.
"""

import argparse
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from paths import RESULTS_DIRECTORY
from references import REFERENCES
from result_files import (
    MAIN_LABEL,
    MixedResults,
    Results,
    Run,
    collect_bindings,
    collect_seeds,
    list_test_seeds,
    list_variant_labels,
    read_curves,
    read_results,
)
from score_statistics import (
    Statistic,
    compute_interval,
    compute_iqm,
    compute_largest_drop,
    compute_mean,
)
from suites import SUITES

MISSING = "missing"


def format_number(value: float | None, digits: int = 0) -> str:
    if value is None or np.isnan(value):
        return MISSING
    return f"{value:z.{digits}f}".replace("-", "−")


def format_numbers(values: Iterable[float | None]) -> str:
    return ", ".join(map(format_number, values))


def format_estimate(
    statistic: Statistic, task_scores: Sequence[np.ndarray], digits: int = 0
) -> str:
    """Returns the statistic, followed by its interval if there are enough seeds."""
    text = format_number(float(statistic(task_scores)), digits)
    if interval := compute_interval(statistic, task_scores):
        text += f" [{', '.join(format_number(bound, digits) for bound in interval)}]"
    return text


def print_table(columns: Sequence[str], rows: Iterable[dict[str, str]]) -> None:
    """Prints a Markdown table. A cell that its row lacks is shown as missing."""
    cells = ([row.get(name, MISSING) for name in columns] for row in rows)
    for line in columns, ["---"] * len(columns), *cells:
        print("|", " | ".join(line), "|")
    print()


def print_task_table(suite_name: str, results: Results, seeds: list[int]) -> None:
    """Prints a row per task, whose lists are in the order of `seeds`."""
    references, rows, notes = REFERENCES[suite_name], [], []
    for task in SUITES[suite_name].tasks:
        runs = [results[task.name].get(seed) for seed in seeds]
        row = {x.method: str(x.returns.get(task.name, "none")) for x in references}
        row["task"] = task.title
        if finished := [run for run in runs if run]:
            row |= _summarize_runs(runs)
        rows.append(row)
        if finished and task.name == "half_cheetah":
            counts = format_numbers(run.flipped_episodes if run else None for run in runs)
            notes.append(f"{task.title}'s episodes that end on its back, of 20: {counts}.")
        if len(digests := {run.preset_digest for run in finished}) > 1:
            notes.append(f"**{task.title} mixes versions of its preset: {sorted(digests)}.**")
    columns = ["task", "real steps", "scores", "mean", "IQM", "worst"]
    columns += [*(x.method for x in references), "largest drop", "CPU seconds", "MB"]
    print_table(columns, rows)
    notes += [f"{x.method}: {x.source}." for x in references]
    print("".join(f"- {note}\n" for note in notes), end="\n" if notes else "")


def _summarize_runs(runs: Sequence[Run | None]) -> dict[str, str]:
    finished = [run for run in runs if run]
    scores = np.array([run.score for run in finished])
    drops = (compute_largest_drop(run.curve.eval_return) if run else None for run in runs)
    return {
        "real steps": f"{finished[0].real_steps:,}",
        "scores": format_numbers(run.score if run else None for run in runs),
        "mean": f"**{format_number(scores.mean())}**",
        "IQM": format_estimate(compute_iqm, [scores]),
        "worst": format_number(scores.min()),
        "largest drop": format_numbers(drops),
        "CPU seconds": format_number(max(run.seconds for run in finished)),
        "MB": format_number(max(run.peak_megabytes for run in finished)),
    }


def print_suite_summary(suite_name: str, results: Results, seeds: list[int]) -> None:
    """Prints statistics over the tasks that have results, beside the references on those tasks."""
    tasks = SUITES[suite_name].tasks
    scores = {
        task.name: np.array(values)
        for task in tasks
        if (values := [run.score for seed, run in results[task.name].items() if seed in seeds])
    }
    if not (scores and REFERENCES[suite_name]):
        return
    run_count = sum(map(len, scores.values()))
    print(
        f"Mean over {len(scores)} of {len(tasks)} tasks, from {run_count} of "
        f"{len(tasks) * len(seeds)} runs: {format_estimate(compute_mean, [*scores.values()])}.\n"
    )
    rows = []
    for method, _, returns in REFERENCES[suite_name]:
        row = {"reference": method}
        if names := [name for name in scores if name in returns]:
            row["common tasks"] = f"{len(names)} of {len(tasks)}"
            row["its mean"] = format_number(float(np.mean([returns[name] for name in names])))
            row["our mean"] = format_estimate(compute_mean, [scores[name] for name in names])
            ratios = [scores[name] / returns[name] for name in names if returns[name]]
            has_zero = len(ratios) < len(names)
            row["IQM of score / reference"] = (
                "undefined" if has_zero else format_estimate(compute_iqm, ratios, 2)
            )
        rows.append(row)
    print_table(
        ["reference", "common tasks", "its mean", "our mean", "IQM of score / reference"], rows
    )


def print_comparison(suite_name: str, variant: Results, baseline: Results) -> None:
    """Prints the variant's scores minus the baseline's, on the seeds that both have."""
    rows, normalized_differences = [], []
    variant_seeds = collect_seeds(SUITES[suite_name], variant)
    reference = next(iter(REFERENCES[suite_name]), None)
    for task in SUITES[suite_name].tasks:
        runs, baseline_runs = variant[task.name], baseline[task.name]
        rows.append(row := {"task": task.title, "notes": ""})
        for role, role_runs in ("baseline", baseline_runs), ("variant", runs):
            if absent_seeds := sorted(variant_seeds - role_runs.keys()):
                row["notes"] += f"The {role} lacks seeds {format_numbers(absent_seeds)}. "
        if not (seeds := sorted(runs.keys() & baseline_runs.keys())):
            continue
        pairs = [(runs[seed], baseline_runs[seed]) for seed in seeds]
        if any(run.real_steps != other.real_steps for run, other in pairs):
            row["notes"] += "The real steps differ."
            continue
        if any(run.preset_digest != other.preset_digest for run, other in pairs):
            row["notes"] += "The preset versions differ."
        scores, baseline_scores = np.array([[run.score for run in pair] for pair in pairs]).T
        row["common seeds"] = format_numbers(seeds)
        row["baseline"] = _format_with_mean(baseline_scores)
        row["variant"] = _format_with_mean(scores)
        row["difference"] = format_estimate(compute_mean, [scores - baseline_scores])
        if reference and task.name in reference.returns:
            normalized_differences.append((scores - baseline_scores) / reference.returns[task.name])
    print_table(["task", "common seeds", "baseline", "variant", "difference", "notes"], rows)
    if reference and normalized_differences:
        print(
            f"Mean of difference / {reference.method} over {len(normalized_differences)} of "
            f"{len(rows)} tasks: {format_estimate(compute_mean, normalized_differences, 2)}.\n"
        )


def print_sac_table(root: Path, results: Results) -> None:
    """Prints the CPU time that each test seed takes to reach SAC's best return, and SAC's time."""
    suite, rows = SUITES["gymnasium"], []
    seeds = list_test_seeds(suite, results)
    for task in suite.tasks:
        rows.append(row := {"task": task.title})
        peer_curves = [read_curves(root / x, task.name) for x in ("sb3", "sbx", "sb3-timing")]
        if not all(peer_curves):
            continue
        sb3, sbx, timing = (curves[min(curves)] for curves in peer_curves)
        # Extrapolated from SAC's fastest interval, so machine load cannot inflate the ratio.
        seconds_per_step = (timing.seconds.diff() / timing.real_steps.diff()).min()
        sac_seconds = seconds_per_step * sb3.real_steps.max()
        row["SB3 best"] = format_number(sb3.eval_return.max())
        row["SBX best"] = format_number(sbx.eval_return.max())
        row["SB3, s"] = format_number(sac_seconds)
        if curves := [run.curve for seed, run in results[task.name].items() if seed in seeds]:
            target = max(sb3.eval_return.max(), sbx.eval_return.max())
            seconds = np.array([x.seconds[x.eval_return >= target].min() for x in curves])
            row["ME-TRPO, s"] = _format_with_mean(seconds).replace(MISSING, "never")
            row["ratio"] = format_number(sac_seconds / seconds.mean(), 1).replace(MISSING, "none")
        row["seeds"] = f"{len(curves)} of {len(seeds)}"
    print_table(["task", "SB3 best", "SBX best", "SB3, s", "seeds", "ME-TRPO, s", "ratio"], rows)


def _format_with_mean(values: np.ndarray) -> str:
    return f"**{format_number(values.mean())}** ({format_numbers(values)})"


def _describe_label(label: str, results: Results) -> str:
    return " ".join([label, *(f"(`{text}`)" for text in collect_bindings(results) if text)])


def print_report(
    root: Path, label: str, suite_names: Sequence[str], seeds: list[int] | None
) -> None:
    """Prints the tables of `label`, and the comparison of every other variant with it."""
    results = read_results(root, label)
    variants = {x: read_results(root, x) for x in list_variant_labels(root) if x != label}
    for name in suite_names:
        suite = SUITES[name]
        label_seeds = (
            list_test_seeds(suite, results)
            if label == MAIN_LABEL
            else collect_seeds(suite, results)
        )
        suite_seeds = sorted(set(seeds or label_seeds))
        print(f"## {suite.title}: {_describe_label(label, results)}\n")
        print(f"Seeds: {format_numbers(suite_seeds) or MISSING}.\n")
        print_task_table(name, results, suite_seeds)
        print_suite_summary(name, results, suite_seeds)
        for variant_label, variant in variants.items():
            if collect_seeds(suite, variant):
                print(f"### {_describe_label(variant_label, variant)} against {label}\n")
                print_comparison(name, variant, results)
    if label == MAIN_LABEL and "gymnasium" in suite_names:
        print("## Time against SAC\n")
        print_sac_table(root, results)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_argument = parser.add_argument
    add_argument("--label", default=MAIN_LABEL, help="the baseline of the comparisons")
    add_argument("--suites", nargs="+", choices=SUITES, default=[*SUITES])
    add_argument("--seeds", type=int, nargs="+", help="default: the test seeds, or a variant's own")
    add_argument("--results", type=Path, default=RESULTS_DIRECTORY, help="the CSV root directory")
    args = parser.parse_args()
    if args.label not in (labels := [MAIN_LABEL, *list_variant_labels(args.results)]):
        parser.error(f"--label={args.label!r} has no results. Choose from {', '.join(labels)}.")
    try:
        print_report(args.results, args.label, args.suites, args.seeds)
    except MixedResults as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
