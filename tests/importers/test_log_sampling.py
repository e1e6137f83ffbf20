"""The sampling period, rounded times and resampling."""

import numpy as np
import pandas as pd
import pytest
from plants import TIME, assert_matches_log, generate_log, get_lengths, read_log

from metrpo_tf.errors import UserError

TABLE = generate_log()
OFFSET_TABLE = TABLE.assign(level=TABLE.level + 100, target=TABLE.target + 100)


def set_times(table, seconds):
    return table.assign(time=table.time[0] + pd.to_timedelta(seconds, "s"))


@pytest.mark.parametrize(
    ("period", "unit"), [(1.06, 1), (1.2, 1), (1.5, 1), (2.4, 1), (0.8, 1), (10, 60)]
)
def test_rounded_times_give_one_episode(capsys, period, unit):
    table = set_times(TABLE, np.floor(period * TABLE.index / unit) * unit)
    assert_matches_log(read_log(table, TIME), TABLE)
    printed = capsys.readouterr().out.split("Period: ")[1].split()[0]
    assert float(printed) == pytest.approx(period, rel=0.02)


def test_jitter_gives_one_episode():
    jitter = np.random.default_rng(0).uniform(-2, 2, 400)
    assert_matches_log(read_log(set_times(TABLE, 10 * TABLE.index + jitter), TIME), TABLE)


def test_randomly_lost_samples_are_gaps():
    is_kept = np.random.default_rng(0).random(400) > 0.08
    episodes = read_log(set_times(TABLE, TABLE.index)[is_kept], TIME)
    assert sum(get_lengths(episodes)) == (is_kept[:-1] & is_kept[1:]).sum()


def test_alternating_rows_of_two_plants_are_rejected():
    table = pd.concat([TABLE, OFFSET_TABLE]).sort_index(kind="stable").reset_index(drop=True)
    with pytest.raises(UserError, match="Columns.time"):
        read_log(set_times(table, table.index // 2), TIME)


def change_period(second_period, index=200):
    """The level is the time in seconds, so that interpolation is exact."""
    seconds = np.cumsum(np.where(TABLE.index <= index, 10, second_period)) - 10
    return TABLE.assign(time=seconds, level=seconds)


def test_changed_period_is_rejected_with_both_periods():
    with pytest.raises(UserError, match="between 10 and 14, near row 202.*Logs.period = 14"):
        read_log(change_period(14), TIME)


def test_stated_period_interpolates_the_observations():
    (episode,) = read_log(change_period(14), TIME, "Logs.period = 14")
    np.testing.assert_allclose(episode.observation[:, 1], 14 * np.arange(341))


def test_stated_period_averages_the_actions_over_time():
    (episode,) = read_log(change_period(14), TIME, "Logs.period = 14")
    expected = np.dot([[10, 4, 0], [0, 6, 8]], TABLE.heater[:3]) / 14
    np.testing.assert_allclose(episode.action[:2, 1], expected, rtol=1e-6)


def test_period_below_that_of_the_samples_is_rejected():
    with pytest.raises(UserError, match="Logs.period = 10 .* 30 s"):
        read_log(TABLE, TIME, "Logs.period = 10")


def test_doubled_period_is_resampled_to_the_longer(capsys):
    (episode,) = read_log(change_period(20), TIME)
    np.testing.assert_array_equal(episode.observation[:, 1], 20 * np.arange(299))
    assert "resampled to 20," in capsys.readouterr().out


def test_short_segment_with_another_period_is_excluded(capsys):
    assert get_lengths(read_log(change_period(14, index=365), TIME)) == [365]
    assert "a period of 14, not 10" in capsys.readouterr().err


def test_slower_predicted_column_sets_the_period(capsys):
    (episode,) = read_log(TABLE.assign(level=TABLE.level[::3]), TIME)
    np.testing.assert_array_equal(episode.observation[:, 1], np.float32(TABLE.level[:-1:3]))
    expected = TABLE.heater[:399].to_numpy().reshape(-1, 3).mean(1)
    np.testing.assert_allclose(episode.action[:, 1], expected, rtol=1e-6)
    assert "resampled to 90 s" in capsys.readouterr().out


def test_export_with_a_row_for_each_value_gives_clean_steps():
    parts = [TABLE[["time", name]] for name in TABLE.columns[1:]]
    assert_matches_log(read_log(pd.concat(parts).sort_values("time", kind="stable"), TIME), TABLE)
