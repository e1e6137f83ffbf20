"""Detection of columns that are offset by one row, and of unmarked resets."""

import numpy as np

from metrpo_tf.data.regression import LinearModels, sample_window_ends
from metrpo_tf.errors import UserError
from metrpo_tf.importers import signals
from metrpo_tf.importers.signals import JUMP_FACTOR, InputChanges, get_predicted_names
from metrpo_tf.importers.table import Logs, Table
from metrpo_tf.tasks.task import Task

# The size of a reset step relative to the adjacent steps: for one step, and for the median of many.
_NEIGHBOR_FACTOR, _MEDIAN_NEIGHBOR_FACTOR = 4, 2.5
_OFFSET_TEXTS = {
    1: ("late", "next", "If the controller reacts to that change, set the offset to 0."),
    -1: ("early", "previous", "If the plant has a dead time, set Task.history instead."),
}


def align_columns(table: Table, task: Task, logs: Logs, is_gap: np.ndarray) -> None:
    """Applies `Logs.row_offsets`, then checks the alignment of the other flags and actions.

    No value is moved across a step of the mask `is_gap` `[N - 1]`.
    """
    names = [*filter(None, [table.episode_name]), *table.columns]
    if unknown := [name for name in logs.row_offsets if name not in names]:
        raise UserError(f"Logs.row_offsets has {unknown[0]!r}, which is not in {names[:30]}.")
    for name in filter(logs.row_offsets.get, dict.fromkeys(names)):
        _shift_column(table, name, logs.row_offsets[name], is_gap)
    for flag_name in table.episode_name, table.terminated_name:
        if flag_name and flag_name not in logs.row_offsets:
            _align_flags(table, task, flag_name, is_gap)
    _align_actions(table, task, logs, is_gap)


def find_unmarked_resets(table: Table, task: Task, is_step: np.ndarray) -> np.ndarray:
    """Returns a mask `[N - 1]` of the steps of `is_step` with a jump that no input explains."""
    is_reset, inputs = np.zeros_like(is_step), InputChanges(table, task)
    for name in get_predicted_names(task):
        changes = signals.compute_changes(table.columns[name])
        changes[~is_step] = 0
        typical_change = signals.estimate_quantile(changes[changes > 0], 0.95)
        steps = np.flatnonzero(changes > JUMP_FACTOR * typical_change)
        neighbors = np.pad(changes, 1)[[steps, steps + 2]].max(0)
        steps = steps[(changes[steps] > _NEIGHBOR_FACTOR * neighbors) & ~is_reset[steps]]
        steps = steps[~inputs.find_responses(steps, changes > typical_change)]
        is_new = np.zeros(len(table), bool)
        is_reset[steps] = is_new[steps + 1] = True
        table.record_exclusion(
            is_new,
            f"the step to this row is an unexplained jump of {name}",
            f"{name} jumps without a preceding change of an action or an external column. This is "
            "treated as an unmarked reset, and starts an episode",
        )
    return is_reset


def _shift_column(table: Table, name: str, offset: int, is_gap: np.ndarray) -> None:
    """Gives row i of the column `name` the value of row i + `offset`."""

    def shift_values(values: np.ndarray) -> np.ndarray:
        return np.pad(values, 1, "edge")[1 + offset : 1 + offset + len(values)]

    if name == table.episode_name:
        table.episode_ids = shift_values(table.episode_ids)
    if name in table.columns:
        values = table.columns[name] = shift_values(table.columns[name])
        is_break = is_gap | table.find_boundaries()
        if name != table.terminated_name:
            values[np.append(is_break, True) if offset > 0 else np.append(True, is_break)] = np.nan


def _align_flags(table: Table, task: Task, name: str, is_gap: np.ndarray) -> None:
    """Corrects the episode or termination column `name` if the resets are one row from it."""
    if name == table.episode_name:
        rows = steps = np.flatnonzero(table.find_boundaries())
    else:  # A final observation, which has no action, comes between the flag and the reset.
        rows = np.flatnonzero(table.find_terminations()[:-1])
        steps = rows + ~table.find_complete_rows(task.action_names)[rows + 1]
    if not (offset := _find_flag_offset(table, task, steps)):
        return
    if offset > 0 or name == table.episode_name:
        _shift_column(table, name, offset, is_gap)
    else:  # The row after each termination becomes the final observation.
        table.add_episode_starts(np.isin(np.arange(len(table)), rows + 2))
    table.warnings.append(
        f"The column {name!r} is one row {'late' if offset > 0 else 'early'} at {len(rows):,} "
        "episode end(s), so the episodes are split where the state is reset instead. "
        f"Logs.row_offsets = {{{name!r}: 0}} disables this."
    )


