"""Environments with unusual spaces, units and reward scales, none of which should affect learning.

PYTHONPATH=benchmarks metrpo train --gin_file=fast/default.gin --env=nonstandard_envs:Compass-v0 ...
"""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict
from gymnasium.wrappers import RescaleAction, TransformObservation, TransformReward


def make_compass(wrap_angle: float) -> gym.Env:
    """Returns Pendulum-v1 with its angle in degrees, which wraps at `wrap_angle` from upright.

    The observation is a Dict, the action spans [100, 500], and rewards are multiplied by 1e4.
    """

    def convert_observation(observation: np.ndarray) -> dict[str, np.ndarray]:
        angle = np.degrees(np.arctan2(observation[1], observation[0]), dtype=np.float64)
        bearing, speed = (angle - wrap_angle) % 360, 1e-4 * float(observation[2])
        return {"bearing": np.array(bearing), "speed": np.array(speed)}

    space = Dict(bearing=Box(0, 360, (), np.float64), speed=Box(-1, 1, (), np.float64))
    env = gym.make("Pendulum-v1").unwrapped
    env = TransformObservation(env, convert_observation, space)
    env = RescaleAction(env, np.float32(100), np.float32(500))
    return TransformReward(env, lambda reward: 1e4 * float(reward))


def make_double_pendulum() -> gym.Env:
    """Returns InvertedDoublePendulum-v5 with rescaled observations and rewards.

    Each column is offset by 50 and multiplied by 1e-4 to 1e4. Rewards are multiplied by 1e-4.
    """
    scale = np.logspace(-4, 4, 9)
    env = gym.make("InvertedDoublePendulum-v5").unwrapped
    env = TransformObservation(env, lambda x: scale * (x + 50), env.observation_space)
    return TransformReward(env, lambda reward: 1e-4 * float(reward))


class Tanks(gym.Env):
    """A pump fills an upper tank, which overflows into a lower tank that has a level setpoint.

    Levels are observed as pressures in pascals, and the action is a flow in cubic metres per
    second. Random actions never cause an overflow, so the lower level is constant in the first
    data. The cost of a step is the level error in metres, plus a small penalty for a low upper
    level. An episode with no overflow costs about 150.
    """

    observation_space = Box(0.0, np.inf, (3,), np.float64)
    action_space = Box(0.0, 2e-3, (1,), np.float64)

    def reset(
        self, *, seed: int | None = None, options: dict | None = None
    ) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.levels = np.array([0.0, 0.0, self.np_random.uniform(0.5, 1.0)])
        return 101_325 + 9810 * self.levels, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        upper, lower, setpoint = self.levels
        overflow = 0.5 * max(upper - 1.4, 0)
        self.levels += [50 * action[0] - 0.05 * upper - overflow, 3 * overflow - 0.05 * lower, 0]
        cost = abs(lower - setpoint) + 0.2 * max(1.5 - upper, 0)
        return 101_325 + 9810 * self.levels, -cost, False, False, {}


_COMPASS = f"{__name__}:make_compass"
gym.register("Compass-v0", _COMPASS, max_episode_steps=200, kwargs={"wrap_angle": 180})
gym.register("CompassOnSeam-v0", _COMPASS, max_episode_steps=200, kwargs={"wrap_angle": 0})
gym.register("OddDoublePendulum-v0", f"{__name__}:make_double_pendulum", max_episode_steps=1000)
gym.register("Tanks-v0", f"{__name__}:Tanks", max_episode_steps=200)
