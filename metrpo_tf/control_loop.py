"""The Python API for learning in a control loop that the user's program runs."""

import contextlib
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from metrpo_tf.console import logger
from metrpo_tf.errors import UserError
from metrpo_tf.learner import BaseLearner
from metrpo_tf.serving.loader import LoadedPolicy
from metrpo_tf.storage import atomic_io
from metrpo_tf.storage.manifest import check_run_exists
from metrpo_tf.tasks.spaces import InvalidObservation

# These load TensorFlow or pandas, which `import metrpo_tf` must not do.
if TYPE_CHECKING:
    from metrpo_tf.collection.episode_recorder import EpisodeRecorder
    from metrpo_tf.importers.table import LogSource
    from metrpo_tf.training.runner import Runner

# One number per column, by column name or in column order.
ColumnValues = Mapping[str, float] | Sequence[float] | np.ndarray | float


class InvalidCallOrder(UserError):
    """A `ControlLoop` method was called in a state that does not allow it."""


class ControlLoop(BaseLearner):
    """Learns without an environment object: alternate `act` and `record`, then call `improve`.

    Each recorded step and each iteration is on disk when its call returns. The run directory is
    locked until `close` is called or the `with` block ends. Observations and actions are in the
    plant's units: either a sequence in column order, or a mapping from column name to value.

    Args:
        root_dir: The run directory. An existing run is resumed.
        preset: A preset name or gin file, or a sequence of them, as for `Learner`.
        settings: Gin bindings that override the preset. The preset or these bindings must define
            the plant's `Columns`.
        logs: Logged data to train on first: any value of `Logs.path`, or a DataFrame.
        seed: The seed of all random draws. Sets `Agent.seed`.

    Attributes:
        root_dir: The absolute path of the run directory.

    Raises:
        UserError: The configuration or the logs are invalid, the settings conflict with those of
            the resumed run, or another process has locked `root_dir`.
    """

    def __init__(
        self,
        root_dir: str | Path,
        preset: str | Path | Sequence[str | Path] | None = None,
        *,
        settings: Mapping[str, Any] | None = None,
        logs: "LogSource | None" = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(None, preset, settings=settings, logs=logs, seed=seed, root_dir=root_dir)
        self._open_runner: Runner | None = None
        self._episode: EpisodeRecorder | None = None
        self._has_pending_action = False  # True between `act` and `record`.
        self._open_run()

    @classmethod
    def load(cls, root_dir: str | Path, settings: Mapping[str, Any] | None = None) -> Self:
        """Opens an existing run with its stored configuration.

        Args:
            root_dir: The run directory.
            settings: Changes to the settings that may change on resume. Settings whose values are
                Python objects must be passed again, since `config.gin` cannot store them.

        Returns:
            The open control loop.

        Raises:
            UserError: `root_dir` contains no run or is locked by another process, or `settings`
                conflicts with the stored configuration.
        """
        check_run_exists(Path(root_dir).expanduser())
        return cls(root_dir, settings=settings)

    def act(
        self,
        observation: ColumnValues,
        explore: bool = True,
        *,
        applied: ColumnValues | None = None,
    ) -> np.ndarray:
        """Selects the next action, and starts an episode if none is in progress.

        A call that raises an exception does not change the episode or the data.

        Args:
            observation: The current observation `[F]`. After an episode's first step, it must
                equal the `next_observation` of the last `record`.
            explore: If True, adds exploration noise. It must not change within an episode.
            applied: The action `[A]` that is applied to the plant when the episode starts, which
                initializes the observation history. Without data or a controller, exploration is
                centred on it. If None, it is estimated from the data, or else is the middle of
                the action range. Ignored after the episode's first step.

        Returns:
            The action `[A]`, within its bounds.

        Raises:
            InvalidCallOrder: The previous action has not been recorded, the logs have not been
                trained on yet, or the loop is closed.
            InvalidObservation: `observation` contains an invalid reading.
            UserError: An argument is malformed, out of bounds or inconsistent with the episode;
                the policy's output is not finite; or nothing limits the exploration noise.
        """
        self._check_no_pending_action("act")
        agent = self._runner.agent
        observation = self._convert_observation(observation, "observation")
        # `Collector.controller` may have gin bindings.
        with agent.use_device(), self.use_configuration():
            if not (episode := self._episode):
                episode = self._start_episode(observation, explore, applied)
            elif not np.array_equal(observation, episode.observation):
                raise UserError(
                    f"observation={observation} differs from the last recorded next_observation="
                    f"{episode.observation}. Pass that value, or call end_episode() after a pause."
                )
            elif explore != self._is_exploring:
                raise UserError(f"Call end_episode() before changing to explore={explore}.")
            windows = np.tile(episode.window, [agent.task.copies, 1])
            action = self._actor.select_actions(windows, [0])[0]
        self._episode, self._has_pending_action = episode, True
        return action

    def record(
        self,
        applied: ColumnValues,
        next_observation: ColumnValues,
        reward: float | None = None,
        terminated: bool = False,
    ) -> None:
        """Stores the transition that followed the last `act`.

        A call that is rejected does not change the episode or the data, so it can be repeated.

        Args:
            applied: The action `[A]` that was applied to the plant, after any interlock.
            next_observation: The observation `[F]` one time step later.
            reward: The step's reward. If None, the function `Columns.reward` computes it.
            terminated: Whether the step reached a terminal state. If True, the episode ends.

        Raises:
            InvalidCallOrder: No action from `act` is pending, or the loop is closed.
            InvalidObservation: `next_observation` contains an invalid reading.
            UserError: An argument is malformed, `applied` is out of bounds, the reward is missing
                or not finite, or the step cannot be written.
        """
        from metrpo_tf.data.function_validation import apply_function
        from metrpo_tf.data.transitions import Transitions

        task, episode = self._runner.agent.task, self._episode
        if not (self._has_pending_action and episode):
            raise InvalidCallOrder("No action is pending: call act() once before each record().")
        action = self._convert_action(applied)
        next_observation = self._convert_observation(next_observation, "next_observation")
        if reward is None:
            if not task.reward:
                raise UserError("reward=None requires Columns.reward to be a function.")
            used = task.select_columns(episode.observation[None])
            next_used = task.select_columns(next_observation[None])
            with self.use_configuration():
                reward = apply_function(task.reward, used, action[None], next_used)[0]
        reward = _convert_to_array(reward, ["reward"], "reward")[0]
        if not np.isfinite(reward):
            raise UserError(f"reward must be finite, but got reward={reward}.")

        step = Transitions(episode.observation, action, reward, next_observation, bool(terminated))
        self._runner.directory.episodes.append_step(episode.index, step, episode.initial_action)
        episode.add_step(step)
        self._has_pending_action = False
        if terminated:
            self.end_episode()

    def end_episode(self) -> None:
        """Ends the current episode, if any, without marking its last state as terminal.

        Call it at a reset, a pause or a lost reading. An unrecorded action is discarded.

        Raises:
            UserError: The episode cannot be written.
        """
        if self._episode and self._episode.step_count:
            self._episode.finish_episode()
            self._next_episode_index += 1
        self._episode, self._has_pending_action = None, False

    def improve(self, iterations: int = 5) -> LoadedPolicy:
        """Ends the episode, fits the models to all new episodes, and optimizes the policy.

        Blocks for seconds to minutes. With logs, the remaining `Run.offline_iterations` run first.
        If any remain and no episode has been recorded, only those iterations run.

        Args:
            iterations: The number of training iterations.

        Returns:
            The policy that `act` uses from now on.

        Raises:
            InvalidCallOrder: The last action has not been recorded, there are no data yet, or the
                loop is closed.
            UserError: `iterations` is not a positive integer, the new steps are inconsistent with
                the stored data, or a file cannot be written.
        """
        from metrpo_tf.collection.episode_recorder import EpisodeRecorder

        self._check_no_pending_action("improve")
        if not (isinstance(iterations, int) and iterations > 0):
            raise UserError(f"iterations must be a positive integer, but got {iterations!r}.")
        self.end_episode()
        runner, start_time = self._runner, time.perf_counter()
        agent, directory = runner.agent, runner.directory
        # An empty episode replaces an unreadable one, so that later episodes keep their indices.
        empty_episode = EpisodeRecorder(agent.task, 0, {}).finish_episode()
        new_indices = range(agent.data.episode_count, self._next_episode_index)
        episodes = [directory.episodes.get(index) or empty_episode for index in new_indices]
        if not episodes and agent.data.is_empty:
            raise InvalidCallOrder("improve() has no data: call record() first, or pass logs.")
        episode_batches = [episodes, *[[]] * (iterations - 1)]
        if runner.count_offline_iterations() and not episodes:
            episode_batches = []
        if agent.iteration:
            with agent.use_device():
                snapshot = agent.policy.create_snapshot()
            keep_count = runner.settings.keep_policies
            directory.rollback.add(agent.iteration, snapshot, bool(episodes), keep_count)
        with self._update_agent():
            runner.run_iterations(start_time, episode_batches=episode_batches)
        return self.policy()

    def rollback(self) -> LoadedPolicy:
        """Ends the episode, and restores the policy that was in use before the last `improve`.

        The restored policy is saved as a new iteration. The data and the dynamics models do not
        change. Each further call undoes one more `improve`.

        Returns:
            The restored policy, which `act` uses from now on.

        Raises:
            InvalidCallOrder: The last action has not been recorded, or the loop is closed.
            UserError: No earlier policy is stored, or the run is model-free.
        """
        self._check_no_pending_action("rollback")
        runner = self._runner
        iteration, snapshot = runner.directory.rollback.read_previous(runner.agent.iteration)
        self.end_episode()
        with self._update_agent():
            runner.roll_back(iteration, snapshot)
        return self.policy()

    def save(self, path: str | Path) -> None:
        """Copies the run directory, including the steps of an unfinished episode.

        Args:
            path: The directory to create, which `ControlLoop.load` can then open.

        Raises:
            UserError: `path` already exists, is inside the run directory, or is not writable.
        """
        path = Path(path).expanduser().resolve()
        if path.exists() or path.is_relative_to(self.root_dir):
            raise UserError(f"path={path} must be a new path outside root_dir={self.root_dir}.")
        with atomic_io.write_atomically(path) as temporary_path:
            shutil.copytree(self.root_dir, temporary_path, ignore=shutil.ignore_patterns(".*"))

    def close(self) -> None:
        """Ends the episode and unlocks the run directory. Further calls have no effect.

        `policy`, `metrics`, `diagnose`, `export` and `save` still work on a closed loop.

        Raises:
            UserError: The episode cannot be written.
        """
        with self._exit_stack:
            self.end_episode()
        self._open_runner = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    @property
    def _runner(self) -> "Runner":
        if not self._open_runner:
            raise InvalidCallOrder("The loop is closed. Reopen it with ControlLoop.load().")
        return self._open_runner

    def _open_run(self) -> None:
        runner = self.create_runner()
        with self.use_configuration(), contextlib.ExitStack() as stack:
            stack.enter_context(runner.open_run(external_collection=True))
            agent = runner.agent
            with agent.use_device():  # Compiles the actor now, so that the first `act` is fast.
                windows = np.zeros([agent.task.copies, agent.task.window.size], np.float32)
                agent.collector.create_actor(agent.data).select_actions(windows, [])
                self._action_estimator = agent.data.fit_action_estimator()
            stored_indices = runner.directory.episodes.list_indices()
            self._next_episode_index = max([agent.data.episode_count - 1, *stored_indices]) + 1
            self._exit_stack = stack.pop_all()
        self._open_runner = runner

    @contextlib.contextmanager
    def _update_agent(self) -> Iterator[None]:
        """Wraps a change to the agent. On an exception, reloads the last checkpoint."""
        agent = self._runner.agent
        try:
            with self.use_configuration():
                yield
        except BaseException:
            self.close()
            self._open_run()  # The agent's variables may be partly updated.
            raise
        with agent.use_device():
            self._action_estimator = agent.data.fit_action_estimator()

    def _start_episode(
        self, observation: np.ndarray, explore: bool, applied: ColumnValues | None
    ) -> "EpisodeRecorder":
        from metrpo_tf.collection.episode_recorder import EpisodeRecorder

        agent = self._runner.agent
        task, data, collector = agent.task, agent.data, agent.collector
        if data.logged_step_count and not agent.iteration:
            raise InvalidCallOrder("No policy has been trained on the logs: call improve() first.")
        if collector.is_unconstrained and not data.logged_step_count and (explore or data.is_empty):
            raise UserError(
                "Without logs or Collector.controller, the actions would be random over their "
                "whole range. Set Collector.max_noise to the largest deviation that is safe for "
                "the plant, in the actions' units, and pass the current action as act(applied=)."
            )
        if data.is_empty and applied is None and not collector.controller:
            logger.warning("act() got applied=None, so it explores around the mid-range action.")
        episode = EpisodeRecorder(task, self._next_episode_index, self._runner.directory.episodes)
        action = episode.initial_action = None if applied is None else self._convert_action(applied)
        self._actor, self._is_exploring = collector.create_actor(data, explore, action), explore
        self._actor.start_episode(0, episode.index)
        if action is None and (estimator := self._action_estimator):
            action = estimator.estimate_action(task.select_columns(observation), task.actions)
        episode.start_episode(observation, action)
        return episode

    def _check_no_pending_action(self, method_name: str) -> None:
        if self._has_pending_action:
            raise InvalidCallOrder(
                f"An action is pending: call record() or end_episode() before {method_name}()."
            )

    def _convert_action(self, applied: ColumnValues) -> np.ndarray:
        """Validates an applied action, and returns it `[A]` with rounding errors clipped."""
        task = self._runner.agent.task
        action = _convert_to_array(applied, task.action_names, "applied")
        low, high = task.actions.low, task.actions.high
        if (is_out_of_bounds := task.actions.mark_out_of_bounds(action)).any():
            index = int(is_out_of_bounds.argmax())
            raise UserError(
                f"applied has {task.action_names[index]}={action[index]:g}, which is outside the "
                f"action bounds [{low[index]:g}, {high[index]:g}]."
            )
        return action.clip(low, high)

    def _convert_observation(self, values: ColumnValues, argument_name: str) -> np.ndarray:
        """Validates an observation, and returns it as an array `[F]`."""
        from metrpo_tf.collection.episode_recorder import describe_invalid_step

        task = self._runner.agent.task
        observation = _convert_to_array(values, task.observation_names, argument_name)
        previous = self._episode.observation if self._episode else None
        if reason := describe_invalid_step(task, observation, previous=previous):
            raise InvalidObservation(
                f"{argument_name} has {reason}. The call had no effect: repeat it with a valid "
                "reading, or call end_episode()."
            )
        return observation


def _convert_to_array(values: Any, column_names: Sequence[str], argument_name: str) -> np.ndarray:
    """Returns a flat float32 copy of `ColumnValues`, in the order of `column_names`."""
    if hasattr(values, "keys"):
        if missing_names := [name for name in column_names if name not in values]:
            raise UserError(f"{argument_name} is missing the columns {missing_names}.")
        values = [values[name] for name in column_names]
    try:
        with np.errstate(over="ignore"):
            return np.array(values, np.float32).reshape(len(column_names))
    except (TypeError, ValueError) as error:
        message = f"{argument_name}={values!r} must have one number for each of {[*column_names]}."
        raise UserError(message) from error