def _find_flag_offset(table: Table, task: Task, steps: np.ndarray) -> int:
    """Returns 1 if the state jumps one step before the flagged `steps`, -1 if after, or else 0."""
    if not len(steps := steps[(steps >= 2) & (steps < len(table) - 3)]):
        return 0
    sizes = signals.compute_step_sizes(table.columns[name] for name in get_predicted_names(task))
    factor = _MEDIAN_NEIGHBOR_FACTOR if len(steps) >= 4 else JUMP_FACTOR
    for offset in 1, -1:
        flagged, jump, beyond = sizes[[steps, steps - offset, steps - 2 * offset]]
        is_large = np.median(jump) > factor * max(np.median(np.maximum(flagged, beyond)), 0.5)
        if is_large and (jump > flagged).mean() > 0.75:
            # An episode may start in steady state, with a step of an input.
            is_response = offset < 0 and InputChanges(table, task).find_responses(steps + 1)
            return offset if np.mean(is_response) < 0.5 else 0
    return 0


def _align_actions(table: Table, task: Task, logs: Logs, is_gap: np.ndarray) -> None:
    """Warns about each action whose value in an adjacent row explains the steps better.

    The action is moved only if the data rule out the other causes: feedback, or a dead time.
    """
    is_complete = table.find_complete_rows([*task.observation_names, *task.action_names])
    is_step = is_complete[:-1] & is_complete[1:] & ~is_gap & ~table.find_boundaries()
    observed_names = task.used_names
    predicted_names = get_predicted_names(task)
    width = 4 * len(observed_names) + 3 * task.action_size
    rows = sample_window_ends(is_step & ~table.find_terminations()[:-1], 2, width) - 1
    if len(rows) < 3 * width:
        return

    def gather_columns(names: list[str], offset: int) -> np.ndarray:
        return np.column_stack([table.columns[name][rows + offset] for name in names])

    variables: dict = {
        "change": gather_columns(predicted_names, 1) - gather_columns(predicted_names, 0)
    }
    for offset in -1, 0, 1:
        variables["state", offset] = gather_columns(observed_names, offset)
        variables["action", offset] = gather_columns(task.action_names, offset)
    models = LinearModels(variables)
    for column, name in enumerate(task.action_names):
        values = table.columns[name][rows]
        unsaturated = values[(values > values.min()) & (values < values.max())]
        is_held = not len(unsaturated) or signals.is_piecewise_constant(unsaturated)
        offset, index, is_certain = _find_action_offset(models, column, is_held)
        if name in logs.row_offsets or not offset or (offset < 0 and task.window.history):
            continue
        advice = f"If so, set Logs.row_offsets = {{{name!r}: {offset}}}."
        if is_certain:
            _shift_column(table, name, offset, is_gap)
            advice = f"It is moved up a row; Logs.row_offsets = {{{name!r}: 0}} disables this."
        direction, row, alternative = _OFFSET_TEXTS[offset]
        table.warnings.append(
            f"{name} {'is' if is_certain else 'seems to be'} logged one row {direction}: only its "
            f"value in the {row} row explains the change of {predicted_names[index]}. {advice} "
            f"The reward may need the offset {offset} too." + f" {alternative}" * (not is_certain)
        )


def _find_action_offset(models: LinearModels, column: int, is_held: bool) -> tuple[int, int, bool]:
    """Returns an action's row offset, the predicted column that shows it, and if it is certain."""
    indices = models.indices
    before, current, after = (indices["action", offset][column] for offset in (-1, 0, 1))
    actions = [index for offset in (-1, 0, 1) for index in indices["action", offset]]
    base = indices["state", 0] + [x for x in actions if x not in (before, current, after)]

    def fit_change(*features: int) -> np.ndarray:
        return models.compute_residual_fraction(indices["change"], [*base, *features])

    def fit_next_action(*features: int) -> float:
        return models.compute_residual_fraction([after], [*features])[0]

    late, early = fit_change(after), fit_change(before)
    is_late = late < 0.7 * fit_change(current, before, *indices["state", -1])
    is_late &= fit_change(after, current) > 0.9 * late
    # A proportional controller's next action depends on the new state only. If that action caused
    # the step instead, predicting it needs the states before and after the step.
    residual = fit_next_action(*indices["state", 1])
    needs_both = fit_next_action(*indices["state", 1], *indices["state", 0]) < 0.9 * residual
    needs_both &= residual > 0.3
    # No controller turns an autocorrelated signal into white noise.
    is_white = fit_next_action(current, before) > 0.98
    if is_late.any() and (needs_both or is_held or (is_white and late.min() < 0.1)):
        return 1, int(np.where(is_late, late, np.inf).argmin()), needs_both and is_white
    is_early = early < 0.5 * fit_change(current)
    if is_early.any() and (fit_change(before, current) > 0.9 * early).all():
        return -1, int(np.where(is_early, early, np.inf).argmin()), False
    return 0, 0, False
