"""Checks that a continued run's system, reward and termination still match its stored steps."""

import functools
from collections.abc import Sequence

from metrpo_tf.agents.base import BaseAgent
from metrpo_tf.agents.consistency import InconsistentSteps, check_consistency, check_reward_scale
from metrpo_tf.agents.metrpo import Agent
from metrpo_tf.data.function_validation import check_functions
from metrpo_tf.data.transitions import Transitions
from metrpo_tf.errors import UserError
from metrpo_tf.storage.run_directory import RunDirectory


def check_stored_functions(
    agent: BaseAgent, directory: RunDirectory, logs: Sequence[Transitions]
) -> None:
    """Checks the task's reward and termination functions against steps that they matched before.

    Those are the first episodes that this run collected, or `logs` if it has collected none.
    """
    if not isinstance(agent, Agent) or not (agent.task.reward or agent.task.termination):
        return
    episodes = logs
    if (batch_index := _find_first_collected_batch(agent, directory)) is not None:
        first_index = sum(agent.data.episodes_per_batch[:batch_index])
        indices = range(first_index, first_index + agent.data.episodes_per_batch[batch_index])
        episodes = [*filter(None, map(directory.episodes.get, indices))]
    try:
        if episodes:
            with agent.use_device():
                check_functions(agent.task, episodes)
    except UserError as error:
        details = error.message.rpartition("\n")[0]  # The last line is advice for a new run.
        raise InconsistentSteps(
            f"A function has changed since the steps in {directory.root} were collected. {details}"
            "\nUndo the change and resume, or use a new root_dir."
        ) from error


def schedule_checks(
    agent: BaseAgent, directory: RunDirectory, check_new_steps: bool, is_collecting: bool
) -> None:
    """Sets `agent.pending_checks`, which validate the next episodes before they enter the data.

    Args:
        agent: The agent. A model-free agent has no checks.
        directory: The run directory, in which inconsistent episodes are marked as rejected.
        check_new_steps: Whether to compare the new steps with the stored ones.
        is_collecting: Whether the run collects the episodes from its environment.
    """
    if not isinstance(agent, Agent):
        return

    def has_collected_steps() -> bool:
        return _find_first_collected_batch(agent, directory) is not None

    # An interrupted iteration's episodes are replayed from disk, so they cannot reveal a change.
    first_new_index = max(directory.episodes.list_indices(), default=-1) + 1 if is_collecting else 0

    def check_episodes(episodes: Sequence[Transitions]) -> bool:
        first_index = agent.data.episode_count
        replayed_count = min(max(first_new_index - first_index, 0), len(episodes))
        replayed, new = episodes[:replayed_count], episodes[replayed_count:]
        # A control loop's plant may drift, and logs or a source run may be from a similar system.
        check_dynamics = is_collecting and has_collected_steps()
        for start_index, group in (first_index, replayed), (first_index + replayed_count, new):
            try:
                if agent.iteration:
                    check_consistency(agent.world_model, agent.data, group, check_dynamics)
                elif group is new:
                    check_reward_scale(replayed, new)
            except InconsistentSteps:
                directory.episodes.reject_episodes(range(start_index, first_index + len(episodes)))
                raise
        return bool(replayed)  # After a replay, the next collection is checked too.

    function_check = functools.partial(check_functions, agent.task)
    agent.pending_checks = [] if has_collected_steps() else [function_check]
    agent.pending_checks += [check_episodes] if check_new_steps else []


def _find_first_collected_batch(agent: Agent, directory: RunDirectory) -> int | None:
    """Returns the index in `agent.data.episodes_per_batch` of this run's first collection.

    Iterations that were copied from `Run.start_from` have no metrics row, and so are skipped.
    """
    for row in directory.read_metrics(agent.iteration):
        if row.get("collected_return"):
            return (
                len(agent.data.episodes_per_batch) - 1 - (agent.iteration - int(row["iteration"]))
            )
    return None
