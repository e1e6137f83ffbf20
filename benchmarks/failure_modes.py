"""Trains on four environments on which ME-TRPO fails, to show the cause that training reports.

python benchmarks/failure_modes.py
"""

import argparse
import collections
from typing import SupportsFloat

import gymnasium as gym
import numpy as np

import metrpo_tf

REAL_STEPS = 6000
StepResult = tuple[np.ndarray, SupportsFloat, bool, bool, dict]


class DelayedActions(gym.Wrapper):
    """Applies each action `delay_steps` steps later. Zero actions are applied until then."""

    def __init__(self, env: gym.Env, delay_steps: int) -> None:
        super().__init__(env)
        self._delay_steps = delay_steps

    def reset(
        self, *, seed: int | None = None, options: dict | None = None
    ) -> tuple[np.ndarray, dict]:
        zero_action = 0 * self.action_space.sample()
        self._pending_actions = collections.deque([zero_action] * self._delay_steps)
        return super().reset(seed=seed, options=options)

    def step(self, action: np.ndarray) -> StepResult:
        self._pending_actions.append(action)
        return super().step(self._pending_actions.popleft())


class TimeLimitAsTermination(gym.Wrapper):
    """Reports the time limit as `terminated` instead of `truncated`."""

    def step(self, action: np.ndarray) -> StepResult:
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, terminated or truncated, False, info


def remove_velocity(env: gym.Env) -> gym.Env:
    """Wraps Pendulum-v1 so that its observation has the two position columns only."""
    return gym.wrappers.TransformObservation(env, lambda x: x[:2], gym.spaces.Box(-9, 9, (2,)))


ENV_FACTORIES = {
    "delay": lambda: DelayedActions(gym.make("InvertedPendulum-v5"), 3),
    "no-velocities": lambda: remove_velocity(gym.make("Pendulum-v1")),
    "timer": lambda: TimeLimitAsTermination(gym.make("Pendulum-v1")),
    "sparse": lambda: gym.make("MountainCarContinuous-v0"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("systems", nargs="*", default=ENV_FACTORIES, help=", ".join(ENV_FACTORIES))
    for name in parser.parse_args().systems:
        print(f"\n== {name}")
        metrpo_tf.Learner(ENV_FACTORIES[name]()).train(REAL_STEPS)


if __name__ == "__main__":
    main()
