"""The training loop of `metrpo train`, `Learner` and `ControlLoop`."""

import contextlib
import dataclasses
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from metrpo_tf.agents.base import BaseAgent
from metrpo_tf.agents.consistency import InconsistentSteps
from metrpo_tf.agents.metrpo import Agent
from metrpo_tf.collection.driver import EnvironmentFailure, compute_returns
from metrpo_tf.config import parsing, python_bindings
from metrpo_tf.config.ineffective_settings import find_ineffective_settings
from metrpo_tf.console import logger
from metrpo_tf.data.transitions import Episode, Transitions, count_steps
from metrpo_tf.errors import UserError
from metrpo_tf.importers.datasets import bind_dataset_columns
from metrpo_tf.importers.table import Logs
from metrpo_tf.interruption import register_cleanup
from metrpo_tf.metrics import Metrics, measure_seconds
from metrpo_tf.serving.saved_model import PolicyWriter
from metrpo_tf.storage.atomic_io import DirectoryLocked, WriteFailure
from metrpo_tf.storage.run_directory import RunDirectory
from metrpo_tf.tasks.task import Task
from metrpo_tf.training import continuation, resume, startup
from metrpo_tf.training.failure_causes import find_failure_causes
from metrpo_tf.training.monitor import MetricsRow, Monitor, describe_returns
from metrpo_tf.training.run_settings import RunSettings

_MAX_OUTLIER_WARNINGS = 10


@dataclasses.dataclass
class Progress:
    """The training loop's counters. The field names are JSON keys in each checkpoint."""

    eval_steps: int = 0
    wall_seconds: float = 0.0
    eval_return: float | None = None
    reports: dict[str, int] = dataclasses.field(default_factory=dict)  # TensorBoard step by phase.


