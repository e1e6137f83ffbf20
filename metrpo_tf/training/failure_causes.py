"""Detects from a run's data that learning has failed, and finds the likely causes."""

from collections.abc import Sequence

import numpy as np

from metrpo_tf.agents.base import BaseAgent
from metrpo_tf.agents.metrpo import Agent
from metrpo_tf.agents.model_errors import OrderedSteps, compute_relative_error, predict_one_step
from metrpo_tf.collection.driver import compute_returns
from metrpo_tf.data.excitation import MIN_DITHER_FRACTION
from metrpo_tf.data.regression import predict_held_out_half
from metrpo_tf.data.transitions import Transitions
from metrpo_tf.storage.run_directory import RunDirectory

_MAX_LAG = 10
_MIN_RELATIVE_ERROR = 0.15  # Columns with a smaller unexplained prediction error are ignored.
_MIN_PARTIAL_R2 = 0.7  # The fraction of that error's variance that a past step must explain.


def find_failure_causes(agent: BaseAgent, directory: RunDirectory, eval_episodes: int) -> list[str]:
    """Returns messages for the user about failed learning and its causes, or [] if there are none.

    `eval_episodes` is the run's `Run.eval_episodes`.
    """
    with agent.use_device():
        if not isinstance(agent, Agent) or not agent.data.training.size:
            return []
        steps = OrderedSteps.from_newest(agent.data.training)
        detectors = _detect_time_limit, _detect_sparse_reward, _detect_history_dependence
        causes = [detect(agent, steps) for detect in detectors]
        failure = _detect_low_return(agent, directory, eval_episodes)
        messages = [f"Likely cause: {cause}" for cause in causes if cause]
        if failure or messages:
            messages = [
                failure or "Learning has probably failed, or converged to a suboptimal policy.",
                *(messages or ["The data show no clear cause. More real steps may be enough."]),
            ]
        return [*filter(None, [_detect_low_excitation(agent), *messages])]


def estimate_full_returns(
    episodes: Sequence[Transitions], horizon: int, full_length: float | None
) -> np.ndarray:
    """Estimates the returns that `episodes` would have had without truncation by the collector.

    Args:
        episodes: The episodes of one collection.
        horizon: The task's time limit, in steps.
        full_length: The length of every complete episode, to which the returns are extrapolated.
            None if episodes can terminate; then only the complete episodes count.

    Returns:
        The returns `[N]`. Empty if they cannot be estimated.
    """
    if not episodes:
        return np.zeros(0)
    returns = np.array(compute_returns(episodes))
    lengths = np.array([len(episode.reward) for episode in episodes])
    if full_length is not None:
        return returns * full_length / lengths
    is_complete = np.array([x.terminated[-1] > 0 for x in episodes]) | (lengths >= horizon)
    # The step budget may truncate the last episode. Other truncations would bias the estimate.
    return returns[is_complete] if is_complete[:-1].all() else returns[:0]


def describe_failure(
    real_return: float, imagined_return: float, untrained_returns: np.ndarray
) -> str | None:
    """Returns a message if `real_return` is too low, or else None.

    It is too low if it is at most two standard errors above the mean of `untrained_returns` `[N]`,
    or if it improves on that mean by less than half as much as `imagined_return` does.
    """
    if not len(untrained_returns):
        return None
    baseline = untrained_returns.mean()
    if real_return <= baseline + 2 * untrained_returns.std() / np.sqrt(len(untrained_returns)):
        return (
            f"Learning has failed so far: the evaluation return is {real_return:.4g}, and the mean "
            f"return before training was about {baseline:.4g}."
        )
    if real_return - baseline < 0.5 * (imagined_return - baseline):
        return (
            f"The models overestimate the policy: they predict a return of {imagined_return:.4g}, "
            f"but the evaluation return is {real_return:.4g} ({baseline:.4g} before training)."
        )
    return None


def _detect_low_return(agent: Agent, directory: RunDirectory, eval_episodes: int) -> str | None:
    """Applies `describe_failure` to the last evaluation, if there is one."""
    rows = directory.read_metrics(directory.policies.get_last_number())
    if not (eval_episodes and rows and rows[-1]["eval_return"]):
        return None
    mean_length = np.diff([0, *(int(row["eval_steps"]) for row in rows)])[-1] / eval_episodes
    first_episodes = map(directory.episodes.get, range(agent.data.episodes_per_batch[0]))
    episodes = [episode for episode in first_episodes if episode and len(episode.reward)]
    full_length = None if agent.data.terminal_states.size else mean_length
    untrained_returns = estimate_full_returns(episodes, agent.task.horizon, full_length)
    is_comparable = mean_length <= agent.judge.horizon
    imagined_return = float(rows[-1]["imagined_return"]) if is_comparable else np.nan
    return describe_failure(float(rows[-1]["eval_return"]), imagined_return, untrained_returns)


