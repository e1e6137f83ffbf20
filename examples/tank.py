"""A custom environment: a pump controls the level of a draining tank.

cd examples && metrpo train --root_dir=../runs/tank --gin_file=tank.gin
"""

import gin
import gymnasium as gym
import numpy as np

from metrpo_tf.tasks.arrays import Array


class Tank(gym.Env):
    """The observation is (level, setpoint) in metres. The action is the inflow in litres/s."""

    observation_space = gym.spaces.Box(0.0, 3.0, (2,))
    action_space = gym.spaces.Box(0.0, 40.0, (1,))

    def __init__(self, area: float = 1.0) -> None:
        self._area = area

    def reset(
        self, *, seed: int | None = None, options: dict | None = None
    ) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._level, self._setpoint = self.np_random.uniform(0.5, 2.0, 2)
        return self._get_observation(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        volume_change = 5 * (action[0] - 15 * np.sqrt(self._level))  # Litres in a 5 s step.
        self._level = np.clip(self._level + volume_change / 1000 / self._area, 0.0, 3.0)
        return self._get_observation(), -abs(self._level - self._setpoint), False, False, {}

    def _get_observation(self) -> np.ndarray:
        return np.array([self._level, self._setpoint], np.float32)


gym.register("Tank-v0", f"{__name__}:Tank", max_episode_steps=50)


@gin.register
def closeness(observation: Array, action: Array, next_observation: Array) -> Array:
    """Returns the environment's reward `[B]` for a batch of transitions, so it is not learned."""
    return -abs(next_observation[:, 0] - next_observation[:, 1])
