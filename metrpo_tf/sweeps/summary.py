"""The table of results that a sweep prints at its end."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import pandas as pd

from metrpo_tf.storage import atomic_io

_METRICS_COLUMNS = ["real_steps", "eval_return", "wall_seconds"]


def build_table(run_paths: Mapping[str, Sequence[Path]], failed: Collection[Path]) -> pd.DataFrame:
    """Returns a row per configuration, with statistics of its finished runs' final metrics.

    Args:
        run_paths: The run directories of each configuration, by its name.
        failed: The directories of the runs that failed.
    """
    rows = {}
    for name, paths in run_paths.items():
        final_rows = [_read_final_metrics(path) for path in paths if path not in failed]
        metrics = pd.DataFrame(final_rows, columns=_METRICS_COLUMNS)
        rows[name or "."] = {
            "finished": len(metrics),
            "failed": len(paths) - len(metrics),
            "mean return": metrics.eval_return.mean(),
            "lowest": metrics.eval_return.min(),
            "highest": metrics.eval_return.max(),
            "real steps": metrics.real_steps.mean(),
            "minutes": metrics.wall_seconds.mean() / 60,
        }
    return pd.DataFrame.from_dict(rows, orient="index").astype(float)


def format_table(table: pd.DataFrame) -> str:
    """Formats the result of `build_table` for the terminal."""
    formatters = {"real steps": "{:.0f}".format, "minutes": "{:.1f}".format}
    return table.to_string(float_format="{:.5g}".format, formatters=formatters, na_rep="-")


def _read_final_metrics(root_dir: Path) -> pd.Series:
    with atomic_io.wrap_read_errors(path := root_dir / "metrics.csv"):
        return pd.read_csv(path, usecols=_METRICS_COLUMNS).iloc[-1]
