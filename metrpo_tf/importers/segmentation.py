"""The pipeline from the files of a log to its episodes."""

from typing import NamedTuple

import numpy as np

from metrpo_tf.console import logger
from metrpo_tf.data.excitation import Excitation, measure_excitation
from metrpo_tf.data.transitions import Transitions, select_steps
from metrpo_tf.errors import UserError
from metrpo_tf.importers import alignment, datasets, missing_values, ordering, reading, sampling
from metrpo_tf.importers.function_values import apply_task_functions
from metrpo_tf.importers.signals import split_windows
from metrpo_tf.importers.sources import list_files
from metrpo_tf.importers.table import Logs, Table
from metrpo_tf.tasks.task import Task

_MIN_STEPS = 100
_MAX_ROUNDING_ERROR = 0.1  # The error that float32 may add to a column's changes, relative to them.


class SegmentedLog(NamedTuple):
    """A table, its steps `[N - 1]` and their masks. Step i leads from row i to row i + 1."""

    table: Table
    period: float | None
    steps: Transitions
    is_used: np.ndarray
    # Step i is terminal because step i + 1 terminated and its next observation was not logged.
    has_shifted_termination: np.ndarray
    is_gap: np.ndarray
    is_missing: np.ndarray  # A mask of the rows `[N]`.
    excitations: list[Excitation]

    def find_episodes(self) -> np.ndarray:
        """Returns the start and stop index `[episodes, 2]` of each run of used steps."""
        return np.flatnonzero(np.diff(self.is_used, prepend=False, append=False)).reshape(-1, 2)

    def describe_counts(self) -> str:
        """Returns the numbers of rows, steps, episodes, gaps and rows with missing values."""
        return (
            f"{len(self.table):,} rows give {self.is_used.sum():,} steps in "
            f"{len(self.find_episodes()):,} episode(s). "
            f"Gaps in time: {self.table.describe_rows(np.append(False, self.is_gap))}. "
            f"Rows with missing values: {self.table.describe_rows(self.is_missing)}."
        )

    def describe_period(self) -> str:
        """Returns the period with its unit."""
        return f"{self.period:.4g}{self.table.time_unit}" if self.period else "one row"


def read_episodes(logs: Logs, task: Task) -> list[Transitions]:
    """Returns the episodes of `logs`, and logs a short form of the `metrpo inspect` report."""
    log = segment_log(logs, task)
    for warning in log.table.warnings:
        logger.warning(warning)
    episodes = build_episodes(log, task)
    excitations = ", ".join(excitation.describe() for excitation in log.excitations)
    lines = log.describe_counts(), f"Period: {log.describe_period()}. Excitation: {excitations}."
    logger.info("Logs: " + "\n  ".join([*lines, *log.table.notes]))
    return episodes


def segment_log(logs: Logs, task: Task) -> SegmentedLog:
    """Reads `logs` and selects the steps to use. Warnings are collected in the table."""
    table = _read_source(logs, task)
    ordering.order_rows(table)
    missing_values.remove_invalid_values(table, task, logs)
    _convert_to_float32(table)
    if not table.has_exact_transitions:
        missing_values.hold_sparse_columns(table, task)
        missing_values.remove_dropouts(table, task)
    _check_action_bounds(table, task)
    period, is_gap = sampling.regularize_sampling(table, task, logs)
    alignment.align_columns(table, task, logs, is_gap)
    return _segment_table(table, task, period, is_gap & ~table.find_boundaries())


def build_episodes(log: SegmentedLog, task: Task) -> list[Transitions]:
    """Returns the episodes of `log`, with the values of the task's functions.

    Raises:
        UserError: If there are too few steps, or they disagree with the task's functions.
    """
    if log.is_used.sum() < _MIN_STEPS:
        exclusion = max(log.table.exclusions, key=lambda x: len(x.row_numbers), default=None)
        raise UserError(
            f"{log.table.name} has too few steps (minimum {_MIN_STEPS}). {log.describe_counts()}"
            + (f" The most common reason: {exclusion.reason}." if exclusion else "")
        )
    steps = apply_task_functions(
        task, log.table, log.steps, log.is_used, log.has_shifted_termination
    )
    return [select_steps(steps, slice(*bounds)) for bounds in log.find_episodes()]


def _read_source(logs: Logs, task: Task) -> Table:
    paths, roles = [] if logs.frame is not None else list_files(logs), task.column_settings
    if len(dataset_flags := {*map(datasets.is_dataset, paths)}) > 1:
        raise UserError(f"{logs.name} has both tables and RL datasets. Use only one kind.")
    # A table in an .npz file may have a column named "observations", as a dataset does.
    if True in dataset_flags and roles.observations != ["observations"]:
        return datasets.read_datasets(paths, logs, task)
    if not (roles.observations and roles.actions and (roles.reward or task.reward)):
        raise UserError("Logs require Columns.observations, Columns.actions and Columns.reward.")
    if len(table := reading.read_table(paths, logs, roles)) <= _MIN_STEPS:
        raise UserError(f"{table.name} has {len(table)} rows; the minimum is {_MIN_STEPS + 1}.")
    return table


