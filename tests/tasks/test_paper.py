from typing import NamedTuple

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.utils.env_checker import check_env

from metrpo_tf.device import compiled
from metrpo_tf.tasks import termination_functions


class Expected(NamedTuple):
    horizon: int
    control_period: float
    observation_size: int
    action_size: int
    hidden_columns: tuple[int, ...]
    forward_velocity_column: int | None


PAPER_TASKS = {
    "Swimmer": Expected(200, 0.05, 10, 2, (0, 1), 5),
    "Snake": Expected(200, 0.05, 14, 4, (0, 1), 7),
    "HalfCheetah": Expected(100, 0.01, 18, 6, (0,), 9),
    "Hopper": Expected(100, 0.02, 11, 3, (), 5),
    "Ant": Expected(100, 0.02, 29, 8, (0, 1), 15),
    "Humanoid": Expected(100, 0.009, 47, 17, (), None),
}


def make_env(name):
    return gym.make(f"metrpo_tf:metrpo/{name}-v0")


def collect_random_steps(env, count):
    """Returns arrays of observations, actions, next observations, rewards and terminations."""
    env.action_space.seed(0)
    observation, steps = env.reset(seed=0)[0], []
    for _ in range(count):
        action = (3 * env.action_space.sample()).clip(env.action_space.low, env.action_space.high)
        next_observation, reward, terminated, truncated, _ = env.step(action)
        steps.append((observation, action, next_observation, reward, terminated))
        observation = env.reset()[0] if terminated or truncated else next_observation
    return [np.array(field) for field in zip(*steps, strict=True)]


@pytest.mark.filterwarnings("ignore:.*Box observation space")
@pytest.mark.parametrize("name", PAPER_TASKS)
def test_task_passes_gymnasium_env_checker(name):
    check_env(make_env(name).unwrapped, skip_render_check=True)


@pytest.mark.parametrize("name", PAPER_TASKS)
def test_task_has_documented_dimensions(name):
    env, expected = make_env(name), PAPER_TASKS[name]
    assert env.spec.max_episode_steps == expected.horizon
    assert round(env.unwrapped.dt, 6) == expected.control_period
    assert env.observation_space.shape == (expected.observation_size,)
    assert env.action_space.shape == (expected.action_size,)
    assert env.unwrapped.hidden_columns == expected.hidden_columns


@pytest.fixture(scope="module", params=PAPER_TASKS)
def real_steps(request):
    """An environment, with the transition tensors, rewards and terminations of random steps."""
    env = make_env(request.param)
    step_count = 3000 if request.param == "Ant" else 300
    *transition, reward, terminated = collect_random_steps(env, step_count)
    return env.unwrapped, [tf.constant(x, tf.float32) for x in transition], reward, terminated


@pytest.mark.slow
def test_compiled_reward_equals_real_reward(real_steps):
    env, transition, reward, _ = real_steps
    np.testing.assert_allclose(compiled(env.reward_function)(*transition), reward, atol=1e-4)


@pytest.mark.slow
def test_compiled_termination_equals_real_termination(real_steps):
    env, transition, _, terminated = real_steps
    np.testing.assert_array_equal(compiled(env.termination_function)(*transition), terminated)
    assert terminated.any() == (type(env).__name__ == "Ant")


@pytest.mark.parametrize(
    ("name", "columns", "expected"),
    [
        ("Swimmer", {5: 2}, 2 - 0.005 * 0.5),
        ("Snake", {7: 2}, 2 - 0.005 * 1),
        ("HalfCheetah", {9: 2}, 2 - 0.05 * 1.5),
        ("HalfCheetah", {9: -30}, -10),
        ("Hopper", {0: 0.5, 1: 0.1, 5: 2}, 2 - 0.005 * 0.75),
        ("Hopper", {0: 0.25, 1: -0.5, 5: 2, 9: -104}, 2 - 0.005 * 0.75 - 2 - 3 - 4),
        ("Ant", {15: 2}, 2 - 0.005 * 2 + 0.05),
        ("Humanoid", {46: 1}, -0.25 - 1e-5 * 4.25),
    ],
)
def test_reward_matches_formula(name, columns, expected):
    env = make_env(name).unwrapped
    next_observation = np.zeros(env.observation_space.shape)
    next_observation[list(columns)] = list(columns.values())
    action = np.full(env.action_space.shape, 0.5)
    assert env.reward_function(0 * next_observation, action, next_observation) == pytest.approx(
        expected
    )


def test_ant_terminates_outside_height_range():
    next_observation = np.zeros((4, 29))
    next_observation[:, 2] = [0.19, 0.2, 1.0, 1.01]
    terminated = make_env("Ant").unwrapped.termination_function(None, None, next_observation)
    assert terminated.tolist() == [True, False, False, True]


@pytest.mark.parametrize("name", [name for name in PAPER_TASKS if name != "Humanoid"])
def test_root_columns_are_center_of_mass(name):
    env = make_env(name).unwrapped
    observation = collect_random_steps(env, 5)[2][-1]

    def compute_center_after(seconds):
        data = mujoco.MjData(env.model)
        data.qpos[:] = env.data.qpos
        mujoco.mj_integratePos(env.model, data.qpos, env.data.qvel, seconds)
        mujoco.mj_kinematics(env.model, data)
        return np.average(data.xipos, 0, env.model.body_mass)

    velocity = (compute_center_after(1e-6) - compute_center_after(-1e-6)) / 2e-6
    assert observation[PAPER_TASKS[name].forward_velocity_column] == pytest.approx(
        velocity[0], abs=1e-6
    )
    assert observation[0] == pytest.approx(compute_center_after(0)[2 if name == "Hopper" else 0])


def test_reset_noise_has_documented_std():
    env = make_env("HalfCheetah")
    starts = np.array([env.reset(seed=seed)[0] for seed in range(500)])
    np.testing.assert_allclose(starts[:, 2:9].std(0), 0.01, rtol=0.12)
    np.testing.assert_allclose(starts[:, 11:].std(0), 0.1, rtol=0.12)


def test_humanoid_starts_lying_down():
    head_height = make_env("Humanoid").reset(seed=0)[0][-1]
    assert head_height < 0.2


def test_unit_actions_reach_humanoid_motor_limits():
    env = make_env("Humanoid")
    env.reset(seed=0)
    env.step(np.ones(17, np.float32))
    np.testing.assert_allclose(env.unwrapped.data.ctrl, 0.4)


def test_snake_has_documented_physical_parameters():
    model = make_env("Snake").unwrapped.model
    capsule_volume = np.pi * 0.1**2 * (1 + 4 / 3 * 0.1)
    np.testing.assert_allclose(model.body_mass[1:], [1000 * capsule_volume] * 5)
    np.testing.assert_allclose(np.degrees(model.jnt_range[3:]), [[-100, 100]] * 4)
    torques = model.actuator_gear[:, :1] * model.actuator_ctrlrange
    np.testing.assert_allclose(torques, [[-50, 50]] * 4)
    assert (model.opt.density, model.opt.viscosity) == (4000, 0.1)


@pytest.mark.parametrize(
    ("env_id", "termination_function"),
    [
        ("Hopper-v5", termination_functions.hopper_fell),
        ("Walker2d-v5", termination_functions.walker_fell),
        ("Ant-v5", termination_functions.ant_fell),
        ("Humanoid-v5", termination_functions.humanoid_fell),
    ],
)
def test_termination_function_matches_gymnasium(env_id, termination_function):
    *transition, _, terminated = collect_random_steps(gym.make(env_id), 1000)
    assert terminated.any()
    np.testing.assert_array_equal(termination_function(*transition), terminated)
