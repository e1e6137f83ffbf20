"""A small plant with no environment: a level that follows two actions, and a given target."""

import gin
import numpy as np
import pandas as pd
from builders import SMALL_FAST

from metrpo_tf.agents.builder import AgentBuilder
from metrpo_tf.config import parsing
from metrpo_tf.importers.segmentation import read_episodes
from metrpo_tf.importers.table import Logs, to_path_setting
from metrpo_tf.tasks.task import Task

# The actions are not in alphabetical order, which gin would put them in.
COLUMNS = [
    "Columns.observations = ['target', 'level']",
    "Columns.external = ['target']",
    "Columns.actions = {'valve': (0, 1), 'heater': (0, 900)}",
    "Columns.reward = 'reward'",
]
TIME = "Columns.time = 'time'"
SMALL_PLANT = [*COLUMNS, *SMALL_FAST, "Task.horizon = 50", "AveragingRule.updates = 10"]
SMALL_PLANT += ["WarmStart.steps = 100"]


def step_plant(level, action):
    return 0.7 * level + action[0] + action[1] / 900 - 1


def compute_control_action(target, level):
    """A proportional controller whose gain is too low to reach the target."""
    return np.array([0.5 + 0.1 * (target - level), 450 + 90 * (target - level)])


def generate_log(rows=400, dither=0.1, seed=0):
    rng, level, records = np.random.default_rng(seed), 0.0, []
    for target in np.repeat(rng.uniform(-1, 1, rows), 20)[:rows]:
        action = compute_control_action(target, level) + dither * rng.uniform(-1, 1, 2) * [1, 900]
        next_observation = step_plant(level, action)
        records.append([target, level, *action, -abs(next_observation - target)])
        level = next_observation
    table = pd.DataFrame(records, columns=["target", "level", "valve", "heater", "reward"]).round(4)
    table.insert(0, "time", pd.date_range("2026-02-01 23:00", periods=rows, freq="30s"))
    return table


def read_episodes_with_preset(path, *bindings):
    gin.clear_config()
    parsing.configure(["fast/default.gin"], [*SMALL_PLANT, *bindings])
    return read_episodes(Logs(path=str(path)), Task())


def read_log(source, *bindings):
    """The episodes of a path, paths or a DataFrame, with this plant's columns."""
    gin.clear_config()
    parsing.configure([], [*COLUMNS, *bindings], {"Logs.path": to_path_setting(source)})
    return read_episodes(Logs(), Task())


def assert_matches_log(episodes, table):
    """There is exactly one episode, and it has every step of the table."""
    (episode,) = episodes
    observed = np.float32(table[["target", "level"]])
    np.testing.assert_array_equal(episode.observation, observed[:-1])
    np.testing.assert_array_equal(episode.next_observation, observed[1:])
    np.testing.assert_array_equal(episode.action, np.float32(table[["valve", "heater"]])[:-1])
    np.testing.assert_array_equal(episode.reward, np.float32(table.reward)[:-1])


def get_lengths(episodes):
    return [len(episode.reward) for episode in episodes]


def build_agent_from_log(directory, table, *bindings):
    table.to_csv(directory / "log.csv", index=False)
    logs = read_episodes_with_preset(directory / "log.csv", *bindings)
    return AgentBuilder().build_agent(Task(), logs)
