"""Sentinels, dropouts and forward filling."""

import re

import numpy as np
import pandas as pd
import pytest
from plants import TIME, assert_matches_log, generate_log, get_lengths, read_log

TABLE = generate_log()
OFFSET_TABLE = TABLE.assign(level=TABLE.level + 100, target=TABLE.target + 100)
NOISE = np.random.default_rng(0).normal(0, 1, 400)


def replace_rows(table, column, rows, value):
    return table.assign(**{column: table[column].mask(table.index.isin(rows), value)})


@pytest.mark.parametrize(
    ("column", "value", "expected"),
    [
        ("level", -9999, [199, 189]),
        ("level", 3276.7, [199, 189]),
        ("target", -999, [199, 189]),
        ("target", 9.9e37, [199, 189]),
        ("reward", -9999, [200, 189]),
        ("heater", 65535, [200, 189]),
    ],
)
def test_sentinel_is_missing_in_any_column(capsys, column, value, expected):
    assert get_lengths(read_log(replace_rows(TABLE, column, range(200, 210), value))) == expected
    assert re.search(f"{re.escape(f'{value:g}')} in {column} .*: 10 ", capsys.readouterr().err)


@pytest.mark.parametrize("code", [999, 999.9, -99, -99.9, -127, -9998, -1e10])
@pytest.mark.parametrize("column", ["level", "target"])
@pytest.mark.parametrize(("start", "expected"), [(100, [99, 199]), (300, [299])])
def test_long_run_of_code_is_missing(column, code, start, expected):
    table = replace_rows(OFFSET_TABLE.assign(target=130), column, range(start, start + 100), code)
    assert get_lengths(read_log(table)) == expected


@pytest.mark.parametrize(("column", "value"), [("level", 0), ("level", 850), ("target", 0)])
def test_frequent_dropouts_are_missing(column, value):
    table = replace_rows(OFFSET_TABLE.assign(target=130), column, range(10, 400, 20), value)
    assert get_lengths(read_log(table)) == [9, *[18] * 19, 8]


@pytest.mark.parametrize("lag", [0, 1, 2])
def test_dropout_after_setpoint_step_is_missing(lag):
    table = OFFSET_TABLE.assign(target=np.repeat([100, 130], 200))
    episodes = read_log(replace_rows(table, "level", [200 + lag], 0))
    assert get_lengths(episodes) == [199 + lag, 198 - lag]


def test_two_sentinels_on_one_side_are_missing():
    table = replace_rows(replace_rows(TABLE, "level", [100], -9999), "level", [200], -999)
    assert get_lengths(read_log(table)) == [99, 98, 198]


def test_listed_value_is_missing_without_a_warning(capsys):
    table = replace_rows(TABLE, "level", [200], -77)
    assert get_lengths(read_log(table, "Logs.missing = ['-77']")) == [199, 198]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("column", "value"), [("level", 0), ("level", 20), ("target", 0)])
def test_dropout_is_missing(capsys, column, value):
    assert get_lengths(read_log(replace_rows(OFFSET_TABLE, column, [210], value))) == [209, 188]
    assert re.search(rf"{column} \(to {value}\).*: 1 \(row 211\)", capsys.readouterr().err)


