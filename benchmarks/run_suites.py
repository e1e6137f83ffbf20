"""Trains and scores the benchmark's tasks, seed by seed, on Linux.

python benchmarks/run_suites.py gymnasium control small
python benchmarks/run_suites.py hopper walker-run --seeds 1 2 3 --label low-noise \\
    --gin_bindings 'GaussianEnsemble.noise = 0.5'

The same command continues an interrupted benchmark: it skips each run whose CSV exists, and
resumes the others. To repeat a run after a code change, delete its CSV and its run directory.
"""

import argparse
import os
import queue
import re
import signal
import sys
from multiprocessing.pool import ThreadPool
from pathlib import Path

from paths import REPOSITORY_ROOT, RESULTS_DIRECTORY
from result_files import (
    MAIN_LABEL,
    MixedResults,
    Results,
    collect_bindings,
    get_result_directory,
    read_results,
)
from single_run import RunFailure, Variant, compute_preset_digest, execute_run
from suites import FIRST_TEST_SEED, SUITES, TASKS, Task

_RESERVED_SETTINGS = r"\b(Agent\.seed|Task\.(env|action_repeat)|Run\.(real_steps|target_return))\b"


def list_runs(names: list[str], seeds: list[int] | None) -> list[tuple[Task, int]]:
    """Returns the runs of the suites and tasks in `names`, ordered by seed."""
    runs = [
        (task, seed)
        for suite_name, suite in SUITES.items()
        for task in suite.tasks
        if suite_name in names or task.name in names
        for seed in set(seeds or suite.seeds)
    ]
    return sorted(runs, key=lambda run: run[1])


def check_variant(results: Results, label: str, variant: Variant) -> None:
    """Raises `MixedResults` unless `results` are empty or have the bindings of `variant`."""
    if stored := collect_bindings(results) - {variant.format_bindings()}:
        raise MixedResults(
            f"The label {label!r} has results with the bindings {stored.pop()!r}, but this command "
            f"has {variant.format_bindings()!r}. Use another --label."
        )


def warn_about_changed_presets(results: Results, tasks: list[Task]) -> None:
    for task in tasks:
        digest = compute_preset_digest(task.preset)
        if seeds := [seed for seed, x in results[task.name].items() if x.preset_digest != digest]:
            print(
                f"Warning: the results of {task.name} with seeds {seeds} lack the preset_digest of "
                f"the current {task.preset}. Delete their CSV files to repeat them.",
                file=sys.stderr,
            )


def execute_runs(runs: list[tuple[Task, int]], variant: Variant, args: argparse.Namespace) -> int:
    """Executes `runs` in order, `args.parallel` at a time. Returns the number of failures."""
    core_ids = os.sched_getaffinity(0)
    free_core_ids: queue.SimpleQueue[int] = queue.SimpleQueue()
    for core_id in core_ids:
        free_core_ids.put(core_id)
    thread_count = min(args.parallel, len(runs))

    def pin_thread() -> None:
        # With spare cores, the OS chooses the idle ones, since another benchmark may be running.
        if thread_count == len(core_ids):
            os.sched_setaffinity(0, [free_core_ids.get()])  # Subprocesses inherit it.

    def try_run(run: tuple[Task, int]) -> bool:
        task, seed = run
        path = get_result_directory(args.results, args.label, task) / f"{task.name}-{seed}.csv"
        try:
            score = execute_run(task, seed, variant, args.runs.resolve() / args.label, path)
        except (RunFailure, OSError) as error:
            print(f"{task.name}, seed {seed} failed: {error}", file=sys.stderr)
            return False
        print(f"{task.name}, seed {seed}: {score:.1f}", flush=True)
        return True

    with ThreadPool(thread_count, pin_thread) as pool:
        return pool.map(try_run, runs, chunksize=1).count(False)


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    core_count = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_argument = parser.add_argument
    names = [*SUITES, *TASKS]
    add_argument("names", nargs="+", choices=names, metavar="NAME", help=", ".join(names))
    add_argument("--seeds", type=int, nargs="+", help="default: each suite's test seeds")
    add_argument("--parallel", type=int, default=core_count, help="concurrent runs, one per core")
    add_argument("--label", default=MAIN_LABEL, help="the name of a variant")
    add_argument("--gin_bindings", action="append", default=[], help="repeatable; needs --label")
    add_argument("--real_steps", type=int, help="overrides the tasks' budgets; needs --label")
    add_argument("--results", type=Path, default=RESULTS_DIRECTORY, help="the CSV root directory")
    add_argument(
        "--runs",
        type=Path,
        default=REPOSITORY_ROOT / "runs/benchmark",
        help="the parent of the run directories",
    )
    args = parser.parse_args(arguments)
    if not 1 <= args.parallel <= core_count:
        parser.error(f"--parallel must be from 1 to the {core_count} available cores.")
    if args.real_steps is not None and args.real_steps < 1:
        parser.error("--real_steps must be positive.")
    if not re.fullmatch(r"\w[\w.+=-]*", args.label):
        parser.error(f"--label={args.label!r} must be a name of letters, digits and _.+=-.")
    if args.label == MAIN_LABEL and (args.gin_bindings or args.real_steps):
        parser.error("--gin_bindings and --real_steps require a --label.")
    if args.label != MAIN_LABEL and (not args.seeds or max(args.seeds) >= FIRST_TEST_SEED):
        parser.error(f"--label requires --seeds below the first test seed, {FIRST_TEST_SEED}.")
    if match := re.search(_RESERVED_SETTINGS, " ".join(args.gin_bindings)):
        parser.error(f"--gin_bindings must not set {match[0]}, which the benchmark controls.")
    return args


def main() -> None:
    # Python's handler would leave the pool starting new runs. All results are written atomically.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    args = parse_arguments(sys.argv[1:])
    variant = Variant(args.gin_bindings, args.real_steps)
    try:
        results = read_results(args.results, args.label)
        check_variant(results, args.label, variant)
    except MixedResults as error:
        sys.exit(f"Error: {error}")
    runs = list_runs(args.names, args.seeds)
    warn_about_changed_presets(results, list(dict.fromkeys(task for task, _ in runs)))
    pending = [(task, seed) for task, seed in runs if seed not in results[task.name]]
    print(f"{len(pending)} of {len(runs)} runs are pending.", flush=True)
    if pending and (failure_count := execute_runs(pending, variant, args)):
        sys.exit(f"Error: {failure_count} of the runs failed. Repeat the command to retry them.")


if __name__ == "__main__":
    main()
