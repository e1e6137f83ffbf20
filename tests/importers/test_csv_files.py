"""CSV dialects, number and time formats, and rows without data."""

import gzip

import numpy as np
import pandas as pd
import pytest
from plants import (
    TIME,
    assert_matches_log,
    build_agent_from_log,
    generate_log,
    get_lengths,
    read_log,
)

from metrpo_tf.agents.model_errors import OrderedSteps
from metrpo_tf.errors import UserError

TABLE = generate_log()
CLEAN = TABLE.to_csv(index=False)
HEADER, *LINES = CLEAN.splitlines(keepends=True)
UNITS = ",m,m,-,W,1/s\n"
STATISTICS = "Min,-1,-1,0,0,-2\nMax,1,1,1,900,0\n"
WIDE_BOUNDS = "Columns.actions = {'valve': (0, 1), 'heater': (0, 9000)}"


@pytest.fixture
def read_csv(tmp_path):
    def read_content(content, *bindings, time=TIME):
        content = content.to_csv(index=False) if hasattr(content, "to_csv") else content
        path = tmp_path / "log.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_log(path, time, *bindings)

    return read_content


def format_dates(date_format):
    return TABLE.to_csv(index=False, date_format=date_format)


def replace_cell(row_number, column, value):
    table = TABLE.astype({column: object})
    table.loc[row_number - 2, column] = value
    return table


def add_notes(notes):
    rows = (f"{line[:-1]},{notes.get(index, '')}\n" for index, line in enumerate(LINES))
    return HEADER[:-1] + ",note\n" + "".join(rows)


