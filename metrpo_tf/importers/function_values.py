"""Validation of a task's reward and termination functions against a log, and their evaluation."""

import numpy as np

from metrpo_tf.data.function_validation import apply_function, find_mismatch
from metrpo_tf.data.transitions import Transitions, select_steps
from metrpo_tf.errors import UserError
from metrpo_tf.importers.table import Table
from metrpo_tf.tasks.task import Task

_BATCH_CELLS, _MIN_TERMINATIONS, _MIN_CONFIRMED_FRACTION = 2_000_000, 5, 0.1
_ADVICE = "Correct the function, or use either the function or the column."


def apply_task_functions(
    task: Task,
    table: Table,
    steps: Transitions,
    is_used: np.ndarray,
    has_shifted_termination: np.ndarray,
) -> Transitions:
    """Returns `steps` with the termination function's values, and with rewards if they have none.

    Args:
        task: The source of the functions.
        table: The log, for its column names and row numbers.
        steps: All steps `[N - 1]` of the log.
        is_used: A mask `[N - 1]` of the steps to evaluate.
        has_shifted_termination: A mask `[N - 1]` of the steps that are marked terminal
            because the following step terminated and its next observation was not logged.

    Raises:
        UserError: If a function disagrees with a logged column.
    """
    if not (task.reward or task.termination):
        return steps
    _check_unobserved_terminations(
        task, table, select_steps(steps, is_used & has_shifted_termination)
    )
    result = steps._replace(reward=steps.reward.copy(), terminated=steps.terminated.copy())
    size = max(_BATCH_CELLS // steps.observation.shape[1], 1000)
    for start in range(0, len(is_used), size):
        if not len(indices := start + np.flatnonzero(is_used[start : start + size])):
            continue
        batch = select_steps(steps, indices)
        before, after = map(task.select_columns, (batch.observation, batch.next_observation))
        inputs = before, batch.action, after
        if task.reward and not table.reward_name:
            result.reward[indices] = apply_function(task.reward, *inputs)
        if task.termination:
            result.terminated[indices] = apply_function(task.termination, *inputs)
        is_logged = ~has_shifted_termination[indices] & bool(table.terminated_name)
        flags = np.where(is_logged, batch.terminated, result.terminated[indices])
        expected = batch._replace(reward=result.reward[indices], terminated=flags)
        if mismatch := find_mismatch(task, expected):
            name, mismatch_mask, example = mismatch
            column = table.reward_name if name == "reward" else table.terminated_name
            raise UserError(
                f"The {name} function disagrees with the column {column!r} on "
                f"{mismatch_mask.sum():,} of {len(indices):,} checked steps. "
                f"{table.describe_row(indices[mismatch_mask.argmax()])}: {example}\n{_ADVICE}"
            )
    return result


def _check_unobserved_terminations(task: Task, table: Table, steps: Transitions) -> None:
    """Checks the termination function on terminal states that are extrapolated from `steps`."""
    if len(steps.reward) < _MIN_TERMINATIONS or not task.termination:
        return
    before, after = map(task.select_columns, (steps.observation, steps.next_observation))
    pairs = [(before, after), *((after, after + count * (after - before)) for count in (1, 2, 3))]
    flags = [apply_function(task.termination, start, steps.action, end) for start, end in pairs]
    if (is_confirmed := np.max(flags, 0) > 0).mean() < _MIN_CONFIRMED_FRACTION:
        raise UserError(
            f"The termination function disagrees with the column {table.terminated_name!r}: it is "
            f"False at {(~is_confirmed).sum():,} of {len(after):,} logged terminations, even three "
            f"extrapolated steps after a last observation like {after[~is_confirmed][0]}. {_ADVICE}"
        )
