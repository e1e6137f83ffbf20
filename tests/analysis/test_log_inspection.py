import contextlib
import io

import gin
import numpy as np
import pandas as pd
import pytest
from plants import COLUMNS, TIME, generate_log

from metrpo_tf.analysis.log_inspection import draw_time_series, inspect_logs
from metrpo_tf.config import parsing
from metrpo_tf.importers.segmentation import segment_log
from metrpo_tf.importers.table import Logs
from metrpo_tf.tasks.task import Task

pytestmark = pytest.mark.slow

REWARD = r"$\bad{$"  # Matplotlib would reject this as invalid mathtext.
BINDINGS = [*COLUMNS, TIME, f"Columns.reward = {REWARD!r}"]
TABLE = generate_log().drop(range(300, 310)).rename(columns={"reward": REWARD})
TABLE.loc[100:102, "level"], TABLE.loc[200, "valve"] = -9999, np.nan


@pytest.fixture(scope="module")
def inspection(tmp_path_factory):
    """The output directory, and the printed lines with single spaces."""
    directory = tmp_path_factory.mktemp("inspection")
    TABLE.to_csv(directory / "log.csv", index=False)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        inspect_logs(directory / "log.csv", [], BINDINGS, output_directory=directory)
    gin.clear_config()
    return directory, [" ".join(line.split()) for line in output.getvalue().splitlines()]


@pytest.mark.parametrize(
    "line",
    [
        f"level observation {TABLE.level[TABLE.level > -9].min()} {TABLE.level.max()} 3",
        "time time 2026-02-01 23:00:00 2026-02-02 02:19:30 0",
        "Period: 30 s",
        "row 105 to row 202: 97 steps",
        "rows 102 to 104: -9999 in level",
    ],
)
def test_report_has_line(inspection, line):
    assert line in inspection[1]


def test_file_lists_each_excluded_row_with_its_reason(inspection):
    excluded = pd.read_csv(inspection[0] / "excluded-rows.csv")
    assert excluded.iloc[:, 1:].to_numpy().tolist() == [
        [102, 104, "'-9999 in level"],
        [202, 202, "no value for valve"],
        [302, 302, "a gap in time before this row"],
    ]


def test_plot_marks_excluded_rows(inspection):
    parsing.configure([], BINDINGS)
    task = Task()
    figure = draw_time_series(segment_log(Logs(path=str(inspection[0] / "log.csv")), task), task)
    marked = [segment[0, 0] for segment in figure.axes[0].collections[0].get_segments()]
    assert marked == [100, 101, 102, 200, 300]
