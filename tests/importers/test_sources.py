"""File formats, multiple files and DataFrames."""

import hashlib

import numpy as np
import pandas as pd
import pytest
from plants import TIME, assert_matches_log, generate_log, get_lengths, read_log

from metrpo_tf.errors import UserError
from metrpo_tf.importers.stored import compute_digest
from metrpo_tf.importers.table import Logs

TABLE = generate_log(200)


def write_workbook(path):
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame({"About": ["Tank 3"]}).to_excel(writer, sheet_name="Notes")
        TABLE.describe().to_excel(writer, sheet_name="Statistics")
        TABLE[120:].to_excel(writer, sheet_name="Later", index=False, startrow=3, startcol=1)
        TABLE[:120].to_excel(writer, sheet_name="Earlier", index=False)


WRITERS = {
    "log.xlsx": write_workbook,
    "log.parquet": lambda path: TABLE.set_index("time").assign(note="a").to_parquet(path),
    "log.npz": lambda path: np.savez(path, **TABLE),
    "it's [1]; *.csv": lambda path: TABLE.to_csv(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_format_gives_clean_steps(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert_matches_log(read_log(tmp_path / name, TIME), TABLE)


@pytest.mark.parametrize("name", ["log.xlsx", "log.parquet", "log.npz", "log.hdf5"])
def test_damaged_file_is_reported(tmp_path, name):
    TABLE.to_csv(tmp_path / name)
    with pytest.raises(UserError, match=f"Cannot read .*{name}"):
        read_log(tmp_path / name)


def test_workbook_durations_give_period_in_seconds(tmp_path, capsys):
    TABLE.assign(time=TABLE.time - TABLE.time[0]).to_excel(tmp_path / "log.xlsx")
    assert_matches_log(read_log(tmp_path / "log.xlsx", TIME), TABLE)
    assert "Period: 30 s." in capsys.readouterr().out


def write_with_units(directory, units, is_in_header):
    """Writes each half of `TABLE` to a file, with one of the two `units` for the level."""
    for name, table, unit in zip("ab", [TABLE[:100], TABLE[100:]], units, strict=True):
        if is_in_header:
            table = table.rename(columns={"level": f"level ({unit})"})
        else:
            table = pd.concat([pd.DataFrame({"level": [unit]}), table.astype(str)])
        table.to_csv(directory / f"{name}.csv", index=False)


@pytest.mark.parametrize("is_in_header", [False, True])
def test_files_with_different_units_are_rejected(tmp_path, is_in_header):
    write_with_units(tmp_path, ["°C", "°F"], is_in_header)
    with pytest.raises(UserError, match="'level'.*°C.*a.csv.*°F.*b.csv"):
        read_log(tmp_path, TIME)


@pytest.mark.parametrize("is_in_header", [False, True])
def test_spellings_of_one_unit_are_accepted(tmp_path, is_in_header):
    write_with_units(tmp_path, ["°C", "deg C"], is_in_header)
    assert_matches_log(read_log(tmp_path, TIME), TABLE)


def test_archive_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "log.npz", **TABLE.astype(object))
    with pytest.raises(UserError, match="Cannot read .*allow_pickle"):
        read_log(tmp_path / "log.npz")


FRAMES = {
    "columns": TABLE,
    "named index": TABLE.set_index("time"),
    "unnamed index": TABLE.set_index("time").rename_axis(None).tz_localize("Europe/Paris"),
    "nullable types": TABLE.convert_dtypes(),
    "text": TABLE.astype(str),
}


@pytest.mark.parametrize("name", FRAMES)
def test_data_frame_gives_clean_steps(name):
    assert_matches_log(read_log(FRAMES[name], TIME), TABLE)


@pytest.fixture
def directory(tmp_path):
    """Two overlapping parts of the table, whose names are not in time order."""
    (path := tmp_path / "days [2026]").mkdir()
    TABLE[:120].to_csv(path / "b.csv", index=False)
    TABLE[100:].to_csv(path / "a.csv", index=False, sep=";", decimal=",")
    (path / "README.txt").write_text("Tank 3")
    return path


@pytest.mark.parametrize("names", [["."], ["*.csv"], ["a.csv", "b.csv"]], ids=str)
def test_files_are_ordered_by_time(directory, names):
    assert_matches_log(read_log([directory / name for name in names], TIME), TABLE)


def test_each_file_is_an_episode_without_a_time_column(directory):
    assert get_lengths(read_log(directory)) == [99, 119]


def test_files_that_each_start_at_time_zero_are_episodes(tmp_path):
    for seed in 2, 10:
        table = generate_log(100 + seed, seed=seed)
        table.assign(time=table.index).to_csv(tmp_path / f"run{seed}.csv")
    assert get_lengths(read_log(tmp_path, TIME)) == [101, 109]


def test_ambiguous_dates_that_order_the_files_are_rejected(tmp_path):
    for name, date in ("a", "03/04/2026"), ("b", "04/03/2026"):
        TABLE[:100].to_csv(tmp_path / f"{name}.csv", date_format=f"{date} %H:%M:%S")
    with pytest.raises(UserError, match="'03/04/2026 23:00:00'.*03 April 2026 or 04 March 2026"):
        read_log(tmp_path, TIME)


def test_glob_with_no_match_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"\*.csv: No such file"):
        read_log(tmp_path / "*.csv")


def test_digest_of_one_file_is_sha256_of_content(directory):
    expected = hashlib.sha256((directory / "a.csv").read_bytes()).hexdigest()
    assert compute_digest(Logs(path=str(directory / "a.csv"))) == expected


def test_digest_changes_with_any_file(directory):
    before = compute_digest(Logs(path=str(directory)))
    TABLE.to_csv(directory / "b.csv")
    assert compute_digest(Logs(path=str(directory))) != before
