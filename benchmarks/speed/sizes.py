"""Builds agents for problem sizes on which no preset was tuned."""

from collections.abc import Sequence
from typing import NamedTuple

import gin
import tensorflow as tf

from metrpo_tf.agents.base import BaseAgent
from metrpo_tf.agents.builder import AgentBuilder
from metrpo_tf.agents.metrpo import Agent
from metrpo_tf.config import parsing
from metrpo_tf.data.transitions import Episode, count_steps
from metrpo_tf.tasks.task import Task

from . import mixer

SEED = tf.constant([1, 2])
MAX_COLLECTED_STEPS = 2000


class Size(NamedTuple):
    observation_size: int
    action_size: int
    member_count: int
    layer_width: int
    stored_steps: int

    def to_bindings(self) -> list[str]:
        """Returns the gin bindings for a `Mixer` environment and an ensemble of this size."""
        arguments = {"observation_size": self.observation_size, "action_size": self.action_size}
        return [
            f"Task.env = '{mixer.ENV_ID}'",
            f"Task.arguments = {arguments}",
            f"Ensemble.members = {self.member_count}",
            f"Ensemble.hidden = ({self.layer_width}, {self.layer_width})",
        ]


SIZES = {
    "small": Size(3, 1, member_count=1, layer_width=64, stored_steps=10_000),
    "medium": Size(45, 9, member_count=7, layer_width=300, stored_steps=1_000_000),
    "large": Size(400, 20, member_count=20, layer_width=1024, stored_steps=100_000),
}


def build_agent(gin_files: Sequence[str], bindings: Sequence[str] = ()) -> Agent:
    """Replaces gin's configuration, and returns a new agent with no data."""
    gin.clear_config()
    parsing.configure(gin_files, bindings)
    return AgentBuilder().build_agent(Task())


def build_initialized_agent(
    gin_files: Sequence[str], bindings: Sequence[str] = (), stored_steps: int = 0
) -> Agent:
    """Returns an agent with random model weights, and one collection repeated to `stored_steps`."""
    agent = build_agent(gin_files, bindings)
    agent.add_episodes(repeat_episodes(collect_episodes(agent), stored_steps))
    agent.ensemble.initialize_weights(SEED, gains=(1.0, 0.1))
    return agent


def collect_episodes(agent: BaseAgent) -> list[Episode]:
    """Returns the episodes of the agent's next collection, without adding them to its data."""
    return agent.collector.collect_episodes(agent.data, MAX_COLLECTED_STEPS)


def repeat_episodes(episodes: list[Episode], step_count: int) -> list[Episode]:
    """Returns as many copies of `episodes` as fit in `step_count` steps, and at least one."""
    return episodes * max(step_count // count_steps(episodes), 1)
