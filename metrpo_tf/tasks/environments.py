"""Creates and inspects Gymnasium environments and their wrappers."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gin
import gymnasium as gym
import numpy as np

from metrpo_tf.errors import UserError
from metrpo_tf.import_guard import block_run_directory_imports
from metrpo_tf.tasks import control_suite
from metrpo_tf.tasks.conformance import convert_reward

Wrapper = Callable[[gym.Env], gym.Env]
_SIMULATOR_MODULES = "gymnasium.envs.", "metrpo_tf.tasks."
_ADDED_BY_MAKE = gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker

# Registered so that a gin file can refer to, and configure, `@FrameStackObservation` and the like.
for _wrapper in [*vars(gym.wrappers).values()]:
    if inspect.isclass(_wrapper) and issubclass(_wrapper, gym.Wrapper):
        gin.register(module="gymnasium.wrappers")(_wrapper)


def make_environment(
    env: str | gym.Env,
    arguments: Mapping[str, Any],
    wrappers: Sequence[Wrapper],
    time_limit: int | None,
) -> gym.Env:
    """Applies `wrappers` to `env`, which is first instantiated if it is a Gymnasium id."""
    if isinstance(env, str):
        settings = {"max_episode_steps": time_limit, "disable_env_checker": True, **arguments}
        with block_run_directory_imports():  # An id may name a module to import.
            if env.startswith(control_suite.ID_PREFIX):
                control_suite.register_environments()
            env = gym.make(env, **settings)
    for wrapper in wrappers:
        if not isinstance(env := wrapper(env), gym.Env):
            raise TypeError(f"an entry of Task.wrappers returned {env!r}, not a gymnasium.Env")
    return env


def repeat_actions(env: gym.Env, action_repeat: int) -> gym.Env:
    """Returns `env`, wrapped so that each step applies its action up to `action_repeat` times."""
    if action_repeat == 1:
        return env
    env = gym.wrappers.TransformAction(env, np.copy, None)  # A step may overwrite its argument.
    env = gym.wrappers.TransformReward(env, convert_reward)  # A reward may have shape [1].
    return gym.wrappers.RepeatAction(env, action_repeat)


def get_environment_name(env: str | gym.Env) -> str:
    """Returns the Gymnasium id of `env`, or its class name if it is not registered."""
    if isinstance(env, str):
        return env
    return env.unwrapped.spec.id if env.unwrapped.spec else type(env.unwrapped).__name__


def is_simulator(env: gym.Env) -> bool:
    """Returns whether `env` is a built-in simulator, whose instances are known to be independent.

    The instances of a user's environment may all control the same hardware.
    """
    module = type(env.unwrapped).__module__
    return module.startswith(_SIMULATOR_MODULES) or control_suite.is_control_suite(env)


def get_time_limit(env: gym.Env) -> int | None:
    """Returns the smallest step limit of `env` and its wrappers, or None if there is none."""
    wrappers = (x for x in _iterate_wrappers(env) if isinstance(x, gym.wrappers.TimeLimit))
    limits = [control_suite.get_step_limit(env), *(x._max_episode_steps for x in wrappers)]
    return min(filter(None, limits), default=None)


def list_wrapper_names(env: gym.Env) -> list[str]:
    """Returns the wrappers' class names, innermost first.

    Omits the wrappers that `gymnasium.make` adds, which change neither observations nor actions.
    """
    classes = [type(x) for x in _iterate_wrappers(env) if not isinstance(x, _ADDED_BY_MAKE)]
    return [f"{cls.__module__}.{cls.__name__}" for cls in reversed(classes)]


def check_no_running_statistics(env: gym.Env) -> None:
    """Raises `UserError` if a wrapper keeps running statistics, as `NormalizeObservation` does.

    They are detected by the attributes of Gymnasium's and Stable-Baselines3's `RunningMeanStd`.
    """
    for wrapper in _iterate_wrappers(env):
        objects = wrapper, *vars(wrapper).values()
        if any({"mean", "var", "count"} <= getattr(x, "__dict__", {}).keys() for x in objects):
            raise UserError(
                f"The wrapper {type(wrapper).__name__} keeps running statistics, which an exported "
                "policy cannot include. Remove the wrapper: the models normalise their inputs."
            )


def _iterate_wrappers(env: gym.Env) -> Iterator[gym.Wrapper]:
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