VALID_SIGNALS = {
    "held level": TABLE.assign(target=np.where(TABLE.index < 200, NOISE, 1500)),
    "briefly held level": TABLE.assign(target=np.where(TABLE.index // 10 == 20, 1500, NOISE)),
    "off or full scale": TABLE.assign(target=65535 * (TABLE.index // 100 % 2)),
    "4000 or 7999": TABLE.assign(target=4000 + 3999 * (TABLE.index // 100 % 2)),
    "4000 or 9999": TABLE.assign(target=4000 + 5999 * (TABLE.index // 50 % 2)),
    "setpoints up to 999": TABLE.assign(target=np.repeat([900, 999, 910, 905], 100)),
    "frequent spikes": TABLE.assign(target=NOISE + (TABLE.index % 20 == 5) * (900 + 200 * NOISE)),
    "ramp through 999": TABLE.assign(target=TABLE.index + 800),
    "clipped contact force": TABLE.assign(
        level=np.where(TABLE.index % 40 < 36, NOISE / 1e3 * (TABLE.index % 40 > 20), 0)
        + np.isin(TABLE.index % 40, [3, 5, 9, 10, 11, 12, 13])
    ),
    "switch": TABLE.assign(target=TABLE.index != 200),
    "action at zero": replace_rows(TABLE, "heater", [200], 0),
    "reward spike": replace_rows(TABLE, "reward", [200], -200),
}


@pytest.mark.parametrize("name", VALID_SIGNALS)
def test_valid_signal_is_kept(name):
    assert_matches_log(read_log(VALID_SIGNALS[name]), VALID_SIGNALS[name])


@pytest.mark.parametrize("delay", [0, 1, 8])
@pytest.mark.parametrize("cause", ["valve", "target"])
def test_step_response_is_kept(cause, delay):
    steps = pd.Series(np.repeat([0, 0.6, 0, 0.9, 0.4], 80))
    table = TABLE.assign(**{cause: steps}, level=1000 * steps.shift(delay, fill_value=0) + NOISE)
    assert_matches_log(read_log(table), table)


@pytest.mark.parametrize("lag", [0, 1, 5])
@pytest.mark.parametrize("rows", [[200], range(20, 380, 15)], ids=["one", "frequent"])
def test_pulse_response_is_kept(rows, lag):
    valve = pd.Series(np.where(TABLE.index.isin(rows), 0, 0.5))
    table = TABLE.assign(valve=valve, level=valve.shift(lag, fill_value=0.5) * (1000 + NOISE))
    assert_matches_log(read_log(table), table)


def test_jump_with_no_cause_starts_an_episode(capsys):
    table = TABLE.assign(level=TABLE.level + 9 * (TABLE.index >= 250))
    assert get_lengths(read_log(table)) == [249, 149]
    assert "level jumps" in capsys.readouterr().err


def test_incomplete_steps_split_episodes(capsys, tmp_path):
    table = replace_rows(TABLE.astype({"level": object}), "level", [200], "Bad")
    table = replace_rows(table, "valve", [300], np.nan).drop(range(100, 110))
    table.to_csv(tmp_path / "log.csv", index=False)
    episodes = read_log(tmp_path / "log.csv", TIME, "Logs.missing = ['Bad']")
    assert get_lengths(episodes) == [99, 89, 99, 98]
    summary = "Gaps in time: 1 (row 102). Rows with missing values: 2 (row 192, 292)."
    assert summary in capsys.readouterr().out


def blank_repeats(table, column):
    return table.assign(**{column: table[column].where(table[column].diff() != 0)})


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("target", TABLE.target),
        ("valve", TABLE.valve[TABLE.index // 7].to_numpy()),
        ("level", TABLE.level.round(1)),
        ("target", np.cumsum(TABLE.index % 100 < 10) / 10),
        ("valve", TABLE.valve.where(TABLE.index % 100 < 30, 0)),
    ],
)
def test_column_logged_on_change_is_forward_filled(capsys, column, values):
    table = TABLE.assign(**{column: values})
    assert_matches_log(read_log(blank_repeats(table, column), TIME), table)
    assert f"{column} is logged" in capsys.readouterr().out


def test_sentinel_is_not_replaced_by_the_held_value():
    table = replace_rows(blank_repeats(TABLE, "target"), "target", [210], -9999)
    assert get_lengths(read_log(table)) == [209, 179]


@pytest.mark.parametrize(
    ("column", "values", "expected"),
    [
        ("target", NOISE, [39] * 4),
        ("target", np.sin(TABLE.index / 150), [39] * 4),
        ("valve", 0.5 + NOISE / 10, [40, 40, 40, 39]),
    ],
    ids=["noisy", "smooth", "action"],
)
def test_repeated_outages_are_not_filled(column, values, expected):
    table = TABLE.assign(**{column: np.where(TABLE.index % 120 < 40, values, np.nan)})
    assert get_lengths(read_log(table)) == expected


def log_with_heartbeat(values, deadband):
    """Keeps a value if it differs by `deadband` from the last kept one, or is 10 rows later."""
    logged, last_row = np.full(len(values), np.nan), 0
    for row, value in enumerate(values):
        if row in (0, last_row + 10) or abs(value - logged[last_row]) >= deadband:
            logged[row], last_row = value, row
    return pd.Series(logged)


SLOW_LEVEL = np.sin(TABLE.index / 30) + NOISE / 200
HEARTBEAT_LEVELS = {
    "timer": log_with_heartbeat(SLOW_LEVEL, 0.1),
    "timer, rounded": log_with_heartbeat(np.round(SLOW_LEVEL, 1), 0.05),
    "fixed grid": TABLE.level.round(1).where(lambda x: (x.diff() != 0) | (x.index % 10 == 0)),
}


@pytest.mark.parametrize("name", HEARTBEAT_LEVELS)
def test_deadband_with_heartbeat_is_filled(name):
    table = TABLE.assign(level=HEARTBEAT_LEVELS[name])
    assert_matches_log(read_log(table, TIME), table.ffill())


def test_outage_longer_than_heartbeat_is_not_filled():
    table = TABLE.assign(level=HEARTBEAT_LEVELS["fixed grid"])
    first_length, _ = get_lengths(read_log(replace_rows(table, "level", range(201, 300), np.nan)))
    assert first_length == 210


@pytest.mark.parametrize(
    "level", [TABLE.level, TABLE.level.round(1), TABLE.index / 100], ids=["noisy", "coarse", "ramp"]
)
def test_randomly_missing_cells_are_not_filled(level):
    is_logged = np.random.default_rng(0).random(400) > 0.15
    episodes = read_log(TABLE.assign(level=np.where(is_logged, level, np.nan)))
    assert sum(get_lengths(episodes)) == (is_logged[:-1] & is_logged[1:]).sum()


def test_outage_of_an_external_column_is_not_filled():
    table = replace_rows(TABLE.assign(target=NOISE), "target", range(60, 340), np.nan)
    assert get_lengths(read_log(table)) == [59, 59]


def test_reading_outside_its_valid_range_is_missing():
    table = replace_rows(TABLE, "level", range(200, 210), 1.6)
    episodes = read_log(table, "Columns.valid_ranges = {'level': (-1.5, 1.5)}")
    assert get_lengths(episodes) == [199, 189]
