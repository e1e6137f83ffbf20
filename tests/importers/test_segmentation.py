"""Episode boundaries, row offsets, task functions and excitation."""

import gin
import numpy as np
import pandas as pd
import pytest
from plants import COLUMNS, generate_log, get_lengths, read_log

from metrpo_tf.config import parsing
from metrpo_tf.data.excitation import measure_excitation
from metrpo_tf.data.transitions import concatenate_steps
from metrpo_tf.errors import UserError
from metrpo_tf.tasks.task import Task

TABLE = generate_log()
EPISODE, TERMINATED = "Columns.episode = 'run'", "Columns.terminated = 'terminated'"
gin.external_configurable(lambda s, a, after: -abs(after[:, 1] - s[:, 0]), "compute_logged_reward")
for threshold in 5, 10, 50:
    gin.external_configurable(
        lambda s, a, after, x=threshold: after[:, 1] > x, f"exceeds_{threshold}"
    )


def build_ramps(has_final_rows=False):
    """Returns 20 episodes in which the level rises by 1 a step from 0.5, until it exceeds 10."""
    length = 10 + has_final_rows
    table = TABLE[: 20 * length]
    step = table.index % length
    table = table.assign(level=step + 0.5, run=table.index // length, terminated=step == 9)
    return table.assign(valve=table.valve.where(step < 10))


def test_termination_ends_episode_regardless_of_final_observation():
    table = TABLE.assign(run=TABLE.index // 100, terminated=TABLE.index.isin([99, 198, 350]))
    table.loc[199, "valve"] = np.nan
    table.loc[table.terminated, "reward"] = -100
    episodes = read_log(table, EPISODE, TERMINATED)
    assert get_lengths(episodes) == [99, 99, 99, 50, 48]
    assert [x.terminated.sum() for x in episodes] == [1, 1, 0, 1, 0]
    assert [x.reward[-1] == -100 for x in episodes] == [True, True, False, True, False]


@pytest.mark.parametrize(("offset", "direction"), [(1, "late"), (-1, "early")])
@pytest.mark.parametrize(("column", "binding"), [("run", EPISODE), ("terminated", TERMINATED)])
def test_shifted_flags_are_realigned(capsys, column, binding, offset, direction):
    table = build_ramps()
    table[column] = (
        table[column].astype(int).shift(offset, fill_value=19 * (column == "run" and offset < 0))
    )
    steps = concatenate_steps(read_log(table, binding))
    np.testing.assert_array_equal((steps.next_observation - steps.observation)[:, 1], [1] * 180)
    assert f"{column!r} is one row {direction}" in capsys.readouterr().err


@pytest.mark.parametrize("has_final_rows", [False, True])
def test_aligned_flags_get_no_warning(capsys, has_final_rows):
    episodes = read_log(build_ramps(has_final_rows), EPISODE, TERMINATED)
    assert get_lengths(episodes) == [9 + has_final_rows] * 20
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("offset", "direction"), [(1, "late"), (-1, "early")])
def test_shifted_action_is_reported(capsys, offset, direction):
    read_log(TABLE.assign(heater=TABLE.heater.shift(offset)))
    warnings = capsys.readouterr().err
    assert f"heater seems to be logged one row {direction}" in warnings and "valve" not in warnings


def test_row_offset_realigns_an_action():
    table = TABLE.assign(heater=TABLE.heater.shift(1))
    (episode,) = read_log(table, "Logs.row_offsets = {'heater': 1}")
    np.testing.assert_array_equal(episode.action[:, 1], np.float32(TABLE.heater[:-1]))


def simulate_loop(compute_valve, noise=0.01, count=1000):
    """Logs a first-order plant. `compute_valve` takes the step, the error and its integral."""
    rng, level, integral, rows = np.random.default_rng(0), 0.5, 0.0, []
    for step, target in enumerate(np.repeat(rng.uniform(0.4, 0.6, count // 100), 100)):
        integral += target - level
        valve = np.clip(compute_valve(step, target - level, integral), 0, 1)
        rows.append([target, level, valve, 450, 0])
        level += 0.1 * (valve - level) + rng.normal(0, noise)
    return pd.DataFrame(rows, columns=TABLE.columns[1:])


DITHER = np.random.default_rng(1).normal(0, 1, 1000)
PHASES = np.random.default_rng(2).uniform(0, 7, 20)
CONTROLLERS = {
    "P": (lambda t, error, _: 0.5 + 2 * error, False, False),
    "PI": (lambda t, error, integral: 0.5 + 2 * error + 0.3 * integral, False, False),
    "saturating P": (lambda t, error, _: 0.5 + 12 * error, False, False),
    "nonlinear": (lambda t, error, _: 0.5 + 0.3 * np.tanh(10 * error), False, False),
    "PI with dither": (lambda t, e, i: 0.5 + 2 * e + 0.3 * i + 0.05 * DITHER[t], False, True),
    "constant": (lambda *_: 0.5, False, False),
    "steps": (lambda t, *_: [0, 0.6, 0, 0.9][t // 250], True, True),
    "multisine": (
        lambda t, *_: 0.5 + 0.03 * np.sin(np.arange(1, 21) * t / 80 + PHASES).sum(),
        True,
        True,
    ),
    "random": (lambda t, *_: 0.5 + 0.1 * DITHER[t], True, True),
}


@pytest.mark.parametrize("name", CONTROLLERS)
def test_excitation_classifies_controller(name):
    controller, *expected = CONTROLLERS[name]
    table = simulate_loop(controller)
    parsing.configure([], COLUMNS)
    observation, action = np.split(table.to_numpy()[:, :4], 2, axis=1)
    valve = measure_excitation(Task(), observation, action, np.ones(999, bool))[0]
    assert [valve.is_open_loop, valve.is_sufficient] == expected


@pytest.mark.parametrize("name", CONTROLLERS)
def test_aligned_action_gets_no_warning(capsys, name):
    read_log(simulate_loop(CONTROLLERS[name][0], noise=0.03))
    assert not capsys.readouterr().err


def test_late_random_action_is_realigned(capsys):
    table = simulate_loop(CONTROLLERS["random"][0], noise=0.002)
    (episode,) = read_log(table.assign(valve=table.valve.shift(1, fill_value=0)))
    np.testing.assert_array_equal(episode.action[:, 0], np.float32(table.valve[:-1]))
    assert "valve is logged one row late" in capsys.readouterr().err


def test_excitation_equals_dither_fraction(capsys):
    table = generate_log(2000)
    read_log(table)
    printed = float(capsys.readouterr().out.split("valve ")[1].split("%")[0])
    assert printed == pytest.approx(100 * 0.1 / np.sqrt(3) / table.valve.std(), rel=0.05)


def test_function_gives_the_reward():
    episodes = read_log(TABLE.drop(columns="reward"), "Columns.reward = @compute_logged_reward")
    np.testing.assert_allclose(concatenate_steps(episodes).reward, TABLE.reward[:-1], atol=2e-4)


def test_reward_function_is_checked_against_the_column():
    with pytest.raises(UserError, match="reward function .* 'reward'"):
        read_log(TABLE.assign(reward=TABLE.reward * 2), "Task.reward = @compute_logged_reward")


@pytest.mark.parametrize("has_final_rows", [False, True])
@pytest.mark.parametrize("threshold", [5, 50])
def test_wrong_termination_function_is_rejected(threshold, has_final_rows):
    with pytest.raises(UserError, match="termination function .* 'terminated'"):
        read_log(
            build_ramps(has_final_rows), TERMINATED, f"Task.termination = @exceeds_{threshold}"
        )


@pytest.mark.parametrize("has_final_rows", [False, True])
def test_correct_termination_function_gives_the_terminations(has_final_rows):
    episodes = read_log(build_ramps(has_final_rows), TERMINATED, "Task.termination = @exceeds_10")
    steps = concatenate_steps(episodes)
    np.testing.assert_array_equal(steps.terminated, steps.next_observation[:, 1] > 10)


@pytest.mark.parametrize("is_csv", [False, True])
@pytest.mark.parametrize(
    ("empty_rows", "expected_lengths"),
    [([200], [199, 198]), (range(200, 260), [199, 139]), ([0, 399], [397])],
)
def test_empty_rows_end_episode_of_log_without_times(
    tmp_path, is_csv, empty_rows, expected_lengths
):
    table = TABLE.drop(columns="time")
    table.loc[empty_rows] = np.nan
    table.to_csv(tmp_path / "log.csv", index=False)
    assert get_lengths(read_log(tmp_path / "log.csv" if is_csv else table)) == expected_lengths


def test_double_spaced_log_without_times_is_one_episode(tmp_path):
    text = TABLE.drop(columns="time").to_csv(index=False, lineterminator="\n\n")
    (tmp_path / "log.csv").write_text(text)
    assert get_lengths(read_log(tmp_path / "log.csv")) == [399]
