"""Times a real step in collection and in evaluation, against the simulator alone."""

import functools

import gymnasium as gym
import numpy as np
import pandas as pd

from metrpo_tf.agents.metrpo import Agent
from metrpo_tf.data.transitions import count_steps

from .sizes import SIZES, build_agent, collect_episodes
from .timing import Job, measure_median_seconds

ROUND_COUNT, SIMULATOR_STEPS, EVALUATION_EPISODES = 3, 2000, 3
SYSTEM_BINDINGS = {
    **{env: [f"Task.env = '{env}'"] for env in ("Pendulum-v1", "Hopper-v5", "Humanoid-v5")},
    **{name: size.to_bindings() for name, size in SIZES.items()},
}


def run_simulator(env: gym.Env, step_count: int) -> None:
    """Steps `env` with uniform random actions, and resets it at the end of each episode."""
    space, rng = env.action_space, np.random.default_rng(0)
    assert isinstance(space, gym.spaces.Box)
    actions = rng.uniform(space.low, space.high, [step_count, *space.shape]).astype(space.dtype)
    env.reset(seed=0)
    for action in actions:
        if any(env.step(action)[2:4]):
            env.reset()


def measure_step_microseconds(agent: Agent) -> dict[str, float]:
    """Returns the time per step of collection, of evaluation, and of the simulator alone."""
    agent.data.add_episodes(collect_episodes(agent))  # Readings are checked against the data.
    step_counts = {
        "collection": count_steps(collect_episodes(agent)),
        "evaluation": count_steps(agent.evaluate_policy(EVALUATION_EPISODES)),
        "simulator": SIMULATOR_STEPS,
    }
    jobs: dict[str, Job] = {
        "collection": functools.partial(collect_episodes, agent),
        "evaluation": functools.partial(agent.evaluate_policy, EVALUATION_EPISODES),
        "simulator": functools.partial(run_simulator, agent.task.get_instance(0), SIMULATOR_STEPS),
    }
    seconds = measure_median_seconds(jobs, ROUND_COUNT)
    return {name: 1e6 * seconds[name] / step_counts[name] for name in jobs}


def run_benchmark() -> pd.DataFrame:
    rows = []
    for name, bindings in SYSTEM_BINDINGS.items():
        agent = build_agent(["fast/default.gin"], bindings)
        microseconds = measure_step_microseconds(agent)
        rows.append({"system": name, "copies": agent.task.copies, **microseconds})
    return pd.DataFrame(rows)
