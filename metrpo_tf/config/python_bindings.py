"""Converts Python values into gin bindings."""

import ast
import math
import re
from collections.abc import Mapping

import gin
import gymnasium as gym
import numpy as np

from metrpo_tf.settings import SETTINGS, find_violation
from metrpo_tf.tasks import environments


class _OrderPreservingDict(dict[object, object]):
    """A dict that gin serialises in order. Sorted keys would permute a resumed run's actions."""

    def __repr__(self) -> str:
        return repr(dict(self))


class _Infinity(float):
    """An infinity that gin can serialise. Gin cannot parse `inf`, and would omit the binding."""

    def __repr__(self) -> str:
        return "1e999" if self > 0 else "-1e999"


class PythonObject:
    """Wraps a bound value that has no gin syntax.

    Gin deep-copies each value that it injects, and the copy of this wrapper is the original object.
    """

    def __init__(self, value: object) -> None:
        self._value = value

    def __deepcopy__(self, memo: object) -> object:
        return self._value

    def __repr__(self) -> str:
        return f"<{_describe_value(self._value)}>"


def convert_settings(settings: Mapping[str, object]) -> tuple[list[str], dict[str, PythonObject]]:
    """Splits `settings` into gin binding strings, and the values that have no gin syntax.

    A string such as "@Vine" becomes a gin reference.
    """
    bindings, objects = [], {}
    for name, value in settings.items():
        value = _convert_numpy_scalars(value)
        if _is_reference(name, value):
            bindings.append(f"{name} = {value}")
        elif _is_literal(literal := to_gin_literal(value)):
            bindings.append(f"{name} = {literal!r}")
        else:
            objects[name] = PythonObject(value)
    return bindings, objects


def to_gin_literal(value: object) -> object:
    """Returns an equal value that gin serialises without losing infinities or dictionary order."""
    if type(value) is dict:
        return _OrderPreservingDict({key: to_gin_literal(entry) for key, entry in value.items()})
    if type(value) is list or type(value) is tuple:
        return type(value)(map(to_gin_literal, value))
    return _Infinity(value) if type(value) is float and math.isinf(value) else value


def get_bound_objects() -> dict[str, str]:
    """Returns the `repr` of each bound `PythonObject`, by setting name."""
    objects = {}
    for (scope, selector), values in gin.config._CONFIG.items():
        prefix = "/".join(filter(None, [scope, selector.rpartition(".")[2]]))
        for name, value in values.items():
            if isinstance(value, PythonObject):
                objects[f"{prefix}.{name}"] = repr(value)
    return objects


def record_user_bindings() -> None:
    """Adds the bindings of user-defined configurables to gin's operative config.

    Gin records a binding on first use, but a controller first runs after `config.gin` is written.
    """
    for (scope, selector), values in gin.config._CONFIG.items():
        if not selector.startswith(("metrpo_tf.", "gin.")):
            gin.config._OPERATIVE_CONFIG.setdefault((scope, selector), {}).update(values)


def _is_reference(name: str, value: object) -> bool:
    """Returns whether `value` is a gin reference for the setting `name`.

    If the setting also accepts strings, "@timestamp" is a string unless it names a valid function.
    """
    if not (isinstance(value, str) and re.fullmatch(r"@[\w./]+(\(\))?", value)):
        return False
    if name not in SETTINGS or find_violation(name, value):
        return True
    try:
        return not find_violation(name, gin.get_configurable(value[1:]))
    except ValueError:  # No configurable has that name.
        return False


def _convert_numpy_scalars(value: object) -> object:
    """Recursively replaces NumPy scalars with Python scalars, which gin can serialise."""
    if type(value) is dict:
        return {key: _convert_numpy_scalars(entry) for key, entry in value.items()}
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_convert_numpy_scalars, value))
    return value.item() if isinstance(value, np.generic) else value


def _is_literal(value: object) -> bool:
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (SyntaxError, ValueError):
        return False


def _describe_value(value: object) -> str:
    """Returns a description that is the same in every process, so that a resume can compare it."""
    if isinstance(value, dict):
        return ", ".join(f"{key}={_describe_value(entry)}" for key, entry in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_describe_value, value))
    if isinstance(value, gym.Env):
        spec, env_name = value.unwrapped.spec, environments.get_environment_name(value)
        arguments = {k: x for k, x in (spec.kwargs if spec else {}).items() if k != "render_mode"}
        wrappers = [name.rpartition(".")[2] for name in environments.list_wrapper_names(value)]
        return " ".join(filter(None, [env_name, _describe_value(arguments), *wrappers]))
    if isinstance(value, np.ndarray) or _is_literal(value):
        return " ".join(str(value).split())
    return str(getattr(value, "__name__", type(value).__name__))