def _detect_low_excitation(agent: Agent) -> str | None:
    """Detects logged actions whose effect cannot be identified, in a run on logs alone."""
    if not agent.safe_start or agent.data.step_count or not agent.iteration:
        return None
    fractions = zip(agent.task.action_names, agent.safe_start.dither_fraction.numpy(), strict=True)
    if not (actions := [f"{name} ({x:.1%})" for name, x in fractions if x < MIN_DITHER_FRACTION]):
        return None
    return (
        "The logged actions are nearly a function of the state, so their effect cannot be "
        f"identified. Too little excitation in {', '.join(actions)}: at least "
        f"{MIN_DITHER_FRACTION:.0%} of the standard deviation must be independent of the state. "
        "The policy stays near the logged controller. Log with action dither, or train online."
    )


def _detect_time_limit(agent: Agent, steps: OrderedSteps) -> str | None:
    """Detects a time limit that the environment reports as a termination."""
    lengths, max_length = (
        steps.step_index[steps.rows.terminated > 0] + 1,
        steps.step_index.max() + 1,
    )
    if len(lengths) >= 3 and max_length > 1 and np.mean(lengths == max_length) >= 0.6:
        return (
            f"Episodes report `terminated` at step {max_length}, which looks like a time limit, so "
            "model rollouts end in non-terminal states. Report a time limit as `truncated`."
        )
    return None


def _detect_sparse_reward(agent: Agent, steps: OrderedSteps) -> str | None:
    """Detects a reward that, apart from rare outliers, is constant or only an action cost."""
    rows = steps.rows
    if int(agent.data.terminal_states.size) >= min(10, int(agent.data.episode_starts.size) / 3):
        return None  # The terminations provide a learning signal.
    deviation = abs(rows.reward - np.median(rows.reward))
    is_inlier = deviation <= np.quantile(deviation, 0.995)
    action, reward = rows.action[is_inlier], rows.reward[is_inlier, None].astype(np.float64)
    action_features = np.hstack([action, abs(action), action**2])
    if np.ptp(reward) == 0 or _compute_r2(reward, action_features)[0] > 0.999:
        return (
            "The reward has almost never depended on the state: it seems sparse, and exploration "
            "has not reached the goal. Add a shaping term, or start episodes near the goal."
        )
    return None


def _detect_history_dependence(agent: Agent, steps: OrderedSteps) -> str | None:
    """Detects partial observability or an action delay.

    If the observation is a Markov state, no earlier step predicts the ensemble's errors.
    """
    max_lag = int(min(_MAX_LAG, steps.step_index.max() // 2))
    indices = np.flatnonzero(steps.step_index >= max_lag)
    if not max_lag or len(indices) < 20 * (agent.task.observation_size + agent.task.action_size):
        return None
    targets, predictions = predict_one_step(agent, steps)
    state_columns, rows = agent.task.layout.predicted, steps.rows
    size = len(state_columns)
    errors = (targets - predictions)[indices, :size]
    # Error that the current step predicts is underfitting, so only the remainder is attributed.
    current = np.hstack([rows.observation, rows.action, predictions])[indices]
    unexplained = 1 - _compute_r2(errors, current)
    squared_error = compute_relative_error(targets, predictions)[:size] ** 2 * unexplained
    is_masked = np.isin(state_columns, agent.data.masked_columns)
    if not len(columns := np.flatnonzero((squared_error > _MIN_RELATIVE_ERROR**2) & ~is_masked)):
        return None
    # Entry 0 is the previous step's target, and entry `lag` is the action `lag` steps earlier.
    lagged = [targets[indices - 1, :size]]
    lagged += [rows.action[indices - lag] for lag in range(1, max_lag + 1)]
    r2 = np.stack([_compute_r2(errors[:, columns], np.hstack([current, x])) for x in lagged])
    partial_r2 = 1 - (1 - r2) / unexplained[columns]
    lag, column = np.unravel_index(partial_r2.argmax(), partial_r2.shape)
    if partial_r2.max() < _MIN_PARTIAL_R2:
        return None
    name = agent.task.describe_column(int(agent.task.columns[state_columns[columns[column]]]))
    evidence = f"predicts {partial_r2.max():.0%} of the models' squared error in {name}"
    if lag:
        return (
            f"Actions seem to be delayed: the action from {lag} step{'s' * int(lag > 1)} earlier "
            f"{evidence}. Set Task.history = {lag} or more."
        )
    return (
        "The observation seems to lack part of the state, such as velocities: the previous step "
        f"{evidence}. Add the missing variables, or increase Task.history."
    )


def _compute_r2(targets: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Returns the held-out R^2 `[N]` of a regression of `targets` `[B, N]` on `features`."""
    return np.nan_to_num(1 - compute_relative_error(*predict_held_out_half(targets, features)) ** 2)
