"""One-step and open-loop prediction errors of the ensemble, on consecutive real transitions."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from metrpo_tf.agents.metrpo import Agent
from metrpo_tf.data.transitions import (
    ReplayBuffer,
    Transitions,
    compute_continuation_mask,
    select_steps,
)

_MAX_ROWS, _MAX_STARTS = 10_000, 200
_HORIZON_RANGE = 50, 200  # Open-loop predictions use `Imagination.horizon`, clipped to this range.


class OrderedSteps(NamedTuple):
    """Transitions in chronological order, with the position of each in its episode."""

    rows: Transitions  # [B], with states for observations and actions in [-1, 1].
    step_index: np.ndarray  # [B], each row's step index in its episode.
    remaining_steps: np.ndarray  # [B], the steps to the episode's end, including the row itself.

    @classmethod
    def from_newest(cls, buffer: ReplayBuffer, max_rows: int = _MAX_ROWS) -> "OrderedSteps":
        """Reads up to `max_rows` of the newest transitions in `buffer`."""
        rows = buffer.read(tf.range(min(int(buffer.size), max_rows, _MAX_ROWS))[::-1])
        ends = np.flatnonzero(compute_continuation_mask(rows).numpy() == 0) + 1
        lengths = np.diff(ends, prepend=0)
        remaining_steps = np.repeat(ends, lengths) - np.arange(ends[-1])
        step_index = np.repeat(lengths, lengths) - remaining_steps
        return cls(Transitions._make(map(np.array, rows)), step_index, remaining_steps)


class Trajectories(NamedTuple):
    """Real trajectories, and each member's open-loop prediction of them under the real actions."""

    real: np.ndarray  # [T + 1, B, C] for C predicted columns. Longest first, padded with NaN.
    predicted: np.ndarray  # [T + 1, K, B, C]


def predict_one_step(agent: Agent, steps: OrderedSteps) -> tuple[np.ndarray, np.ndarray]:
    """Returns the real targets `[B, D]`, and the ensemble's mean predictions `[B, D]` of them."""
    row_count = len(steps.step_index)
    # Padding to a power of two limits recompilation, which each new shape causes.
    rows = select_steps(steps.rows, np.arange(1 << (row_count - 1).bit_length()) % row_count)
    real, predicted = agent.ensemble.compute_targets_and_predictions(rows)
    return np.array(real, np.float64)[:row_count], np.array(predicted, np.float64)[:row_count]


def predict_trajectories(agent: Agent, steps: OrderedSteps) -> Trajectories:
    """Returns open-loop predictions along non-overlapping segments of the episodes in `steps`."""
    horizon = min(
        int(np.clip(agent.imagination.horizon, *_HORIZON_RANGE)), steps.remaining_steps.max()
    )
    starts = np.flatnonzero(steps.step_index % horizon == 0)
    starts = starts[np.argsort(-np.minimum(steps.remaining_steps[starts], horizon), kind="stable")]
    starts, rows = starts[:_MAX_STARTS], steps.rows

    real = [rows.observation[starts]]
    predicted = [agent.ensemble.tile_for_members(real[0])]
    for step in range(horizon):
        is_in_episode = step < steps.remaining_steps[starts]
        indices = np.where(is_in_episode, starts + step, 0)
        action = agent.ensemble.tile_for_members(rows.action[indices])
        outcome = agent.ensemble.predict_mean_outcome(predicted[-1], action)
        real.append(np.where(is_in_episode[:, None], rows.next_observation[indices], np.nan))
        predicted.append(agent.world_model.build_next_state(predicted[-1], action, outcome))
    select_predicted = agent.task.layout.select_predicted
    return Trajectories(select_predicted(np.stack(real)), select_predicted(np.stack(predicted)))


def compute_controller_returns(agent: Agent, steps: OrderedSteps) -> tuple[np.ndarray, np.ndarray]:
    """Returns each logged block's real return `[B]`, and the cloned controller's model return.

    The model rollouts begin in the first state of each block.
    """
    assert agent.safe_start
    starts = np.flatnonzero(steps.step_index == 0)
    lengths, rows = steps.remaining_steps[starts], steps.rows
    real = np.add.reduceat(rows.reward.astype(np.float64), starts)
    # A block that terminated was not truncated, so its model rollouts may run the whole horizon.
    lengths = np.where(rows.terminated[starts + lengths - 1] > 0, agent.task.horizon, lengths)
    repeat_count = -(-_MAX_STARTS // len(starts))
    rollouts = agent.imagination.generate_rollouts(
        tf.tile(rows.observation[starts], [repeat_count, 1]),
        tf.constant([agent.seed % 2**31, 0]),
        parameters=agent.safe_start.controller.value(),
        horizon=int(lengths.max()),
    )
    rewards = rollouts.reward.numpy().reshape(-1, repeat_count, len(starts)).mean(1)
    return real, (rewards * (np.arange(len(rewards))[:, None] < lengths)).sum(0)


def compute_open_loop_error(
    trajectories: Trajectories, std: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ensemble's RMS error and disagreement `[T + 1]`, in units of `std` `[C]`.

    Columns whose `std` is 0 are excluded. Both results are medians over the start states, because
    one diverged rollout would dominate a mean.
    """
    real, predicted = (x[..., std > 0] / std[std > 0] for x in trajectories)
    predicted = np.nan_to_num(predicted, nan=1e9).clip(-1e9, 1e9)
    errors = np.square(predicted.mean(1) - real)
    variances = np.where(np.isnan(errors), np.nan, predicted.var(1))
    error, disagreement = (np.nanmedian(np.sqrt(x.mean(-1)), 1) for x in (errors, variances))
    return error, disagreement


def compute_relative_error(real: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Returns the RMS error `[...]` divided by the std of `real` `[B, ...]`; NaN if that is 0."""
    error, std = np.sqrt(np.mean(np.square(predicted - real), 0)), real.std(0)
    return error / np.where(std > 0, std, np.nan)
