"""Support for the DeepMind Control Suite, which Shimmy adapts to Gymnasium."""

import importlib
import importlib.util
import logging
import math
import warnings

import gymnasium as gym

from metrpo_tf.errors import UserError

ID_PREFIX = "dm_control/"


def register_environments() -> None:
    """Registers the ids that start with `ID_PREFIX`."""
    if not all(map(importlib.util.find_spec, ["dm_control", "shimmy"])):
        raise UserError(
            f"{ID_PREFIX} environments need the `dm-control` extra: "
            "pip install 'metrpo-tf[dm-control]'"
        )
    with warnings.catch_warnings():
        # The import initialises GLFW, which warns if there is no display. Stepping needs none.
        warnings.filterwarnings("ignore", module="glfw")
        importlib.import_module("shimmy")
    logging.getLogger("absl").addFilter(_is_actionable)


def is_control_suite(env: gym.Env) -> bool:
    """Returns whether `env` is Shimmy's adapter, or wraps it. Imports no optional package."""
    return type(env.unwrapped).__module__ == "shimmy.dm_control_compatibility"


def get_step_limit(env: gym.Env) -> int | None:
    """Returns dm_control's own episode length, for which Shimmy adds no `TimeLimit` wrapper."""
    limit = getattr(env.unwrapped, "_step_limit", math.inf) if is_control_suite(env) else math.inf
    return math.ceil(limit) if limit < math.inf else None


def _is_actionable(record: logging.LogRecord) -> bool:
    """Drops the warning that MuJoCo logs for each instance of dm_control's own cheetah model."""
    return "'settotalmass' is deprecated" not in record.getMessage()