class Runner:
    """Trains an agent in a run directory. The first `open_run` builds it; later calls reuse it.

    Args:
        directory: The run directory.
        sources: The gin files, bindings and flags.
        warn_about_unused: Whether to warn about settings in `sources` that have no effect.
        allow_smaller_budget: Whether a resume may lower the stored `Run.real_steps`.
    """

    agent: BaseAgent
    settings: RunSettings
    progress: Progress

    def __init__(
        self,
        directory: RunDirectory,
        sources: parsing.ConfigSources,
        warn_about_unused: bool = True,
        allow_smaller_budget: bool = False,
    ) -> None:
        self.directory, self._sources = directory, sources
        self._warn_about_unused, self._allow_smaller_budget = (
            warn_about_unused,
            allow_smaller_budget,
        )
        self._task: Task | None = None

    @contextlib.contextmanager
    def open_run(
        self, real_steps: int | None = None, external_collection: bool = False
    ) -> Iterator[None]:
        """Starts or resumes the run and locks it. On exit, closes the environments it created.

        Args:
            real_steps: If given, overrides `Run.real_steps`.
            external_collection: Whether the caller supplies the episodes, as a control loop does.
        """
        with contextlib.ExitStack() as stack:
            if is_resumed := self.directory.contains_run():
                # Lock before creating the environment, which another trainer may be controlling.
                stack.enter_context(self.directory.lock())
            stack.enter_context(register_cleanup(self._close_task))
            if self._task:
                parsing.configure((), (), {"Run.real_steps": real_steps})
                self.settings = RunSettings()
                self._validate_resume()
                self._write_configuration()
            else:
                self._load_run(is_resumed, real_steps, external_collection, stack)
            yield

    def run_iterations(
        self,
        start_time: float,
        callback: Callable[[MetricsRow], object] | None = None,
        episode_batches: Sequence[Sequence[Transitions]] | None = None,
    ) -> None:
        """Trains until the step budget or the target return is reached, then logs failure causes.

        Args:
            start_time: The `time.perf_counter()` value from which this call's wall time counts.
            callback: Receives each iteration's metrics row. Returning True stops training.
            episode_batches: If given, nothing is collected, and each batch gets one iteration.
        """
        agent, directory, settings = self.agent, self.directory, self.settings
        is_collecting = agent.task.has_env and episode_batches is None
        batches = [*[[]] * self.count_offline_iterations(), *(episode_batches or ())]
        continuation.schedule_checks(agent, directory, settings.check_new_steps, is_collecting)
        progress_range = "real_steps", agent.data.step_count, settings.real_steps
        if not is_collecting:
            progress_range = "iteration", agent.iteration, agent.iteration + len(batches)
        self._prepare_iterations(start_time)
        with self._add_advice_to_errors():
            monitor = Monitor(directory.tensorboard, *progress_range, self.progress.reports)
            with contextlib.closing(monitor):
                while batches or (is_collecting and not self._is_finished()):
                    row = self._run_iteration(batches.pop(0) if batches else None, monitor)
                    should_stop = callback and callback(dict(row))
                    if should_stop is True or should_stop is np.True_:
                        break
            self._prune_policies()  # An earlier process may have been killed before it pruned.
            directory.episodes.release_space()
        if self._has_reached_target():
            logger.info(f"Reached the target return of {settings.target_return:g}.")
        for message in find_failure_causes(agent, directory, settings.eval_episodes):
            logger.info(textwrap.fill(message, 100))

    def roll_back(self, iteration: int, snapshot: Mapping[str, np.ndarray]) -> None:
        """Adds an iteration that deploys `snapshot`, the policy of the earlier `iteration`."""
        agent = self.agent
        if not isinstance(agent, Agent):
            raise UserError("A run with Run.agent = @ModelFree does not support rollback.")
        self._prepare_iterations(time.perf_counter())
        source_row = next((row for row in self._rows if int(row["iteration"]) == iteration), {})
        agent.roll_back(snapshot)
        self.progress.eval_return = None
        metrics = {"imagined_return": float(source_row.get("imagined_return", "nan"))}
        self._save_iteration([], {**metrics, "restored_iteration": iteration})
        self.directory.rollback.delete_after(iteration - 1)
        logger.info(f"iteration {agent.iteration}: restored the policy of iteration {iteration}")

    def count_offline_iterations(self) -> int:
        """Returns the number of remaining iterations that use only the logs."""
        is_offline = self.agent.data.logged_step_count and not self.agent.data.step_count
        return max(self.settings.offline_iterations - self.agent.iteration, 0) if is_offline else 0

    def is_current(self) -> bool:
        """Returns whether no other process has trained in the directory since this agent did."""
        return self.directory.policies.get_last_number() == self.agent.iteration

    def _run_iteration(
        self, episodes: Sequence[Transitions] | None, monitor: Monitor
    ) -> MetricsRow:
        """Trains on `episodes`, or on a new collection if that is None. Returns the metrics row."""
        agent, store = self.agent, self.directory.episodes
        if episodes is None:
            max_steps = self.settings.real_steps - agent.data.step_count
            store.reserve_space(agent.task, agent.collector.get_step_budget(agent.data, max_steps))
            episodes, metrics = agent.train_iteration(max_steps, monitor, store)
        else:
            metrics = agent.learn_from_episodes(episodes, monitor)
        self._warn_about_outliers("real steps")
        with measure_seconds(metrics, "eval_seconds"):
            eval_episodes = self._evaluate_policy() if agent.task.has_env else episodes
        row = self._save_iteration(episodes, metrics, monitor)
        return_texts = describe_returns(agent, eval_episodes, row.get("imagined_return"))
        monitor.log_iteration(row, return_texts)
        return row

    def _prepare_iterations(self, start_time: float) -> None:
        self._start_time = start_time - self.progress.wall_seconds
        self._rows: list[MetricsRow] = self.directory.read_metrics(self.agent.iteration)
        config_text = self.directory.config_path.read_text(encoding="utf-8")
        self._policy_writer = PolicyWriter(self.agent, config_text)

    def _evaluate_policy(self) -> list[Episode]:
        """Runs the evaluation episodes if they are due, and updates `progress`."""
        agent, settings = self.agent, self.settings
        is_last = agent.data.step_count >= settings.real_steps
        is_due = is_last or agent.iteration % settings.eval_every == 0
        recorded: dict[int, Episode] = {}  # Includes the steps of a failed evaluation.
        try:
            episodes = agent.evaluate_policy(settings.eval_episodes if is_due else 0, recorded)
        except EnvironmentFailure as error:
            # Evaluation always uses the same resets, so raising here could fail every resume too.
            logger.warning(f"The evaluation of iteration {agent.iteration} failed. {error.message}")
            episodes = []
        self.progress.eval_steps += count_steps(recorded.values())
        self.progress.eval_return = _compute_mean_return(episodes)
        return episodes

    def _save_iteration(
        self, episodes: Sequence[Transitions], metrics: Metrics, monitor: Monitor | None = None
    ) -> MetricsRow:
        """Writes the policy, the metrics and finally the checkpoint. Returns the metrics row."""
        agent, directory, progress = self.agent, self.directory, self.progress
        with measure_seconds(metrics, "export_seconds"):
            path = directory.policies.directory / str(agent.iteration)
            self._policy_writer.save(path, progress.eval_return)
        progress.wall_seconds = time.perf_counter() - self._start_time
        row = {
            "iteration": agent.iteration,
            "real_steps": agent.data.step_count,
            **(
                {"logged_steps": agent.data.logged_step_count}
                if agent.data.logged_step_count
                else {}
            ),
            "eval_steps": progress.eval_steps,
            "wall_seconds": progress.wall_seconds,
            "eval_return": progress.eval_return,
            "collected_return": _compute_mean_return(episodes),
            **metrics,
        }
        row = {name: float(f"{x:.7g}") if isinstance(x, float) else x for name, x in row.items()}
        self._rows.append(row)
        directory.write_metrics(self._rows)
        if monitor:
            monitor.write_iteration(row)
        directory.checkpoints.save(agent, dataclasses.asdict(progress))
        self._prune_policies()
        return row

    def _prune_policies(self) -> None:
        if keep := self.settings.keep_policies:
            self.directory.policies.prune(keep, protected=self.directory.rollback.list_paths())

    def _is_finished(self) -> bool:
        return self.agent.data.step_count >= self.settings.real_steps or self._has_reached_target()

    def _has_reached_target(self) -> bool:
        target, eval_return = self.settings.target_return, self.progress.eval_return
        return target is not None and eval_return is not None and eval_return >= target

    def _warn_about_outliers(self, source: str) -> None:
        for outlier in self.agent.data.outlier_descriptions[:_MAX_OUTLIER_WARNINGS]:
            logger.warning(f"An outlier in the {source} is excluded from the data: {outlier}.")

    @contextlib.contextmanager
    def _add_advice_to_errors(self) -> Iterator[None]:
        try:
            yield
        except (EnvironmentFailure, WriteFailure) as error:
            advice = "The collected real steps are saved. Repeat the command to resume the run."
            raise type(error)(f"{error.message}\n{advice}") from error
        except InconsistentSteps as error:
            raise InconsistentSteps(
                f"{error.message}\nThe new steps are saved in {self.directory.root}, but excluded "
                "from training. Undo the change and resume, or use a new root_dir. If nothing has "
                "changed, set Run.check_new_steps = False to train on them."
            ) from error

    def _load_run(
        self,
        is_resumed: bool,
        real_steps: int | None,
        external_collection: bool,
        stack: contextlib.ExitStack,
    ) -> None:
        """Builds, restores and validates the agent, and only then writes to the directory.

        A new run's lock is added to `stack`.
        """
        directory, sources = self.directory, self._sources
        sources = sources._replace(overrides={**sources.overrides, "Run.real_steps": real_steps})
        user_settings = startup.load_configuration(directory, sources, is_resumed)
        settings = self.settings = RunSettings()
        bind_dataset_columns(Logs())
        task = self._task = Task()
        startup.validate_action_repeat(task, external_collection)
        logs = startup.load_logs(task, directory, settings.start_from)
        agent = self.agent = settings.create_builder().build_agent(task, logs.episodes)
        if agent.collector.controller:
            python_bindings.record_user_bindings()
        if is_resumed:
            self._validate_resume()
        else:
            startup.validate_new_run(agent, external_collection)
            self._warn_about_outliers("logs")
        self.progress = Progress(**resume.restore_agent(agent, directory))
        task.observation_checker.should_check_precision = not agent.iteration
        if is_resumed:
            # A source run's logs were validated against that run's functions, which may differ.
            validated_logs = () if settings.start_from else logs.episodes
            continuation.check_stored_functions(agent, directory, validated_logs)
        self._ineffective_settings = find_ineffective_settings(agent, external_collection)
        source_episodes = self._load_source_run(is_resumed, external_collection)

        if not is_resumed:  # Locking creates the directory, so it follows the validation.
            stack.enter_context(directory.lock())
            if directory.contains_run():
                raise DirectoryLocked(f"Another process just started a run in {directory.root}.")
        directory.rewind_to_iteration(agent.iteration)
        if not settings.check_new_steps:
            directory.episodes.accept_rejected(agent.data.episode_count)
        rejected_steps = directory.episodes.count_rejected_steps(agent.data.episode_count)
        agent.data.add_unstored_steps(rejected_steps)
        if source_episodes is not None:
            # `inheriting` marks the copy as unfinished in run.json, so that a resume repeats it.
            self._write_configuration(inheriting=True)
            resume.copy_source_run(agent, directory, source_episodes)
        self._write_configuration()
        logs.save(directory.logs_path)

        logger.info(f"Variables, data and graphs are on {agent.device}.")
        if self._warn_about_unused:
            for text in parsing.describe_unused_settings(user_settings, self._ineffective_settings):
                logger.warning(text)
        if iteration := agent.iteration:
            logger.info(
                f"Resuming after iteration {iteration}, at {agent.data.step_count} real steps."
            )

    def _load_source_run(
        self, is_resumed: bool, external_collection: bool
    ) -> dict[int, Episode] | None:
        """Loads `Run.start_from` and returns its episodes, or None if unset or already copied."""
        agent, source_root = self.agent, self.settings.start_from
        is_copied = is_resumed and not self.directory.manifest.read().get("inheriting")
        if not source_root or is_copied or agent.iteration:
            return None
        episodes = resume.load_source_run(agent, source_root, self.settings.real_steps)
        if not (agent.task.has_env or external_collection or self.count_offline_iterations()):
            raise UserError(
                f"No iteration remains after the {agent.iteration} of start_from={source_root}. "
                "Pass --env, or, for a run on logs alone, set a larger Run.offline_iterations."
            )
        return episodes

    def _validate_resume(self) -> None:
        budget = sys.maxsize if self._allow_smaller_budget else self.settings.real_steps
        resume.validate_resume_config(self.directory, self.agent.task, budget)

    def _write_configuration(self, **entries: object) -> None:
        """Writes `config.gin`, and the manifest with the additional `entries`."""
        manifest = resume.build_manifest(self.agent.task, self.settings.real_steps)
        manifest["ineffective_settings"] = self._ineffective_settings
        self.directory.write_configuration(parsing.format_operative_config(), manifest | entries)

    def _close_task(self) -> None:
        if self._task:
            self._task.close()


def _compute_mean_return(episodes: Sequence[Transitions]) -> float | None:
    return float(np.mean(compute_returns(episodes))) if episodes else None
