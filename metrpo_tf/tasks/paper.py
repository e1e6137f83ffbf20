"""The paper's six tasks, on Gymnasium's MuJoCo models.

Each `reward_function` and `termination_function` takes observations `[..., F]`, actions
`[..., A]` and next observations `[..., F]`, and returns `[...]`. `step` passes NumPy
arrays, and model rollouts pass tensors.
"""

from pathlib import Path
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv

from metrpo_tf.tasks.arrays import Array, namespace

_ROOT_BODY = 1  # Body 0 is the world; the subtree of body 1 is the whole robot.


def _sum_squares(action: Array) -> Array:
    return namespace(action).sum(action * action, axis=-1)


class PaperEnv(MujocoEnv):
    """A robot whose actions span [-1, 1], and whose reward is a function of the transition.

    The observation is `qpos` followed by `qvel`, with the position and velocity of the centre of
    mass substituted for those of the root joint.
    """

    metadata: dict[str, Any] = {"render_modes": ["human", "rgb_array", "depth_array"]}
    model_file: str
    control_period: float  # Seconds, from the paper.
    root_axes: tuple[int, ...]  # The axes along which the root body translates.
    hidden_columns: tuple[int, ...] = ()  # Absolute positions, on which no dynamics depend.

    def __init__(self, **render_options: Any) -> None:
        super().__init__(self.model_file, 1, None, **render_options)
        self.frame_skip = round(self.control_period / self.model.opt.timestep)
        self.metadata = {**self.metadata, "render_fps": round(1 / self.dt)}
        self.action_space = gym.spaces.Box(-1.0, 1.0, (self.model.nu,), np.float32)
        shape = self._read_observation().shape
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, shape, np.float64)

    def reward_function(self, observation: Array, action: Array, next_observation: Array) -> Array:
        raise NotImplementedError

    def termination_function(
        self, observation: Array, action: Array, next_observation: Array
    ) -> Array:
        return namespace(next_observation).zeros_like(next_observation[..., 0], dtype="bool")

    def reset_model(self) -> np.ndarray:
        qpos = self.init_qpos + 0.01 * self.np_random.standard_normal(self.model.nq)
        qvel = self.init_qvel + 0.1 * self.np_random.standard_normal(self.model.nv)
        mujoco.mj_normalizeQuat(self.model, qpos)
        self.set_state(qpos, qvel)
        self._observation = self._read_observation()
        return self._observation.copy()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        action = np.clip(action, -1.0, 1.0)
        self.do_simulation(action * self.model.actuator_ctrlrange[:, 1], self.frame_skip)
        transition = self._observation, action, self._read_observation()
        self._observation = transition[-1]
        if self.render_mode == "human":
            self.render()
        reward = float(self.reward_function(*transition))
        terminated = bool(self.termination_function(*transition))
        return self._observation.copy(), reward, terminated, False, {}

    def _read_observation(self) -> np.ndarray:
        # mj_step leaves derived quantities one integration step behind qpos and qvel.
        mujoco.mj_forward(self.model, self.data)
        mujoco.mj_subtreeVel(self.model, self.data)
        return np.concatenate(self._read_observation_parts())

    def _read_observation_parts(self) -> list[np.ndarray]:
        axes, data = list(self.root_axes), self.data
        position = data.subtree_com[_ROOT_BODY, axes]
        velocity = data.subtree_linvel[_ROOT_BODY, axes]
        return [position, data.qpos[len(axes) :], velocity, data.qvel[len(axes) :]]


class Swimmer(PaperEnv):
    model_file = "swimmer.xml"
    control_period = 0.05
    root_axes = (0, 1)
    hidden_columns = (0, 1)

    def reward_function(self, observation: Array, action: Array, next_observation: Array) -> Array:
        return next_observation[..., self.model.nq] - 0.005 * _sum_squares(action)


class Snake(Swimmer):
    model_file = str(Path(__file__).parent / "assets" / "snake.xml")


class HalfCheetah(PaperEnv):
    model_file = "half_cheetah.xml"
    control_period = 0.01
    root_axes = (0, 2)
    hidden_columns = (0,)

    def reward_function(self, observation: Array, action: Array, next_observation: Array) -> Array:
        reward = next_observation[..., self.model.nq] - 0.05 * _sum_squares(action)
        return namespace(next_observation).clip(reward, -10.0, 10.0)


class Hopper(PaperEnv):
    model_file = "hopper.xml"
    control_period = 0.02
    root_axes = (0, 2)

    def reward_function(self, observation: Array, action: Array, next_observation: Array) -> Array:
        ops = namespace(next_observation)
        height, pitch = next_observation[..., :1], next_observation[..., 1:2]
        penalties = [
            10 * ops.maximum(0.45 - height, 0.0),
            10 * ops.maximum(abs(pitch) - 0.2, 0.0),
            ops.maximum(abs(next_observation[..., 2:]) - 100, 0.0),
        ]
        penalty = ops.sum(ops.concatenate(penalties, axis=-1), axis=-1)
        return next_observation[..., self.model.nq - 1] - 0.005 * _sum_squares(action) - penalty

    def _read_observation_parts(self) -> list[np.ndarray]:
        position, *others = super()._read_observation_parts()
        return [position[1:], *others]


class Ant(PaperEnv):
    model_file = "ant.xml"
    control_period = 0.02
    root_axes = (0, 1, 2)
    hidden_columns = (0, 1)

    def reward_function(self, observation: Array, action: Array, next_observation: Array) -> Array:
        return next_observation[..., self.model.nq] - 0.005 * _sum_squares(action) + 0.05

    def termination_function(
        self, observation: Array, action: Array, next_observation: Array
    ) -> Array:
        height = next_observation[..., 2]
        return (height < 0.2) | (height > 1.0)


class Humanoid(PaperEnv):
    model_file = "humanoidstandup.xml"
    control_period = 0.008

    def reward_function(self, observation: Array, action: Array, next_observation: Array) -> Array:
        return -((next_observation[..., -1] - 1.5) ** 2) - 1e-5 * _sum_squares(action)

    def _read_observation_parts(self) -> list[np.ndarray]:
        return [self.data.qpos[3:], self.data.qvel, self.data.geom("head").xpos]
