"""The Python API for training in a Gymnasium environment or on logged data."""

import contextlib
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from metrpo_tf.config.gin_isolation import IsolatedConfiguration
from metrpo_tf.interruption import handle_termination, register_cleanup
from metrpo_tf.serving.exporter import export_policy
from metrpo_tf.serving.loader import LoadedPolicy, load_policy
from metrpo_tf.storage.atomic_io import wrap_read_errors
from metrpo_tf.storage.temporary_run import TemporaryRun

# These load TensorFlow or pandas, which `import metrpo_tf` must not do.
if TYPE_CHECKING:
    import pandas as pd

    from metrpo_tf.agents.base import BaseAgent
    from metrpo_tf.importers.table import LogSource
    from metrpo_tf.training.runner import Runner

_COMMON_METRICS_COLUMNS = [
    "iteration",
    "real_steps",
    "eval_steps",
    "wall_seconds",
    "eval_return",
    "collected_return",
]


class BaseLearner:
    """The base class of `Learner` and `ControlLoop`: a run directory and its gin configuration.

    `Learner` documents the constructor's arguments.
    """

    def __init__(
        self,
        env: gym.Env | str | None = None,
        preset: str | Path | Sequence[str | Path] | None = None,
        *,
        settings: Mapping[str, Any] | None = None,
        logs: "LogSource | None" = None,
        seed: int | None = None,
        root_dir: str | Path | None = None,
    ) -> None:
        if "tensorflow" not in sys.modules:
            from metrpo_tf import process

            process.configure_tensorflow_logging()
        from metrpo_tf.config import parsing, python_bindings
        from metrpo_tf.importers.table import to_path_setting
        from metrpo_tf.training import startup

        self._temporary_run = None
        if root_dir is None:
            self._temporary_run = TemporaryRun(self)
            root_dir = self._temporary_run.root
        self.root_dir = Path(root_dir).expanduser().resolve()
        settings = dict(settings or {})
        start_from = startup.to_absolute_path(settings.pop("Run.start_from", None))
        if preset is None:
            preset = startup.select_default_presets(self.root_dir, start_from)
        gin_files = [*map(str, [preset] if isinstance(preset, str | Path) else preset)]
        arguments = {"Task.env": env, "Agent.seed": seed}
        settings |= {name: value for name, value in arguments.items() if value is not None}
        self._gin_config = IsolatedConfiguration()
        with self.use_configuration():  # Parsed now, so that the constructor reports any error.
            parsing.configure(gin_files)  # The files may import modules that a setting refers to.
            bindings, objects = python_bindings.convert_settings(settings)
            overrides: dict[str, object] = {**objects, "Run.start_from": start_from}
            overrides |= {} if logs is None else {"Logs.path": to_path_setting(logs)}
            parsing.configure((), bindings, overrides)
        self._config_sources = parsing.ConfigSources(gin_files, bindings, overrides)

    def policy(self, which: str = "last") -> LoadedPolicy:
        """Loads one of the run's saved policies.

        Args:
            which: "last" for the newest policy, or "best" for the highest evaluation return.

        Returns:
            The deterministic policy. Further training does not change it.

        Raises:
            UserError: `which` is invalid, no iteration has finished, or `which` is "best" and no
                policy has been evaluated.
        """
        return load_policy(self.root_dir, which)

    def metrics(self) -> "pd.DataFrame":
        """Reads the run's `metrics.csv`.

        Returns:
            One row per finished iteration. Before the first iteration, the table is empty and has
            only the columns that all runs have.

        Raises:
            UserError: `metrics.csv` exists but cannot be read.
        """
        import pandas as pd

        if not (path := self.root_dir / "metrics.csv").exists():
            return pd.DataFrame(columns=_COMMON_METRICS_COLUMNS)
        with wrap_read_errors(path):
            return pd.read_csv(path)

    def diagnose(self) -> "pd.DataFrame":
        """Measures the prediction error of the dynamics models, like `metrpo diagnose`.

        Logs a report, and writes plots and `errors.csv` to `diagnostics/` in the run directory.

        Returns:
            One row per predicted observation column: its name (`column`), its one-step RMSE
            (`error`), the RMSE divided by the standard deviation of the prediction target
            (`share`), and whether the column is masked from the networks' inputs (`muted`).

        Raises:
            UserError: No iteration has finished, or the run is model-free.
        """
        from metrpo_tf.analysis.diagnose import diagnose_run

        with IsolatedConfiguration().activate():
            return diagnose_run(self.root_dir, objects=self._config_sources.overrides)

    def export(self, out: str | Path, which: str = "last", litert: bool = False) -> Path:
        """Exports a policy as the next numbered version in `out`, like `metrpo export`.

        Args:
            out: The output directory, in TensorFlow Serving's layout. It is created if needed.
            which: "last" for the newest policy, or "best" for the highest evaluation return.
            litert: If True, also writes `model.tflite` into the version's directory.

        Returns:
            The directory of the new version, which `load_policy` accepts.

        Raises:
            UserError: The run has no such policy; `out` is not writable, or is inside a run's
                `policy/` or `checkpoints/`; or the policy's inputs, actions, wrappers or action
                repeat differ from those of the previous version in `out`.
        """
        return export_policy(self.root_dir, out, which, litert)

    def create_runner(self) -> "Runner":
        """Creates the low-level training loop of this run.

        Returns:
            A `Runner` that is not yet open. Call its methods only inside `use_configuration()`.
        """
        from metrpo_tf.storage.run_directory import RunDirectory
        from metrpo_tf.training.runner import Runner

        return Runner(RunDirectory(self.root_dir), self._config_sources, allow_smaller_budget=True)

    def use_configuration(self) -> contextlib.AbstractContextManager[None]:
        """Activates this run's gin configuration.

        Returns:
            A context manager that restores the program's gin configuration on exit.
        """
        return self._gin_config.activate()