DST_CHANGE_TIMES = pd.date_range("2026-11-01 00:30", periods=400, freq="30s", tz="America/New_York")
EQUIVALENT_FILES = {
    "clean": [CLEAN],
    "semicolons": [TABLE.to_csv(index=False, sep=";")],
    "tabs": [TABLE.to_csv(index=False, sep="\t")],
    "pipes": [TABLE.to_csv(index=False, sep="|")],
    "spaces": ["# " + TABLE.assign(time=TABLE.index).to_csv(index=False, sep=" ")],
    "spaces after commas": [CLEAN.replace(",", ", ")],
    "quotes": [TABLE.to_csv(index=False, quoting=1)],
    "BOM and CRLF": ["\ufeff" + CLEAN.replace("\n", "\r\n")],
    "empty rows": [CLEAN.replace("\n2026-02-01 23:1", "\n\n,,,,,\n  \n2026-02-01 23:1") + "\n\n"],
    "trailing commas": [CLEAN.replace("\n", ",\n")],
    "trailing commas below the header": [HEADER + "".join(LINES).replace("\n", ",\n")],
    "other columns in another order": [TABLE.assign(note="a, b").iloc[:, ::-1]],
    "title": ["Tank 3: level, valve\n\n# Exported 2026\n" + CLEAN],
    "padded title": ["Tank 3,,,,,\n,,,,,\n" + CLEAN],
    "upper case": [HEADER.upper() + "".join(LINES)],
    "units in the header": [TABLE.rename(columns={"level": "Level\n(m)", "heater": "heater, W"})],
    "units row": [HEADER + UNITS + "".join(LINES)],
    "units row in cp1252": [(HEADER + ",°C,°C,%,W,-\n" + "".join(LINES)).encode("cp1252")],
    "repeated header": [HEADER + "".join(LINES[:200]) + HEADER + UNITS + "".join(LINES[200:])],
    "totals": [CLEAN + "Total,1,2,300,90000,-5\nMax,1,1,1,900,0\nEnd of export\n"],
    "footer with a count": [CLEAN + "400 rows exported\n"],
    "footer with a label": [CLEAN + "\nRecords,400\n"],
    "line truncated in the date": [CLEAN + "2026-02-0"],
    "line truncated in a value": [CLEAN + "2026-02-02 02:20:00,0.5,0"],
    "line truncated in a quote": [TABLE.to_csv(index=False, quoting=1) + '"2026-02-0'],
    "no final line break": [CLEAN.rstrip()],
    "statistics below the header": [HEADER + STATISTICS + "".join(LINES)],
    "UTF-16": [CLEAN.encode("utf-16")],
    "stray quote": [add_notes({150: '"door open'})],
    "two stray quotes": [add_notes({150: '"door open', 250: 'pipe of 2"', 260: '"a, b"'})],
    "line break in a note": [add_notes({150: '"door\nopen, briefly"'})],
    "decimal commas": [TABLE.to_csv(index=False, sep=";", decimal=",")],
    "quoted decimal commas": [TABLE.to_csv(index=False, decimal=",")],
    "typographic minus": [CLEAN.replace(",-", ",−")],
    "newest first": [TABLE[::-1]],
    "duplicate rows": [pd.concat([TABLE[:250], TABLE[200:]])],
    "day first": [format_dates("%d/%m/%Y %H:%M:%S")],
    "month first": [format_dates("%m/%d/%Y %I:%M:%S %p")],
    "short years": [format_dates("%d.%m.%y %H:%M:%S")],
    "short years first": [format_dates("%y-%m-%d %H:%M:%S")],
    "named months": [format_dates("%d-%b-%Y %H:%M:%S")],
    "ctime": [format_dates("%a %b %d %H:%M:%S %Y")],
    "digits": [format_dates("%Y%m%d%H%M%S")],
    "dots in the time": [format_dates("%d.%m.%Y %H.%M.%S")],
    "ISO 8601 basic format": [format_dates("%Y%m%dT%H%M%S")],
    "underscore": [format_dates("%Y%m%d_%H%M%S")],
    "milliseconds after a colon": [format_dates("%Y-%m-%d %H:%M:%S:000")],
    "hyphen before the time": [format_dates("%Y-%m-%d-%H:%M:%S")],
    "bare times": [format_dates("%H:%M:%S")],
    "bare times, newest first": [TABLE[::-1].to_csv(index=False, date_format="%H:%M:%S")],
    "durations": [TABLE.assign(time=20 * (TABLE.time - TABLE.time[0]))],
    "midnight as 24:00": [CLEAN.replace("2026-02-02 00:00:00", "2026-02-01 24:00:00")],
    "midnight as a date": [format_dates("%m/%d/%Y %H:%M:%S").replace(" 00:00:00", "")],
    "zone offsets": [TABLE.assign(time=DST_CHANGE_TIMES)],
    "zone names": [TABLE.assign(time=DST_CHANGE_TIMES.strftime("%Y-%m-%d %H:%M:%S %Z"))],
    "seconds": [TABLE.assign(time=1.77e9 + 0.1 * TABLE.index)],
    "Logs.time_format": [format_dates("%j %Hh%M %S"), "Logs.time_format = '%j %Hh%M %S'"],
    "Logs.time_format with zone names": [
        TABLE.assign(time=DST_CHANGE_TIMES.strftime("%d/%m/%Y %H:%M:%S %Z")),
        "Logs.time_format = '%d/%m/%Y %H:%M:%S %Z'",
    ],
    "Logs.title_rows": [HEADER + "0,0\n" + CLEAN, "Logs.title_rows = 2"],
    "Logs.separator": [CLEAN.replace(",", "~~"), "Logs.separator = '~~'"],
    "Logs.decimal": [TABLE.to_csv(index=False, sep=";", decimal=","), "Logs.decimal = ','"],
    "Logs.thousands": [
        TABLE.assign(heater=TABLE.heater.map("0,{}".format)),
        "Logs.thousands = ','",
    ],
    "Logs.encoding": [CLEAN.encode("utf-16-le"), "Logs.encoding = 'utf-16-le'"],
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_file_gives_clean_steps(read_csv, name):
    assert_matches_log(read_csv(*EQUIVALENT_FILES[name]), TABLE)


INVALID_FILES = {
    "Logs.encoding": CLEAN.encode("utf-16-le"),
    "'level' .*'m' .*Row 1 .*'ft' .*Row 403": (
        HEADER + UNITS + "".join(LINES) + HEADER + ",m,ft,-,W,1/s\n"
    ),
    "'heater'.*'heatr'[?]": CLEAN.replace("heater", "heatr"),
    "'level' twice": TABLE.assign(x=1).rename(columns={"x": "level"}),
    "no header row": "".join(LINES),
    "Row 9 .*'Bad' for level.*Logs.missing": replace_cell(9, "level", "Bad"),
    "Row 11 .*'Bad' for level": "\n"
    + replace_cell(9, "level", "Bad").to_csv(index=False).replace("\n", "\n\n", 1),
    "Row 40 .*950 for heater": replace_cell(40, "heater", 950),
    "Row 7 .*'noon' for time": replace_cell(7, "time", "noon"),
    "'time' .* is empty": TABLE.assign(time=np.nan),
    "Row 22 .*more cells": CLEAN.replace("23:10:00,", "23:10:00,0,"),
    "Row 402 .*another order": CLEAN + TABLE.iloc[:, ::-1].to_csv(index=False),
    "'level' .*float32": TABLE.assign(level=TABLE.level + 1e8),
    "50 rows": TABLE[:50],
    "minimum 100.*399.*reward": TABLE.assign(reward=np.nan),
    "log.csv is empty": "",
    "no data rows": HEADER,
    "1,048,575 bytes in a row": "x" * 2**21,
    "10,000,000 rows": "\n" * 10_002_000,
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_invalid_file_error_names_cause(read_csv, message):
    with pytest.raises(UserError, match=message):
        read_csv(INVALID_FILES[message])


def test_ambiguous_date_that_changes_no_step_is_reported(read_csv, capsys):
    read_csv(TABLE[:110].to_csv(index=False, date_format="03/04/2026 %H:%M:%S"))
    assert "03 April 2026 or 04 March 2026" in capsys.readouterr().out


@pytest.mark.parametrize(
    "content",
    [HEADER + STATISTICS + "".join(LINES), CLEAN + "Records,400\n", CLEAN + STATISTICS],
    ids=["above", "footer", "below"],
)
def test_statistics_are_skipped_without_time_column(read_csv, content):
    assert_matches_log(read_csv(content, time=""), TABLE)


@pytest.mark.parametrize(
    ("times", "binding", "expected"),
    [
        ([f"{x // 6:02}:{x % 6}0" for x in range(400)], "", 10),
        ([f"{x // 6 % 60:02}:{x % 6}0" for x in range(400)], "", 10),
        ([f"{x // 120:02}:{x / 2 % 60:04.1f}" for x in range(400)], "", 0.5),
        ([f"{x // 60:02}:{x % 60:02}" for x in range(400)], "", 60),
        ([f"{x // 60:02}:{x % 60:02}" for x in range(400)], "Logs.time_format = '%M:%S'", 1),
        ([f"{x // 6:02}:{x % 6}0" for x in range(400)], "Logs.time_format = '%H:%M'", 600),
        ([f"00:{x // 240:02}:{x // 4 % 60:02}:{x % 4 * 250:03}" for x in range(400)], "", 0.25),
    ],
    ids=["mm:ss", "wrapped mm:ss", "mm:ss.f", "hh:mm", "%M:%S", "%H:%M", "hh:mm:ss:fff"],
)
def test_bare_times_give_period(read_csv, capsys, times, binding, expected):
    assert_matches_log(read_csv(TABLE.assign(time=times), binding), TABLE)
    assert f"Period: {expected} s." in capsys.readouterr().out


@pytest.mark.parametrize(("day_count", "expected"), [(0, [399]), (2, [199, 199])])
def test_separate_date_column_shows_gap_of_whole_days(read_csv, day_count, expected):
    times = TABLE.time + pd.to_timedelta(day_count * (TABLE.index >= 200), "D")
    table = TABLE.assign(time=times.dt.time, date=times.dt.strftime("%d.%m.%Y"))
    assert get_lengths(read_csv(table)) == expected


def test_gzip_file_gives_clean_steps(tmp_path):
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    assert_matches_log(read_log(tmp_path / "log.csv.gz", TIME), TABLE)


def test_quoted_line_breaks_may_cross_block_boundaries(read_csv):
    assert_matches_log(read_csv(TABLE.assign(note=("x" * 999 + "\n") * 6)), TABLE)


def format_whole_numbers(separator, heater):
    table = TABLE.assign(target=1, level=TABLE.index % 7, valve=0, heater=heater, reward=0)
    return table.to_csv(index=False, sep=separator)


@pytest.mark.parametrize(("separator", "cell"), [(";", "1.650"), (";", "1,650"), (",", "1,650")])
def test_ambiguous_number_error_shows_both_values(read_csv, separator, cell):
    with pytest.raises(UserError, match=f"Row 2 .*'{cell}' for heater.*(1.65 .*1650|1650 .*1.65) "):
        read_csv(format_whole_numbers(separator, cell), WIDE_BOUNDS)


@pytest.mark.parametrize(
    ("content", "binding", "expected"),
    [
        (format_whole_numbers(";", "1.650"), "Logs.decimal = ','", 1650),
        (format_whole_numbers(";", "1.650"), "Logs.thousands = ','", 1.65),
        (format_whole_numbers(",", "1.650"), "", 1.65),
        (format_whole_numbers(";", "1.650").replace(";1;", ";1,5;"), "", 1650),
        (format_whole_numbers(";", "1.650").replace(";1;", ";1.5;"), "", 1.65),
        (format_whole_numbers(";", "1\u00a0650,5"), "", 1650.5),
        (format_whole_numbers(",", "1,650.5"), "", 1650.5),
    ],
    ids=range(7),
)
def test_settings_or_other_cells_decide_the_decimal_mark(read_csv, content, binding, expected):
    (episode,) = read_csv(content, WIDE_BOUNDS, binding)
    np.testing.assert_array_equal(episode.action[:, 1], np.float32(expected))


@pytest.mark.parametrize(
    "table",
    [TABLE[::-1], TABLE.assign(time=TABLE.index * 0.5)[::-1]],
    ids=["dates", "numbers"],
)
def test_descending_unused_time_column_is_rejected(read_csv, table):
    with pytest.raises(UserError, match="Columns.time = 'time'"):
        read_csv(table, time="")


def test_row_of_text_ends_an_episode_without_a_time_column(read_csv):
    content = HEADER + "".join(LINES[:200]) + "restart,E,E,E,E,E\n" + "".join(LINES[200:])
    assert get_lengths(read_csv(content, time="")) == [199, 199]


@pytest.mark.slow
def test_validation_holds_out_whole_blocks_of_time(tmp_path):
    table = generate_log(2001).assign(reward=np.arange(2001))
    data = build_agent_from_log(tmp_path, table).data
    held_out = OrderedSteps.from_newest(data.validation).rows.reward.reshape(4, 50)
    np.testing.assert_array_equal(held_out, np.arange(2000).reshape(40, 50)[9::10])
    assert (int(data.training.size), data.logged_step_count, data.step_count) == (1800, 2000, 0)
