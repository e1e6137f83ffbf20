"""Gin-configurable constructors whose arguments are validated against their annotations."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

import gin
from annotated_types import Interval, MaxLen, Predicate
from typing_extensions import get_protocol_members

from metrpo_tf.errors import UserError

_Class = TypeVar("_Class", bound=type)

SETTINGS: dict[str, inspect.Parameter] = {}  # Every `Class.argument` that gin can bind.
CLASSES: dict[str, type] = {}  # Every configurable class, by its name in gin.
MAX_ARRAY_SIZE = 10**9
_MAX_FLOAT = 1e38  # Graphs compute in float32.


class InvalidSetting(UserError):
    """A setting has a value of the wrong type, or out of its range."""


def _check_function(value: object) -> bool:
    if inspect.isclass(value):
        raise ValueError("expected a reference to a function, not to a class")
    return True


Count = Annotated[int, Interval(ge=1, le=10**9)]
Natural = Annotated[int, Interval(ge=0, le=2**32 - 1)]
RowCount = Annotated[int, Interval(ge=1, le=10**7)]
Widths = Annotated[Sequence[Annotated[int, Interval(ge=1, le=2**14)]], MaxLen(100)]
Number = Annotated[float, Interval(gt=-_MAX_FLOAT, lt=_MAX_FLOAT)]
Positive = Annotated[float, Interval(gt=0, lt=_MAX_FLOAT)]
NonNegative = Annotated[float, Interval(ge=0, lt=_MAX_FLOAT)]
Fraction = Annotated[float, Interval(ge=0, le=1)]
Function = Annotated[Callable[..., Any], Predicate(_check_function)]


def implements(protocol: type) -> Predicate:
    """Returns an annotation that requires a class with all the methods of `protocol`."""
    methods = [x for x in get_protocol_members(protocol) if callable(getattr(protocol, x, None))]

    def check_class(value: object) -> bool:
        if missing := sorted(name for name in methods if not hasattr(value, name)):
            raise ValueError(f"a {protocol.__name__} class needs the methods {', '.join(missing)}")
        return True

    return Predicate(check_class)


def check_attributes(setting: str, component: object, protocol: type) -> None:
    """Raises `InvalidSetting` unless the instance `component` has every member of `protocol`.

    `implements` sees only the class, so it cannot check attributes that the constructor sets.
    """
    if missing := sorted(x for x in get_protocol_members(protocol) if not hasattr(component, x)):
        raise InvalidSetting(
            f"{setting} must be a {protocol.__name__}, but {type(component).__name__} does not "
            f"have the attributes {', '.join(missing)}."
        )


def check_size(settings: str, *factors: int) -> None:
    """Raises `InvalidSetting` if the product of `factors` exceeds `MAX_ARRAY_SIZE`.

    Args:
        settings: The names of the settings that determine the size, for the error message.
        factors: The dimensions of an array.
    """
    if (size := math.prod(factors)) > MAX_ARRAY_SIZE:
        raise InvalidSetting(
            f"{settings} require an array of {size:,} elements; the limit is {MAX_ARRAY_SIZE:,}."
        )


def find_violation(setting: str, value: object) -> str | None:
    """Returns why `value` does not satisfy the annotation of `setting`, or None if it does."""
    import pydantic  # Imported lazily, because serving a policy does not need it.

    try:
        _build_validator(setting)(value, strict=True)
    except pydantic.ValidationError as error:
        reasons = (x["msg"].removeprefix("Value error, ") for x in error.errors())
        return ", or ".join(dict.fromkeys(x[0].lower() + x[1:] for x in reasons))
    return None


@functools.cache
def _build_validator(setting: str) -> Callable[..., object]:
    import pydantic

    config = pydantic.ConfigDict(arbitrary_types_allowed=True)
    return pydantic.TypeAdapter(SETTINGS[setting].annotation, config=config).validate_python


def configurable(cls: _Class) -> _Class:
    """Registers a class with gin. Its settings are its constructor's keyword-only arguments."""
    return configurable_as(cls.__name__)(cls)


def configurable_as(name: str) -> Callable[[_Class], _Class]:
    """Like `configurable`, for a class whose name in gin files differs from that in Python."""

    def register_class(cls: _Class) -> _Class:
        def call_base(self: object, *args: object, **kwargs: object) -> None:
            super(cls, self).__init__(*args, **kwargs)  # type: ignore[arg-type]

        # Hide inherited settings. The subclass's defaults would override the base class's bindings.
        call_base.__signature__ = inspect.signature(lambda self, *args: None)  # type: ignore[attr-defined]
        constructor = vars(cls).get("__init__", call_base)
        signature = inspect.signature(constructor)
        parameters = {k: x for k, x in signature.parameters.items() if x.kind is x.KEYWORD_ONLY}
        CLASSES[name] = cls
        SETTINGS.update({f"{name}.{key}": parameter for key, parameter in parameters.items()})

        @functools.wraps(constructor)
        def validate_and_construct(*args: object, **kwargs: object) -> None:
            for key in filter(kwargs.__contains__, parameters):
                if violation := find_violation(f"{name}.{key}", kwargs[key]):
                    raise InvalidSetting(f"{name}.{key} = {kwargs[key]!r} is invalid: {violation}.")
            constructor(*args, **kwargs)

        # Gin reads defaults from the signature, to write them into a run's configuration.
        validate_and_construct.__signature__ = signature  # type: ignore[attr-defined]
        cls.__init__ = validate_and_construct  # type: ignore[misc]
        return gin.configurable(name, allowlist=[*parameters] or None)(cls)

    return register_class
