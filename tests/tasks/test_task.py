import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, Sequence
from systems import register_spaces

from metrpo_tf.errors import UserError
from metrpo_tf.tasks.spaces import UnsupportedSpace
from metrpo_tf.tasks.task import Task


@pytest.mark.parametrize(
    ("env_id", "role", "space"),
    [
        ("DiscreteActions-v0", "actions", Discrete(3)),
        ("UnboundedActions-v0", "actions", Box(0, np.inf, (1,))),
        ("ImageObservations-v0", "observations", Box(0, 255, (8, 8, 3), np.uint8)),
        ("RaggedObservations-v0", "observations", Sequence(Box(0, 1))),
    ],
)
def test_unsupported_space_is_rejected(env_id, role, space):
    with pytest.raises(UnsupportedSpace) as error:
        Task(env=register_spaces(env_id, **{role: space}))
    assert str(space) in error.value.message


def test_reward_function_with_wrong_output_shape_is_rejected():
    with pytest.raises(UserError, match=r"Task\.reward.*\(5, 1\)"):
        Task(env="Pendulum-v1", reward=lambda observation, action, next_observation: action)


def test_constructor_exception_without_message_is_described():
    def create_env():
        raise TimeoutError

    gym.register("Unreachable-v0", create_env)
    with pytest.raises(UserError, match=r"TimeoutError \(.*test_task.py, line \d+\)"):
        Task(env="Unreachable-v0")
