"""The actor that selects the actions of real episodes from the policy."""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from metrpo_tf.errors import UserError, describe_exception
from metrpo_tf.policy import Policy
from metrpo_tf.protocols import ExplorationSample
from metrpo_tf.randomness import Stream, create_generator, draw_integer_seed
from metrpo_tf.settings import check_size
from metrpo_tf.tasks.task import Task


class InvalidAction(UserError):
    """The policy's output is NaN or infinite."""


class PolicyActor:
    """An `Actor` that evaluates the policy for all environments in one call.

    Each environment has separate policy parameters, to allow parameter noise.
    """

    def __init__(self, task: Task, policy: Policy, seed: int) -> None:
        check_size("Task.copies and Policy.hidden", task.copies, len(policy.get_parameters()))
        self._task, self._policy, self._seed = task, policy, seed
        self._parameters = tf.Variable(tf.tile([policy.get_parameters()], [task.copies, 1]))
        self._samples: dict[int, ExplorationSample] = {}  # By environment index.

    def set_exploration(
        self, stream: Stream, sample_exploration: Callable[[np.random.Generator], ExplorationSample]
    ) -> "PolicyActor":
        """Sets the random stream and the exploration of subsequent episodes. Returns `self`."""
        self._stream, self._sample_exploration = stream, sample_exploration
        return self

    def start_episode(self, env_index: int, episode_index: int) -> int:
        """Samples the episode's exploration, and returns its reset seed. Trials share one seed."""
        seed_index = 0 if self._stream is Stream.TRIAL else episode_index
        rng = create_generator(self._seed, self._stream, seed_index)
        reset_seed = draw_integer_seed(rng)
        self._samples[env_index] = self._sample_exploration(rng)
        parameters = self._samples[env_index].parameters.astype(np.float32)
        self._parameters.scatter_nd_update([[env_index]], parameters[None])
        return reset_seed

    def select_actions(self, observations: np.ndarray, env_indices: list[int]) -> np.ndarray:
        """Returns actions `[N, A]` for windows `[N, W]`, with noise in the rows `env_indices`."""
        actions = self._concrete_function(tf.constant(observations)).numpy()
        for env_index in env_indices:
            _, sample_noise, controller = self._samples[env_index]
            if controller:
                actions[env_index] = self._call_controller(controller, observations[env_index])
            actions[env_index] += sample_noise()
        if not np.isfinite(actions[env_indices]).all():
            raise InvalidAction(
                f"The policy's output is not finite: {actions[env_indices]}. The weights have "
                "diverged, or Policy.network is undefined for this observation."
            )
        return self._task.actions.from_unit(actions)

    def _compute_means(self, windows: tf.Tensor) -> tf.Tensor:
        """Returns mean actions `[N, A]` for `windows` `[N, W]`, each with its row's parameters."""
        rows = windows[:, None], self._parameters.read_value()
        return tf.vectorized_map(lambda row: self._policy.compute_window_mean(*row)[0], rows)

    @functools.cached_property
    def _concrete_function(self) -> Callable[[tf.Tensor], tf.Tensor]:
        """The trace of `_compute_means`. A `tf.function` lookup takes longer than the call."""
        windows = tf.TensorSpec([self._task.copies, self._task.window.size])
        # `vectorized_map` needs a graph, so eager mode disables only XLA.
        jit_compile = not tf.config.functions_run_eagerly()
        function = tf.function(self._compute_means, jit_compile=jit_compile, autograph=False)
        return function.get_concrete_function(windows)

    def _call_controller(
        self, controller: Callable[[np.ndarray], object], window: np.ndarray
    ) -> np.ndarray:
        """Returns the controller's action `[A]` in [-1, 1] for the newest frame of `window`."""
        task = self._task
        observation = window[: task.window.frame_size].copy()
        try:
            action = np.array(controller(observation), np.float32).ravel()
            if len(action) != task.action_size or not np.isfinite(action).all():
                raise ValueError(f"it returned {action}")
        except Exception as error:
            raise UserError(
                f"Collector.controller must take an observation and return {task.action_size} "
                f"finite action value(s). {describe_exception(error)}"
            ) from error
        return task.actions.clip_unit(task.actions.to_unit(action))
