"""Plots the mean and range over seeds of the runs in each DIR, grouped by their settings.

metrpo plot --out=curves.png DIR...
"""

import sys
from pathlib import Path

from absl import flags

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from metrpo_tf import process

_OUT = flags.DEFINE_string("out", None, "The image file: .png, .svg or .pdf.", required=True)
_X = flags.DEFINE_string("x", "real_steps", "The column of metrics.csv on the x axis.")
_Y = flags.DEFINE_multi_string("y", ["eval_return"], "A column to plot. Repeatable.")
_LOG_X = flags.DEFINE_bool("log_x", False, "Use a logarithmic x axis.")
_CSV = flags.DEFINE_string("csv", None, "A CSV file to which the plotted values are written.")


def main(*paths: str) -> None:
    from metrpo_tf.analysis.plotting import plot_learning_curves

    plot_learning_curves(paths, _OUT.value, _X.value, _Y.value, _LOG_X.value, _CSV.value)


if __name__ == "__main__":
    process.launch(main)