class Learner(BaseLearner):
    """Trains a policy. Each learner has a separate gin configuration, so a process can have many.

    Args:
        env: A Gymnasium environment, which is never closed, or an environment id. If None, the
            preset's environment is used, if it has one.
        preset: A preset name or gin file, or a sequence of them in which later ones override
            earlier ones. The default is `fast/default.gin`, or the stored configuration of the
            run that is resumed or that `Run.start_from` names.
        settings: Gin bindings that override the preset, such as
            `{"TRPO.max_kl": 0.02, "Task.reward": function, "Agent.estimator": "@Vine"}`.
        logs: Logged data to train on first: any value of `Logs.path`, or a DataFrame.
        seed: The seed of all random draws. Sets `Agent.seed`.
        root_dir: The run directory. An existing run is resumed. If None, a temporary directory is
            used. It is deleted with the learner, unless training fails or is interrupted
            after real steps were collected.

    Attributes:
        root_dir: The absolute path of the run directory.

    Raises:
        UserError: A preset or gin file cannot be read, or a setting's name is unknown.
    """

    _real_steps: int | None = None
    _runner: "Runner | None" = None

    def train(
        self,
        real_steps: int | None = None,
        callback: Callable[[dict[str, Any]], object] | None = None,
    ) -> LoadedPolicy:
        """Trains until the run has taken `real_steps` environment steps in total.

        After an exception or an interrupt, another call resumes from the last finished iteration.

        Args:
            real_steps: The total step budget, which includes the steps of earlier calls and
                excludes evaluation. If None, the previous call's budget or else `Run.real_steps`.
            callback: Called after each iteration with its row of `metrics.csv` as a dictionary.
                Training stops if it returns True.

        Returns:
            The last policy.

        Raises:
            UserError: A setting or the logs are invalid, the settings conflict with those of the
                resumed run, another process has locked `root_dir`, the environment fails, or a
                file cannot be written.
        """
        start_time = time.perf_counter()
        self._real_steps = self._real_steps if real_steps is None else real_steps

        def invoke_callback(row: dict[str, Any]) -> object:
            with self._gin_config.suspend():
                return callback(row) if callback else None

        def keep_unfinished_run() -> None:
            if self._temporary_run and not is_finished:
                self._temporary_run.keep()

        is_finished = False
        with handle_termination(), register_cleanup(keep_unfinished_run), self.use_configuration():
            if not (self._runner and self._runner.is_current()):
                self._runner = self.create_runner()
            try:
                with self._runner.open_run(self._real_steps):
                    self._runner.run_iterations(start_time, invoke_callback)
            except BaseException as error:
                self._runner = None  # The agent's variables may be partly updated.
                if self._temporary_run and self._temporary_run.keep():
                    error.add_note(self._temporary_run.message)
                raise
            is_finished = True
        return self.policy()

    @property
    def agent(self) -> "BaseAgent | None":
        """The agent, with its ensemble, policy and data, during or after `train`.

        It is None before the first call of `train`, and after a call that raised an exception.
        """
        return self._runner.agent if self._runner else None

    def evaluate(
        self, episodes: int = 10, which: str = "last", video: str | Path | None = None
    ) -> list[float]:
        """Runs a saved policy in the environment, like `metrpo evaluate`.

        The episodes use reset seeds that training does not use, and are not added to the data.

        Args:
            episodes: The number of episodes.
            which: "last" for the newest policy, or "best" for the highest evaluation return.
            video: The path of an `.mp4` file in which to record the first episode. An environment
                object must have been created with `render_mode="rgb_array"`.

        Returns:
            The return of each episode.

        Raises:
            UserError: The run has no such policy or no environment, the environment fails or its
                spaces have changed, or the video cannot be recorded.
        """
        from metrpo_tf.training.evaluation import evaluate

        objects = self._config_sources.overrides
        with IsolatedConfiguration().activate():
            return evaluate(self.root_dir, episodes, 0, which, video, objects)
