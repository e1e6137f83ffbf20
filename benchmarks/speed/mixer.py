"""A stable environment that is fast to simulate, with any observation size and action size."""

import gymnasium as gym
import numpy as np

ENV_ID, HORIZON = f"{__name__}:Mixer-v0", 100


class Mixer(gym.Env):
    """Each state component decays, and is driven by the previous component and by one action."""

    def __init__(self, observation_size: int, action_size: int) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (observation_size,))
        self.action_space = gym.spaces.Box(-1, 1, (action_size,))
        self._observation_size = observation_size

    def reset(
        self, *, seed: int | None = None, options: dict | None = None
    ) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._state = self.np_random.standard_normal(self._observation_size, np.float32)
        return self._state, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        inputs = np.roll(self._state, 1) + np.resize(action, self._observation_size)
        self._state = 0.8 * self._state + 0.4 * np.tanh(inputs)
        return self._state, -float(np.mean(self._state**2)), False, False, {}


gym.register("Mixer-v0", f"{__name__}:Mixer", max_episode_steps=HORIZON)
