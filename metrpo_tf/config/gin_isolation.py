"""Gives a `Learner` a gin configuration that is separate from the host program's.

Gin has no public API to replace its global state. setup.py pins the gin versions that have the
private globals used here.
"""

import collections
import contextlib
from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple

import gin

_Key = tuple[str, str]  # A scope and a selector.
_Bindings = MutableMapping[_Key, dict[str, Any]]  # Each configurable's arguments by name.
_LIBRARY_MODULES = "metrpo_tf.", "gymnasium.wrappers."


class _GinState(NamedTuple):
    """The globals of `gin.config`, which are named `_CONFIG`, `_OPERATIVE_CONFIG` and so on."""

    config: _Bindings
    operative_config: _Bindings
    imports: set[object]
    singletons: MutableMapping[str, object]


class _LayeredBindings(collections.UserDict[_Key, dict[str, Any]]):
    """Bindings whose lookups fall back to `inherited` for user-defined configurables.

    Writes and iteration use only `local`.
    """

    def __init__(self, local: Any, inherited: _Bindings) -> None:
        self.data, self._inherited = local, inherited

    def __contains__(self, key: Any) -> bool:
        return key in self.data or self._is_inherited(key)

    def __getitem__(self, key: _Key) -> dict[str, Any]:
        if not self._is_inherited(key):
            return self.data[key]
        return self._inherited[key] | self.data.get(key, {})

    def _is_inherited(self, key: _Key) -> bool:
        return key in self._inherited and not key[1].startswith(_LIBRARY_MODULES)

    def setdefault(self, key: _Key, default: Any = None) -> Any:
        return self.data.setdefault(key, default)

    def clear(self) -> None:
        self.data.clear()


class _OperativeBindings(collections.UserDict[_Key, dict[str, Any]]):
    """An operative config that records a call in `inherited` if all its bindings are inherited."""

    def __init__(self, local: Any, inherited: _Bindings, bindings: _LayeredBindings) -> None:
        self.data, self._inherited, self._bindings = local, inherited, bindings

    def setdefault(self, key: _Key, default: Any = None) -> Any:
        bound_keys = [x for x in (key, ("", key[1])) if x in self._bindings]
        is_inherited = bound_keys and not any(x in self._bindings.data for x in bound_keys)
        return (self._inherited if is_inherited else self.data).setdefault(key, default)


class IsolatedConfiguration:
    """Isolates the library's settings. The host's bindings of other configurables still apply."""

    def __init__(self) -> None:
        self._state = _GinState({}, {}, set(), {})
        self._host_state, self._is_host_locked = _get_state(), False

    def activate(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which gin binds and records into this configuration."""
        self._host_state, self._is_host_locked = _get_state(), gin.config_is_locked()
        return _use_state(self._state, self._host_state, is_locked=False)

    def suspend(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context that restores the host's configuration, for a user's callback."""
        return _use_state(self._host_state, self._state, self._is_host_locked)


def _get_state() -> _GinState:
    return _GinState._make(getattr(gin.config, f"_{name.upper()}") for name in _GinState._fields)


def _set_state(state: _GinState, is_locked: bool) -> None:
    for name, value in state._asdict().items():
        setattr(gin.config, f"_{name.upper()}", value)
    gin.config._set_config_is_locked(is_locked)


@contextlib.contextmanager
def _use_state(local: _GinState, inherited: _GinState, is_locked: bool) -> Iterator[None]:
    previous_state, was_locked = _get_state(), gin.config_is_locked()
    bindings = _LayeredBindings(local.config, inherited.config)
    operative = _OperativeBindings(local.operative_config, inherited.operative_config, bindings)
    singletons = collections.ChainMap(local.singletons, inherited.singletons)
    _set_state(_GinState(bindings, operative, local.imports, singletons), is_locked)
    try:
        yield
    finally:
        _set_state(previous_state, was_locked)
