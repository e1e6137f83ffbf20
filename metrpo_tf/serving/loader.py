"""Loads a saved policy. TensorFlow or LiteRT is imported only when a policy is loaded."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from metrpo_tf.errors import UserError
from metrpo_tf.serving.policy_description import PolicySpec
from metrpo_tf.storage import atomic_io
from metrpo_tf.storage.policy_versions import DESCRIPTION_PATH, PolicyVersions
from metrpo_tf.tasks.action_estimator import ActionEstimator
from metrpo_tf.tasks.readings import ValidRange
from metrpo_tf.tasks.spaces import InvalidObservation, flatten_observation

_ServingFunction = Callable[[np.ndarray], np.ndarray]  # Windows `[B, W]` to actions `[B, A]`.


class LoadedPolicy:
    """A saved deterministic policy that runs on the CPU. `load_policy` creates one.

    Args:
        path: A SavedModel directory, or the `model.tflite` in one.

    Attributes:
        path: The path that the policy was loaded from.
        description: The contents of the policy's `policy.json`.
        observation_space: The Gymnasium space of one observation.
        action_space: The Gymnasium space of one action.
        action_repeat: The number of environment steps for which the caller must hold each action.

    Raises:
        UserError: The files are missing or corrupt, or LiteRT is needed but not installed.
    """

    def __init__(self, path: Path) -> None:
        is_litert = path.suffix == ".tflite"
        self.path = path
        self.description = atomic_io.read_json(
            (path.parent if is_litert else path) / DESCRIPTION_PATH
        )
        self._spec = spec = PolicySpec(self.description)
        self.observation_space, self.action_space = spec.observation_space, spec.actions.space
        self.action_repeat = spec.action_repeat
        arrays = {k: np.array(x) for k, x in self.description.get("initial_action", {}).items()}
        self._action_estimator = ActionEstimator(**arrays) if arrays else None
        self._previous_step: tuple[np.ndarray, np.ndarray] | None = None  # Windows and actions.
        with atomic_io.wrap_read_errors(path):
            self._compute_actions = _load_litert(path) if is_litert else _load_saved_model(path)

    def serve(self, windows: np.ndarray) -> np.ndarray:
        """Calls the serving signature. Unlike `predict`, it neither uses nor updates the history.

        Args:
            windows: Float32 inputs `[B, W]` in the environment's units. Each is a flattened
                observation, followed by `Task.history` earlier observations and actions.
                `description["window"]` names the columns.

        Returns:
            Float32 actions `[B, A]` in the environment's units. A row is NaN if its window has an
            invalid reading, or if the network's output is not finite.
        """
        actions = self._compute_actions(windows)
        if "valid_ranges" in self.description["observation"]:
            return actions
        # The graph of a format 1 policy has no input validation.
        is_valid = self._spec.valid_range.mark_valid(np.asarray(windows))
        return np.where(is_valid[:, self._spec.used_indices].all(1, keepdims=True), actions, np.nan)

    def check_actions(self, windows: np.ndarray, actions: np.ndarray) -> None:
        """Raises an exception if `serve` returned NaN for any row.

        Args:
            windows: The inputs `[B, W]` of `serve`.
            actions: The actions `[B, A]` that `serve` returned.

        Raises:
            InvalidObservation: An action is NaN. The message names the first such row and why.
        """
        if not (is_nan := np.isnan(actions[:, 0])).any():
            return
        row, indices = int(is_nan.argmax()), self._spec.used_indices
        valid_range = ValidRange._make(field[indices] for field in self._spec.valid_range)
        names = [self._spec.input_names[index] for index in indices]
        invalid = valid_range.describe_invalid(windows[row, indices], names, names)
        reason = f"the input has {invalid}" if invalid else "the network's output is not finite"
        raise InvalidObservation(f"The policy returns no action for row {row}: {reason}.")

    def predict(
        self,
        observation: Any,
        state: None = None,
        episode_start: np.ndarray | bool | None = None,
        deterministic: bool = True,
        *,
        applied: Any = None,
    ) -> tuple[np.ndarray, None]:
        """Computes the action for an observation or a batch, with Stable-Baselines3's signature.

        Hold the action for `action_repeat` environment steps, which together are one time step.
        A policy with `Task.history` stores the earlier observations and actions, so call this
        method once per time step. A call that raises an exception does not change that history.
        A policy without a history ignores `episode_start` and `applied`.

        Args:
            observation: One observation as the environment returns it, or a batch of B. For a
                `Box` space, it may also be a mapping or a pandas object keyed by column name.
            state: Ignored. It exists for compatibility with Stable-Baselines3.
            episode_start: One boolean, or a mask `[B]`. The history is reset where it is True.
            deterministic: Ignored, since the policy is always deterministic.
            applied: The action `[A]` or `[B, A]` that is currently applied, as an array or keyed
                by column name. Pass it if the last step's action was not the one returned, or at
                an episode's start to initialize the history. The default at an episode's start is
                an estimate from the observation if the policy has an estimator, and otherwise the
                middle of the action range.

        Returns:
            A tuple `(action, None)`. The action has the shape and dtype of `action_space`, with a
            leading axis of size B for a batch.

        Raises:
            InvalidObservation: `observation` has the wrong shape, a missing column or an invalid
                reading; `applied` is out of bounds; or the network's output is not finite. This
                exception is both a `UserError` and a `ValueError`.
            ValueError: The batch size differs from that of the stored history, or `applied` has
                the wrong size.
        """
        if isinstance(self.observation_space, spaces.Box):
            observation = self._stack_named_columns(observation, "observation")
        flat = flatten_observation(self.observation_space, observation)
        windows = self._build_windows(flat.reshape(-1, flat.shape[-1]), episode_start, applied)
        self.check_actions(windows, actions := self.serve(windows))
        self._previous_step = windows, actions
        shape = *flat.shape[:-1], *(self.action_space.shape or ())
        return actions.reshape(shape).astype(self.action_space.dtype), None

    def reset(self) -> None:
        """Clears the history, so that the next `predict` starts a new episode in every row."""
        self._previous_step = None

    def _build_windows(
        self, observations: np.ndarray, episode_start: np.ndarray | bool | None, applied: Any
    ) -> np.ndarray:
        """Returns the windows `[B, W]` whose newest observations are `observations` `[B, F]`."""
        window, batch_size = self._spec.window, len(observations)
        if not window.history:
            return observations
        if applied is not None:
            applied = np.array(self._stack_named_columns(applied, "action"), np.float32)
            applied = applied.reshape(batch_size, len(window.default_action))
            if self._spec.actions.mark_out_of_bounds(applied).any():
                raise InvalidObservation(f"applied={applied} is outside {self.action_space}.")
        if self._previous_step is None or (episode_start is not None and np.all(episode_start)):
            return self._build_initial_windows(observations, applied)
        windows, actions = self._previous_step
        if batch_size != len(windows):
            raise ValueError(f"Batch size {len(windows)} changed to {batch_size}: call reset().")
        actions = actions if applied is None else applied
        windows = window.shift_window(windows, actions, observations)
        if episode_start is None:
            return windows
        is_start = np.reshape(episode_start, [-1, 1])
        return np.where(is_start, self._build_initial_windows(observations, applied), windows)

    def _build_initial_windows(self, rows: np.ndarray, applied: np.ndarray | None) -> np.ndarray:
        """Returns the windows `[B, W]` of episodes whose first observations are `rows` `[B, F]`."""
        if applied is None and self._action_estimator:
            readings = np.nan_to_num(rows[:, self.description["used_columns"]], posinf=0, neginf=0)
            applied = self._action_estimator.estimate_action(readings, self._spec.actions)
        return self._spec.window.build_initial_window(rows, applied)

    def _stack_named_columns(self, values: Any, role: str) -> Any:
        """Converts values keyed by column name to an array `[..., N]`. Returns others unchanged.

        `role` is "observation" or "action".
        """
        names = self.description[role]["columns"]
        # A pandas object may have only positional labels.
        has_named_keys = hasattr(values, "keys") and {*names} & {*values.keys()}
        if not (isinstance(values, Mapping) or has_named_keys):
            return values
        if missing := [name for name in names if name not in values]:
            raise InvalidObservation(f"The {role} is missing the columns {missing} of {names}.")
        return np.stack([values[name] for name in names], -1)


def load_policy(path: str | Path, which: str = "last") -> LoadedPolicy:
    """Loads a saved policy.

    Args:
        path: A SavedModel directory, the `model.tflite` in one, the output directory of an
            export, or a run directory.
        which: If `path` contains several policies, "last" selects the newest and "best" the one
            with the highest evaluation return.

    Returns:
        The policy. A `.tflite` file runs on LiteRT, without importing TensorFlow.

    Raises:
        UserError: `path` contains no such policy, its files are corrupt, or LiteRT is needed but
            not installed.
    """
    path = Path(path).expanduser()
    if path.is_file() and path.suffix == ".tflite" or (path / "saved_model.pb").exists():
        return LoadedPolicy(path)
    if (path / "config.gin").exists():
        return PolicyVersions.from_run(path).read(which, LoadedPolicy)
    if not PolicyVersions(path).get_last_number():
        raise UserError(f"path={path} is not a SavedModel, .tflite file, export directory or run.")
    return PolicyVersions(path).read(which, LoadedPolicy)


def _load_saved_model(path: Path) -> _ServingFunction:
    import tensorflow as tf

    # On a GPU, calls would be slower and would allocate memory on a device that no setting names.
    with tf.device("CPU:0"):
        model = tf.saved_model.load(str(path))

    def compute_actions(windows: np.ndarray) -> np.ndarray:
        with tf.device("CPU:0"):
            return model.signatures["serving_default"](observation=windows)["action"].numpy()

    return compute_actions


def _load_litert(path: Path) -> _ServingFunction:
    try:
        from ai_edge_litert.interpreter import Interpreter
    except ImportError as error:
        raise UserError(f"Loading {path} requires `pip install ai-edge-litert`.") from error

    signature = Interpreter(model_content=path.read_bytes()).get_signature_runner()
    return lambda windows: signature(observation=windows)["action"]
