"""Small environments with known optimal solutions or injectable faults."""

import contextlib
import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict

from metrpo_tf.tasks.arrays import namespace


class LinearQuadratic(gym.Env):
    """A double integrator with a quadratic cost. The optimal actions stay inside the bounds."""

    A = np.array([[1.0, 0.2], [0.0, 1.0]], np.float32)
    B = np.array([[0.0], [0.2]], np.float32)
    R = 0.5
    observation_space = Box(-np.inf, np.inf, (2,), np.float32)
    action_space = Box(-4.0, 4.0, (1,), np.float32)

    def reward_function(self, state, action, next_observation):
        return -namespace(state).sum(state * state, axis=-1) - self.R * action[..., 0] ** 2

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.state, {}

    def step(self, action):
        state, self.state = self.state, self.A @ self.state + self.B @ action
        return self.state, self.reward_function(state, action, self.state), False, False, {}


def compute_riccati_return(starts, horizon):
    """The mean return of the optimal time-varying controller."""
    a, b, r = np.float64(LinearQuadratic.A), np.float64(LinearQuadratic.B), LinearQuadratic.R
    cost = np.zeros((2, 2))
    for _ in range(horizon):
        gain = np.linalg.solve(r + b.T @ cost @ b, b.T @ cost @ a)
        cost = np.eye(2) + a.T @ cost @ (a - b @ gain)
    return -np.einsum("bi,ij,bj->b", starts, cost, starts).mean()


class Cliff(gym.Env):
    """A 1-D walk that terminates at x > 1. It observes x and the step count. Actions: [1, 5]."""

    observation_space = Box(-np.inf, np.inf, (2,), np.float64)
    action_space = Box(1.0, 5.0, (1,), np.float32)

    @staticmethod
    def compute_next_state(state, action):
        x, count = state[..., 0], state[..., 1]
        return namespace(state).stack([x + 0.1 * (action[..., 0] - 2), count + 1], axis=-1)

    def reward_function(self, state, action, next_observation):
        return next_observation[..., 0] - 0.3 * state[..., 0] + 0.01 * action[..., 0]

    def termination_function(self, state, action, next_observation):
        return next_observation[..., 0] > 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([self.np_random.uniform(-1, 0.9), 0.0])
        return self.state, {}

    def step(self, action):
        transition = self.state, action, self.compute_next_state(self.state, action)
        self.state = transition[-1]
        reward = self.reward_function(*transition)
        return self.state, reward, self.termination_function(*transition), False, {}


class EdgeCaseEnv(gym.Env):
    """Rewards x near 1, with legal but unusual behaviour.

    It reuses its observation array, overwrites the action argument, and returns rewards of shape
    `[1]`. Column 1 is constant, and the action bounds are asymmetric float64.
    """

    observation_space = Box(-np.inf, np.inf, (2,), np.float32)
    action_space = Box(np.array([-0.1, 10.0]), np.array([0.7, 30.0]), dtype=np.float64)

    def __init__(self):
        self.state = np.array([0.0, 7.0], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[0] = self.np_random.uniform(-1, 1)
        return self.state, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.state[0] = 0.5 * self.state[0] + action[0] + 0.01 * (action[1] - 20)
        action[:] = np.nan
        return self.state, np.array([-((self.state[0] - 1) ** 2)]), False, False, {}


class FaultInjectionEnv(EdgeCaseEnv):
    """Calls the method that $FAULT names at one step of the process, as in "kill 450".

    It creates the file $CLOSE_LOG when it is closed.
    """

    steps, broken = 0, False

    def step(self, action):
        FaultInjectionEnv.steps += 1
        fault, fault_step, *arguments = os.environ.get("FAULT", "none 0").split(maxsplit=2)
        result = super().step(action)
        if FaultInjectionEnv.steps != int(fault_step):
            return result
        return getattr(self, fault)(result, *arguments)

    def kill(self, result):
        if not os.fork():  # A simulator's own process, which outlives the trainer.
            os.closerange(0, 3)
            time.sleep(30)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

    def hang(self, result):
        print("hung", flush=True)
        while True:
            with contextlib.suppress(BaseException):
                time.sleep(1)

    def interrupt(self, result):
        raise KeyboardInterrupt

    def fail(self, result):
        self.broken = True
        raise RuntimeError("the valve is stuck")

    def close(self):
        if log := os.environ.get("CLOSE_LOG"):
            Path(log).touch()
        if self.broken:
            raise OSError("the port is not open")

    def fill_disk(self, result, path):
        with contextlib.suppress(OSError), Path(path).open("wb", buffering=0) as file:
            for _ in range(10_000):
                file.write(bytes(4096))
        return result

    def return_observation(self, result, value):
        return np.array([float(value), 7.0]), *result[1:]

    def return_reward(self, result, value):
        return result[0], float(value), *result[2:]


class RandomObservationEnv(gym.Env):
    """Samples observations from the given space. The reward of step `nan_at` is NaN."""

    def __init__(self, observations, actions, nan_at=None):
        self.observation_space, self.action_space, self.nan_at = observations, actions, nan_at

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        reward = np.nan if self.steps == self.nan_at else 0.0
        return self.observation_space.sample(), reward, False, False, {}


def register_spaces(name, observations=None, actions=None, **kwargs):
    observations, actions = observations or Box(0, 1, (2,)), actions or Box(-1, 1, (1,))
    gym.register(name, lambda: RandomObservationEnv(observations, actions, **kwargs))
    return name


gym.register("LinearQuadratic-v0", LinearQuadratic, max_episode_steps=20)
gym.register("Cliff-v0", Cliff, max_episode_steps=12)
gym.register("EdgeCase-v0", EdgeCaseEnv, max_episode_steps=10)
gym.register("FaultInjection-v0", FaultInjectionEnv, max_episode_steps=10)
register_spaces("Nested-v0", Dict(a=Box(0, 1, (2, 2)), b=Box(5, 6, ())), Box(2, 3, (2, 3)))


class ConstantActor:
    """Applies one action at every step, and uses each episode's index as its reset seed."""

    def __init__(self, task):
        self._action = task.actions.from_unit(np.float32(0.5))

    def start_episode(self, env_index, episode_index):
        return episode_index

    def select_actions(self, observations, env_indices):
        return np.tile(self._action, [len(observations), 1])
