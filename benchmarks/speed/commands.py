"""Times each command through its launcher and through the Python API, against its import time."""

import contextlib
import io
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

import metrpo_tf
from metrpo_tf.analysis.plotting import plot_learning_curves

from .launching import build_train_arguments, start_python, time_python
from .sizes import SIZES
from .timing import Job, measure_seconds

PRESET = "fast/default.gin"
Row = tuple[str, float, float, float]  # Label, and seconds of the launcher, the API and imports.


def time_first_episode(root_dir: Path, preset: str, bindings: Sequence[str]) -> float:
    """Returns the seconds from starting the training launcher until it has stored an episode."""
    start_time = time.perf_counter()
    with start_python(*build_train_arguments(root_dir, preset, bindings)) as process:
        while not any(root_dir.glob("checkpoints/episodes/[0-9]*.npz")):
            if (exit_code := process.poll()) is not None:
                raise SystemExit(f"Training {preset} exited with code {exit_code} and no episode.")
            time.sleep(0.05)
        process.kill()
        return time.perf_counter() - start_time


def time_commands(bindings: Sequence[str], directory: Path, import_seconds: float) -> Iterator[Row]:
    """Yields one row per command. The API times exclude imports.

    Args:
        import_seconds: The time to import TensorFlow, which every command but `plot` needs.
    """
    root_dir, bindings = directory / "launcher", [*bindings, "Run.real_steps = 2000"]
    (overlay := directory / "size.gin").write_text("\n".join(bindings))
    learner = metrpo_tf.Learner(None, [PRESET, overlay], root_dir=directory / "api")
    resumed_learner = metrpo_tf.Learner(None, [PRESET, overlay], root_dir=learner.root_dir)
    root_flag, image_path = f"--root_dir={root_dir}", directory / "curve.png"
    commands: dict[str, tuple[list[str], Job]] = {
        "train, one iteration": (build_train_arguments(root_dir, PRESET, bindings), learner.train),
        "resume, with nothing left": (["launchers/train.py", root_flag], resumed_learner.train),
        "evaluate": (["launchers/evaluate.py", root_flag], learner.evaluate),
        "export": (
            ["launchers/export.py", root_flag, f"--out={directory / 'export'}"],
            lambda: learner.export(directory / "export"),
        ),
        "diagnose": (["launchers/diagnose.py", root_flag], learner.diagnose),
        "plot": (
            ["launchers/plot.py", f"--out={image_path}", str(root_dir)],
            lambda: plot_learning_curves([root_dir], image_path),
        ),
    }
    plot_import_seconds = time_python("-c", "import matplotlib.figure, pandas")
    for label, (arguments, api_call) in commands.items():
        with contextlib.redirect_stdout(io.StringIO()):
            api_seconds = measure_seconds(api_call)
        lower_bound = plot_import_seconds if label == "plot" else import_seconds
        yield label, time_python(*arguments), api_seconds, lower_bound


def run_benchmark() -> pd.DataFrame:
    import_seconds = time_python("-c", "import tensorflow", TF_ENABLE_ONEDNN_OPTS="0")
    rows: list[tuple[object, ...]] = []
    configurations = {name: (PRESET, size.to_bindings()) for name, size in SIZES.items()}
    configurations |= {preset: (preset, []) for preset in ("fast/hopper.gin", "paper/humanoid.gin")}
    for name, (preset, bindings) in configurations.items():
        with tempfile.TemporaryDirectory() as directory:
            seconds = time_first_episode(Path(directory), preset, bindings)
        rows.append((name, "first episode", seconds, None, import_seconds))
    for name in "small", "medium":
        with tempfile.TemporaryDirectory() as directory:
            timings = time_commands(SIZES[name].to_bindings(), Path(directory), import_seconds)
            rows += [(name, *row) for row in timings]
    return pd.DataFrame(rows, columns=["size", "what", "launcher", "python", "imports"])