def _convert_to_float32(table: Table) -> None:
    """Converts the columns. Raises a `UserError` if rounding would hide a column's changes."""
    for name, values in table.columns.items():
        table.columns[name] = values.astype(np.float32, copy=False)
        sample = values[np.isfinite(values)] if name != table.reward_name else values[:0]
        sample = split_windows(sample, 2)[:: len(sample) // 100_000 + 1]
        changes = np.diff(sample)
        error = abs(np.diff(sample.astype(np.float32)) - changes).sum()
        if error > _MAX_ROUNDING_ERROR * abs(changes).sum() > 1e-6 * len(changes):
            raise UserError(
                f"The column {name!r} of {table.name} changes by about {abs(changes).mean():.3g} "
                f"per step at a value of {np.median(sample):.9g}, which float32 cannot resolve. "
                "Subtract a constant from the column, in the logs and in the policy's input."
            )


def _check_action_bounds(table: Table, task: Task) -> None:
    action = np.column_stack([table.columns[name] for name in task.action_names])
    is_outside = task.actions.mark_out_of_bounds(action) & np.isfinite(action)
    if table.times is not None:
        is_outside &= np.isfinite(table.times)[:, None]  # A row without a time is not used.
    if is_outside.any():
        row, column = np.argwhere(is_outside)[0]
        name = task.action_names[column]
        raise UserError(
            f"{table.describe_row(row)} has {action[row, column]:g} for {name}, outside its bounds "
            f"{tuple(task.column_settings.actions[name])}. Rows with such actions: "
            f"{table.describe_rows(is_outside.any(1))}. Correct Columns.actions or the cells."
        )


def _segment_table(
    table: Table, task: Task, period: float | None, is_gap: np.ndarray
) -> SegmentedLog:
    is_observed = table.find_complete_rows(task.observation_names)
    if table.times is not None:
        is_observed &= np.isfinite(table.times)
    step_names = filter(None, [*task.action_names, table.reward_name])
    is_complete = is_observed & table.find_complete_rows(step_names)
    is_terminal, is_last = table.find_terminations(), np.append(table.find_boundaries(), True)

    is_used = is_complete[:-1] & is_observed[1:] & ~is_gap & ~is_last[:-1]
    has_final_row = ~is_complete[1:] | (is_last[1:] & ~is_terminal[1:])
    is_used &= ~is_terminal[:-1] | has_final_row
    # If no row has the observation after a termination, the last observation is terminal.
    has_shifted_termination = is_terminal[1:] & ~np.append(is_used[1:], False) & ~is_terminal[:-1]
    terminated = is_terminal[:-1] | has_shifted_termination
    if not table.has_exact_transitions:
        is_used &= ~alignment.find_unmarked_resets(table, task, is_used & ~terminated)
    is_final = is_observed & (is_last | np.append(False, is_terminal[:-1]))
    is_missing = ~is_complete & ~is_final
    _record_exclusions(table, is_missing, is_gap, is_used)

    observation = _stack_columns(table, task.observation_names)
    action = _stack_columns(table, task.action_names)
    action[np.isinf(action)] = np.nan
    np.clip(action, task.actions.low, task.actions.high, out=action)
    reward = table.columns.get(table.reward_name or "", np.zeros(len(table), np.float32))
    uses_next_reward = has_shifted_termination & np.isfinite(reward[1:]) & (not task.reward)
    reward = np.where(uses_next_reward, reward[1:], reward[:-1])
    flags = terminated.astype(np.float32)
    steps = Transitions(observation[:-1], action[:-1], reward, observation[1:], flags)
    if len(task.columns) < observation.shape[1]:
        observation = task.select_columns(observation)
    excitations = measure_excitation(task, observation, action, is_used)
    return SegmentedLog(
        table, period, steps, is_used, has_shifted_termination, is_gap, is_missing, excitations
    )


def _stack_columns(table: Table, names: list[str]) -> np.ndarray:
    """Returns the columns `names` as one array `[N, n]`. The table keeps views, to save memory."""
    stacked = np.column_stack([table.columns[name] for name in names])
    table.columns.update(zip(names, stacked.T, strict=True))
    return stacked


def _record_exclusions(
    table: Table, is_missing: np.ndarray, is_gap: np.ndarray, is_used: np.ndarray
) -> None:
    """Records a reason for each unused row, and each row after a gap, that has none yet."""
    has_no_reason = ~table.find_excluded_rows()
    for name, values in *table.columns.items(), ("time", table.times):
        if values is not None and name != table.terminated_name:
            mask = is_missing & has_no_reason & ~np.isfinite(values)
            table.record_exclusion(mask, f"no value for {name}")
    is_after_gap = np.append(False, is_gap) & has_no_reason
    table.record_exclusion(is_after_gap, "a gap in time before this row")
    is_isolated = ~np.append(is_used, False) & ~np.append(False, is_used)
    table.record_exclusion(is_isolated & ~table.find_excluded_rows(), "no step to or from this row")
