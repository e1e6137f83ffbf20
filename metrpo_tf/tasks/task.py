"""A `TaskSpec` together with its live environments, built from gin settings."""

import contextlib
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
import tensorflow as tf
from annotated_types import Interval

from metrpo_tf.console import logger
from metrpo_tf.errors import UserError, describe_exception
from metrpo_tf.interruption import handle_termination, register_cleanup
from metrpo_tf.settings import Function, Natural, RowCount, configurable
from metrpo_tf.tasks import environments
from metrpo_tf.tasks.columns import Columns
from metrpo_tf.tasks.conformance import ObservationChecker
from metrpo_tf.tasks.readings import ReadingValidator
from metrpo_tf.tasks.spaces import flatten_observation, get_flat_bounds, list_box_keys
from metrpo_tf.tasks.spec import TaskSpec, TransitionFunction

DEFAULT_HORIZON, _SIMULATOR_COPIES = 1000, 10


@configurable
class Task(TaskSpec):
    """Environment definition: a Gymnasium environment, or a plant that `Columns` describes.

    `reward` and `termination` take observations `[B, F]`, actions `[B, A]` in the environment's
    units, and next observations `[B, F]`, and return `[B]`. An environment may supply defaults in
    its attributes `reward_function`, `termination_function` and `hidden_columns`. Those defaults
    are ignored if `columns` is set or the environment has wrappers. `reward_function` is also
    ignored if `action_repeat` exceeds 1.

    Args:
        env: Gymnasium environment id. From Python, it may also be an environment object, which
            the library does not close.
        arguments: Keyword arguments for the environment's constructor.
        wrappers: Environment wrappers, innermost first. Each takes an environment and returns one.
        reward: Reward function of a transition. If there is none, the reward is learned.
        termination: Termination function, which returns whether a transition ends the episode. If
            there is none, termination is learned.
        columns: Feature selection. The indices of the F columns of the flattened observation that
            are used for learning. By default, all columns.
        hidden_columns: Columns excluded from the model input. Indices, among the F used columns,
            that the dynamics models predict but do not receive, such as absolute positions.
        history: Frame stacking. The number of earlier observations, each with its action, in the
            input of the models and the policy.
        action_repeat: Frame skip. The number of environment steps for which each action is held.
            Their rewards are summed. `horizon`, `Run.real_steps` and all other step counts are in
            decisions, each of which is this many environment steps.
        horizon: Maximum episode length, in steps. By default, the environment's time limit divided
            by `action_repeat` and rounded up, or 1000 if it has none.
        copies: Number of parallel environment instances. By default, 10 for the simulators of
            Gymnasium, the Control Suite and the paper, and 1 for other environments, for an object
            and when rendering.
    """

    def __init__(
        self,
        *,
        env: str | gym.Env | None = None,
        arguments: dict[str, object] | None = None,
        wrappers: Sequence[Callable[..., gym.Env]] = (),
        reward: Function | None = None,
        termination: Function | None = None,
        columns: Sequence[Natural] | None = None,
        hidden_columns: Sequence[Natural] | None = None,
        history: Annotated[int, Interval(ge=0, le=1000)] = 0,
        action_repeat: Annotated[int, Interval(ge=1, le=1000)] = 1,
        horizon: RowCount | None = None,
        copies: Annotated[int, Interval(ge=1, le=1000)] | None = None,
    ) -> None:
        self.column_settings, self.has_env = Columns(), env is not None
        self.env_id = "the plant" if env is None else environments.get_environment_name(env)
        self._is_borrowed = not isinstance(env, str)
        if self._is_borrowed and (arguments or (copies or 1) > 1):
            raise UserError(f"Task.arguments and Task.copies need an id as Task.env, not {env}.")
        self.action_repeat, reward = action_repeat, reward or self.column_settings.reward_function
        if action_repeat > 1:
            self._check_action_repeat(reward)
        self._env = env
        self._options = arguments or {}, wrappers, horizon and horizon * action_repeat
        self._instances: dict[int, gym.Env] = {}
        self.copies, self.uses_py_function = 1, False
        self.wrapper_names: list[str] = []
        self.time_limit: int | None = None
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            spaces = (
                self._inspect_env(copies) if self.has_env else self.column_settings.build_spaces()
            )
            self._has_default_horizon = not (horizon or self.time_limit)
            observation_names, action_names = self.column_settings.resolve_names(
                self.env_id, *spaces
            )
            _check_columns("columns", columns, len(observation_names))
            # Column selection or a wrapper may invalidate the environment's own functions.
            is_unchanged = self.has_env and not (columns or self.wrapper_names)
            base_env = self.get_instance(0).unwrapped if is_unchanged else None
            if action_repeat == 1:
                reward = reward or getattr(base_env, "reward_function", None)
            if hidden_columns is None:
                hidden_columns = getattr(base_env, "hidden_columns", None) or ()
            _check_columns("hidden_columns", hidden_columns, len(columns or observation_names))
            super().__init__(
                spaces[0],
                spaces[1],
                observation_names,
                action_names,
                np.array(columns or range(len(observation_names))),
                horizon or self.time_limit or DEFAULT_HORIZON,
                history,
                self.column_settings.external,
                hidden_columns,
                reward,
                termination or getattr(base_env, "termination_function", None),
            )
            self._check_function("reward", self.reward)
            self._check_function("termination", self.termination)
            self._box_keys = list_box_keys(self.observation_space)
            self._create_validators()
            on_error.pop_all()

    def get_instance(self, index: int) -> gym.Env:
        """Returns the environment instance `index`, which is created on first use.

        One of its steps is one decision: it applies `action_repeat`, outside all other wrappers.
        """
        return environments.repeat_actions(self._get_base_instance(index), self.action_repeat)

    def flatten_observation(self, observation: Any) -> np.ndarray:
        """Returns a flat float32 copy of one observation from the environment."""
        if isinstance(self.observation_space, gym.spaces.Box):  # Fast paths for the common cases.
            return np.array(observation, np.float32).ravel()
        if keys := self._box_keys:
            return np.concatenate([observation[key] for key in keys], None, dtype=np.float32)
        return flatten_observation(self.observation_space, observation, is_single=True).ravel()

    def warn_about_default_horizon(self) -> None:
        """Called when `horizon` truncates an episode. Warns once if `horizon` is the default."""
        if self._has_default_horizon:
            self._has_default_horizon = False
            logger.warning(
                f"{self.env_id} has no TimeLimit wrapper, so episodes and their returns are "
                f"truncated at {self.horizon} steps. Set Task.horizon to the episode length."
            )

    def close(self) -> None:
        """Closes the instances that this task created. `get_instance` can create them again."""
        while self._instances and not self._is_borrowed:
            try:
                self._instances.popitem()[1].close()
            except Exception as error:  # Raising here would mask the original exception.
                warnings.warn(f"Closing {self.env_id} raised {error!r}.", stacklevel=1)

    def _get_base_instance(self, index: int) -> gym.Env:
        if index not in self._instances:
            assert self._env is not None
            try:
                self._instances[index] = environments.make_environment(self._env, *self._options)
            except UserError:
                raise
            except Exception as error:  # A user's constructor may raise anything.
                hint = " If it allows only one instance, set Task.copies = 1." if index else ""
                raise UserError(
                    f"Cannot make environment {self.env_id!r}: {describe_exception(error)}.{hint}"
                ) from error
        return self._instances[index]

    def _inspect_env(self, copies: int | None) -> tuple[gym.Space, gym.Space]:
        """Returns the spaces, and sets `copies`, `wrapper_names` and `time_limit`."""
        env = self._get_base_instance(0)
        environments.check_no_running_statistics(env)
        is_parallel = environments.is_simulator(env) and not (self._is_borrowed or env.render_mode)
        self.copies = copies or (_SIMULATOR_COPIES if is_parallel else 1)
        self.wrapper_names = environments.list_wrapper_names(env)
        if step_limit := environments.get_time_limit(env):
            self.time_limit = math.ceil(step_limit / self.action_repeat)
        return env.observation_space, env.action_space

    def _check_action_repeat(self, reward: Function | None) -> None:
        setting = f"Task.action_repeat = {self.action_repeat}"
        if not self.has_env:
            raise UserError(
                f"{setting} needs Task.env, because the library repeats actions only in an "
                "environment that it steps. Remove it. For a longer control period, set "
                "Logs.period, and call the policy at that period."
            )
        if reward:
            raise UserError(
                f"{setting} cannot be combined with a reward function, which cannot see the "
                "intermediate steps whose rewards are summed. Remove the function from Task.reward "
                "or Columns.reward, so that the reward is learned."
            )

    def _create_validators(self) -> None:
        names, labels = self.used_names, [*map(self.describe_column, self.columns)]
        if unknown := [name for name in self.column_settings.valid_ranges if name not in names]:
            raise UserError(
                f"Columns.valid_ranges has {unknown[0]!r}, which is not among the used observation "
                f"columns: {textwrap.shorten(', '.join(names), 200)}."
            )
        declared = get_flat_bounds(self.observation_space)[:, self.columns]
        self.reading_validator = ReadingValidator(
            names, labels, declared, self.column_settings.valid_ranges
        )
        self.observation_checker = ObservationChecker(
            self.observation_space, self.env_id, self.columns, labels
        )

    def _check_function(self, name: str, function: TransitionFunction | None) -> None:
        """Checks that `function` can be traced, and that it returns one value for each row."""
        if function is None:
            return
        batch_size = len(self.columns) + self.action_size + 1  # Differs from the other sizes.
        observation = tf.TensorSpec([batch_size, len(self.columns)])
        arguments = observation, tf.TensorSpec([batch_size, self.action_size]), observation
        try:
            traced = tf.function(lambda *x: tf.convert_to_tensor(function(*x)), autograph=False)
            graph = traced.get_concrete_function(*arguments)
        except Exception as error:
            reason = describe_exception(error).splitlines()[0]
            raise UserError(
                f"Task.{name} must work on tensors (observation, action, next observation), "
                f"but it raised {reason}"
            ) from error
        self.uses_py_function |= any("PyFunc" in op.type for op in graph.graph.get_operations())
        if (shape := graph.output_shapes) != [batch_size]:
            raise UserError(
                f"Task.{name} must return one value for each row, but for {batch_size} rows it "
                f"returned shape {shape}."
            )


@contextlib.contextmanager
def open_task(**settings: Any) -> Iterator[Task]:
    """Yields `Task(**settings)`, and closes it on exit, even if a signal ends the process."""
    with handle_termination():
        task = Task(**settings)
        with register_cleanup(task.close):
            yield task


def _check_columns(name: str, columns: Sequence[int] | None, size: int) -> None:
    if columns and max(columns) >= size:
        raise UserError(f"Task.{name} has index {max(columns)}, but there are only {size} columns.")
