"""Reports and plots the prediction error of a run's models, without stepping the environment."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import gin
import matplotlib
import numpy as np
import pandas as pd
import tensorflow as tf
from matplotlib.figure import Figure

from metrpo_tf.agents import model_errors
from metrpo_tf.agents.metrpo import Agent
from metrpo_tf.agents.model_errors import OrderedSteps
from metrpo_tf.analysis import diagnostic_plots as plots
from metrpo_tf.analysis.model_loading import load_models
from metrpo_tf.config import parsing
from metrpo_tf.console import logger
from metrpo_tf.errors import UserError
from metrpo_tf.importers.stored import StoredLogs
from metrpo_tf.storage import atomic_io
from metrpo_tf.storage.manifest import check_run_exists
from metrpo_tf.storage.run_directory import RunDirectory
from metrpo_tf.tasks.task import open_task
from metrpo_tf.training import resume
from metrpo_tf.training.failure_causes import find_failure_causes
from metrpo_tf.training.run_settings import RunSettings

_Section = tuple[str, str, Figure]  # The plot's file stem, a text summary, and the plot.
_OPEN_LOOP_ERROR_THRESHOLD = 0.5  # In standard deviations of the observations.


def diagnose_run(
    root_dir: str | Path,
    gin_files: Sequence[str] = (),
    gin_bindings: Sequence[str] = (),
    out: str | Path | None = None,
    objects: Mapping[str, object] | None = None,
) -> pd.DataFrame:
    """Logs a report on a run's models, and writes its plots and `errors.csv`.

    Args:
        root_dir: The run directory.
        gin_files: Gin files that override the run's configuration. If any files or bindings are
            given, new models are fitted to the run's data and diagnosed instead of the run's.
        gin_bindings: Gin bindings that override the files.
        out: The output directory. The default is `diagnostics/` in the run directory. It is
            required with `gin_files` or `gin_bindings`.
        objects: The run's settings whose values are Python objects, which `config.gin` lacks.

    Returns:
        The table in `errors.csv`: the one-step error of each predicted observation column.
    """
    directory, refit = RunDirectory(root_dir), bool(gin_files or gin_bindings)
    check_run_exists(directory.root)
    if refit and out is None:
        raise UserError("--gin_file and --gin_bindings require --out, to keep the run's own plots.")
    output_directory = Path(out).expanduser() if out else directory.root / "diagnostics"
    directory.manifest.read()  # Rejects a newer run format.
    gin.clear_config()
    parsing.configure([directory.config_path], (), objects)
    overridden_names = parsing.configure(gin_files, gin_bindings)
    resume.validate_python_objects(directory)
    settings = RunSettings()
    with open_task() as task, matplotlib.rc_context({"text.parse_math": False}):
        logged_episodes = StoredLogs.load(directory.logs_path).episodes
        agent = settings.create_builder().build_agent(task, logged_episodes)
        if not isinstance(agent, Agent):
            raise UserError(f"root_dir={directory.root} is a model-free run, with no models.")
        resume.validate_same_data(directory, task)
        for warning in parsing.describe_unused_settings(overridden_names):
            logger.warning(warning)
        with agent.use_device():
            steps = load_models(agent, directory, refit)
            targets, predictions = model_errors.predict_one_step(agent, steps)
            table = _build_error_table(agent, targets, predictions)
            sections = [*_analyze_dynamics(agent, steps, table)]
            sections.append(_analyze_reward_and_termination(agent, steps, predictions[:, -1]))
            if agent.data.validates_on_logs and not refit:
                sections.append(_analyze_controller(agent, steps))
        sections += [] if refit else [_analyze_returns(agent, directory)]
        for name, summary, figure in sections:
            with atomic_io.write_atomically(output_directory / f"{name}.png") as temporary_path:
                figure.savefig(temporary_path, dpi=110)
            logger.info(textwrap.fill(summary, 100, initial_indent="- ", subsequent_indent="  "))
        atomic_io.write_table(output_directory / "errors.csv", table)
        if not refit:
            for cause in find_failure_causes(agent, directory, settings.eval_episodes):
                logger.info(textwrap.fill(cause, 100))
    logger.info(f"Plots: {output_directory}")
    return table


def _build_error_table(agent: Agent, targets: np.ndarray, predictions: np.ndarray) -> pd.DataFrame:
    """Returns each predicted column's error, from the models' targets and predictions `[B, D]`."""
    task, columns = agent.task, agent.task.layout.predicted
    targets, predictions = targets[:, : len(columns)], predictions[:, : len(columns)]
    return pd.DataFrame(
        {
            "column": np.take(task.observation_names, task.columns[columns]),
            "error": np.sqrt(np.mean(np.square(predictions - targets), 0)),
            "share": model_errors.compute_relative_error(targets, predictions),
            "muted": np.isin(columns, agent.data.masked_columns),
        }
    )


def _analyze_dynamics(agent: Agent, steps: OrderedSteps, table: pd.DataFrame) -> Iterator[_Section]:
    """Yields the one-step and the open-loop error, unless all columns are masked or constant."""
    errors = table.share.mask(table.muted)
    if errors.isna().all():
        return
    names = table.column.mask(table.muted, table.column + " (masked)").tolist()
    largest = ", ".join(f"{names[i]} {x:.1%}" for i, x in errors.dropna().nlargest(3).items())
    summary = (
        f"The median column's one-step RMSE is {errors.median():.1%} of the standard deviation of "
        f"its change; a constant prediction has 100%. Largest errors: {largest}."
    )
    yield "errors", summary, plots.draw_errors(names, table.share.to_numpy())

    trajectories = model_errors.predict_trajectories(agent, steps)
    observation_std = agent.task.layout.select_predicted(steps.rows.observation).std(0)
    observation_std = np.where(errors.notna(), observation_std, 0)
    error, disagreement = model_errors.compute_open_loop_error(trajectories, observation_std)
    accurate_steps = np.argmax(np.append(error, np.inf) > _OPEN_LOOP_ERROR_THRESHOLD) - 1
    summary = (
        f"The open-loop error under the real actions is within {_OPEN_LOOP_ERROR_THRESHOLD} "
        f"standard deviations for {accurate_steps} of {len(error) - 1} steps, and model rollouts "
        f"have {agent.imagination.horizon} steps. At the last step, the error is {error[-1]:.2g} "
        f"and the ensemble disagreement is {disagreement[-1]:.2g} standard deviations."
    )
    figure = plots.draw_trajectories(names, errors.to_numpy(), trajectories, error, disagreement)
    yield "trajectories", summary, figure


def _analyze_reward_and_termination(
    agent: Agent, steps: OrderedSteps, learned_reward: np.ndarray
) -> _Section:
    """Compares the world model's rewards and terminations with the real ones.

    `learned_reward` `[B]` is the ensemble's prediction, which is unused with a reward function.
    """
    task, rows = agent.task, steps.rows
    state, action = tf.constant(rows.observation), tf.constant(rows.action)
    transition = state, action, tf.constant(rows.next_observation)
    reward = np.array(agent.world_model.compute_reward(*transition, learned_reward))
    terminated = agent.world_model.predict_termination(*transition).numpy()
    confusion = np.bincount(2 * (rows.terminated > 0) + terminated, minlength=4).reshape(2, 2)

    error = np.sqrt(np.mean(np.square(reward - rows.reward)))
    summary = (
        f"The reward {'function' if task.reward else 'model'} has an RMSE of {error:.2g}, and the "
        f"real rewards have a standard deviation of {rows.reward.std():.2g}."
    )
    if not task.reward and error > 0.25 * rows.reward.std():
        summary += " If the reward is a function of the observations and action, set Task.reward."
    if confusion.ravel()[1:].any():
        summary += (
            f" The termination {'function' if task.termination else 'model'} detects "
            f"{confusion[1, 1]} of {confusion[1].sum()} terminal states, with {confusion[0, 1]} "
            "false positives."
        )
    return "reward", summary, plots.draw_reward_and_termination(rows.reward, reward, confusion)


def _analyze_controller(agent: Agent, steps: OrderedSteps) -> _Section:
    """Compares the logged returns with the imagined returns of the cloned controller."""
    logged, imagined = model_errors.compute_controller_returns(agent, steps)
    summary = (
        f"In {len(logged)} log segments of about {len(steps.step_index) // len(logged)} steps, "
        f"the logged controller's mean return was {logged.mean():.4g}. The cloned controller's "
        f"imagined return from the same initial states is {imagined.mean():.4g}."
    )
    return "controller", summary, plots.draw_controller_returns(logged, imagined)


def _analyze_returns(agent: Agent, directory: RunDirectory) -> _Section:
    """Compares the imagined and the real returns in `metrics.csv`."""
    with atomic_io.wrap_read_errors(directory.metrics_path):
        metrics = pd.read_csv(directory.metrics_path)
    imagined_horizon, real_horizon = agent.judge.horizon, agent.task.horizon
    if (evaluated_rows := metrics.dropna(subset="eval_return")).empty:
        summary = "No policy has been evaluated, so the imagined return is unverified."
        if len(collected_returns := metrics.collected_return.dropna()):
            summary += (
                f" The last real episodes' mean return was {collected_returns.iloc[-1]:.4g}, over "
                f"their actual lengths. Imagined returns cover up to {imagined_horizon} steps."
            )
    else:
        row = evaluated_rows.iloc[-1]
        summary = (
            f"The policy of iteration {row.iteration:.0f} has an imagined return of "
            f"{row.imagined_return:.4g} in up to {imagined_horizon} steps, and a real return of "
            f"{row.eval_return:.4g} in up to {real_horizon} steps."
        )
    return "returns", summary, plots.draw_returns(metrics, imagined_horizon, real_horizon)
