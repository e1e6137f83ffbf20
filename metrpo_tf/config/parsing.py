"""Parses gin files, presets and bindings."""

import contextlib
import difflib
import importlib.metadata
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gin
from gin import config_parser

import metrpo_tf
from metrpo_tf.config.ineffective_settings import describe_ineffective
from metrpo_tf.config.preset_files import PRESET_DIRECTORY, list_presets
from metrpo_tf.config.python_bindings import to_gin_literal
from metrpo_tf.config.registry import register_configurables
from metrpo_tf.config.synonyms import suggest_setting
from metrpo_tf.errors import UserError, describe_exception
from metrpo_tf.import_guard import block_run_directory_imports
from metrpo_tf.settings import SETTINGS

_SYNTAX_HINT = "Separate values with commas, quote strings, and prefix a class or function with @."
_MAX_FILE_BYTES = 10**6
_SAFETY_LIMITS = {"Collector.max_noise", "Columns.valid_ranges"}
_DEPENDENCIES = "tensorflow tensorflow-probability keras gymnasium mujoco numpy gin-config"


class ConfigSources(NamedTuple):
    """The arguments of `configure`."""

    files: Sequence[str]
    bindings: Sequence[str]
    overrides: Mapping[str, Any]


def configure(
    files: Sequence[str | Path],
    bindings: Sequence[str] = (),
    overrides: Mapping[str, object] | None = None,
) -> list[str]:
    """Applies `files`, `bindings` and `overrides` to gin, in that order. Later values win.

    Args:
        files: Paths of gin files, or preset names.
        bindings: Statements in gin's syntax.
        overrides: Python values by setting name, such as those of flags. None values are skipped.

    Returns:
        The names of the settings that were bound outside presets.
    """
    register_configurables()
    names = [name for file in files for name in _apply_file(str(file), ())]
    for binding in bindings:
        names += _apply_text(binding.strip(), "--gin_bindings", ())
    for name, value in (overrides or {}).items():
        if value is not None:
            _bind_value(name, name, value, "settings")
            names.append(name)
    parse_settings(gin.config_str())  # Raises if a macro is undefined or circular.
    return names


def configure_over_base(base_file: Path, sources: ConfigSources) -> list[str]:
    """Applies `sources` on top of `base_file`, a run's `config.gin`. Returns as `configure` does.

    If `sources` has gin files and binds `Task.env` or `Columns.actions`, it is a complete
    configuration: `base_file` is ignored, and omitted settings take their defaults. Only the safety
    limits keep their stored values, so that forgetting a flag cannot remove one.
    """
    if sources.files:
        names = configure(*sources)
        if has_system_binding():
            with _wrap_config_errors(str(base_file)):
                stored_values = _parse_values(base_file.read_text("utf-8-sig"), skip_unknown=True)
            for name in _SAFETY_LIMITS - _parse_values(gin.config_str()).keys():
                if stored_values.get(name) is not None:
                    _bind_value(name, name, stored_values[name], str(base_file))
            return names
    configure([base_file])
    return configure(*sources)


def has_system_binding() -> bool:
    """Returns whether `Task.env` or `Columns.actions` defines the system to control."""
    return bool(gin.get_bindings("Task").get("env") or gin.get_bindings("Columns").get("actions"))


def parse_alternatives(text: str) -> tuple[str, list[str]]:
    """Parses `Class.setting = a, b` or `= [a, b]` into the name and the gin text of each value."""
    register_configurables()
    name, _, value_list = (part.strip() for part in text.partition("="))
    if not (name and value_list):
        raise UserError(f"--vary={text!r} must be a setting and its values: 'TRPO.max_kl = 1, 2'.")
    try:
        binding, *_ = _parse_bindings(f"{name} = [{value_list}]")
    except (SyntaxError, ValueError, tokenize.TokenError) as error:
        reason = str(error).splitlines()[0] if isinstance(error, ValueError) else _SYNTAX_HINT
        raise UserError(f"Cannot parse --vary={text!r}. {reason}") from error
    values = binding.value
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    if not values:
        raise UserError(f"--vary={text!r} has no value for {name}.")
    return _get_name(binding), [repr(to_gin_literal(value)) for value in values]


def describe_unused_settings(
    names: Sequence[str], ineffective: Mapping[str, str] | None = None
) -> list[str]:
    """Returns a warning for each of `names` that no configurable has read, or that has no effect.

    Args:
        names: The settings that the user bound.
        ineffective: The result of `find_ineffective_settings`.
    """
    used_names = {*map(_get_name, _parse_bindings(gin.operative_config_str()))}
    warnings = [
        f"{name} is set, but this run does not use it."
        + ("" if name in SETTINGS else suggest_setting(name))
        for name in map(_get_name, _parse_bindings(gin.config_str()))
        if name in names and name not in used_names
    ]
    return warnings + describe_ineffective(names, ineffective or {})


def parse_settings(text: str) -> dict[str, str]:
    """Returns the `repr` of each setting's value in gin's config `text`, with macros expanded."""
    return {name: repr(value) for name, value in _parse_values(text).items()}


def _parse_values(text: str, skip_unknown: bool = False) -> dict[str, object]:
    bindings = _parse_bindings(text, skip_unknown)
    macros = {_get_name(binding): binding.value for binding in bindings if not binding.arg_name}

    def expand_macros(value: Any, macro_stack: tuple[str, ...] = ()) -> object:
        if isinstance(value, list | tuple):
            return tuple(expand_macros(entry, macro_stack) for entry in value)
        if isinstance(value, dict):
            return {key: expand_macros(entry, macro_stack) for key, entry in value.items()}
        if not (_is_call(value) and value.configurable.selector == "gin.macro"):
            return value
        if (name := "/".join(value.scopes)) not in macros:
            raise UserError(f"The macro %{name} is used but not defined.")
        if name in macro_stack:
            raise UserError(f"The macro %{name} has a circular definition.")
        return expand_macros(macros[name], (*macro_stack, name))

    return {_get_name(x): expand_macros(x.value) for x in bindings if x.arg_name}


def format_operative_config() -> str:
    """Returns gin's operative config, after a header comment with the package versions."""
    versions = {"metrpo-tf": metrpo_tf.__version__}
    versions |= {name: importlib.metadata.version(name) for name in _DEPENDENCIES.split()}
    header = "".join(f"# {name} {version}\n" for name, version in versions.items())
    return f"{header}\n{gin.operative_config_str()}"


def _apply_file(name: str, include_stack: tuple[Path, ...]) -> list[str]:
    """Applies the file or preset `name`. Returns the setting names bound outside presets.

    `include_stack` lists the files whose `include` statements led here, outermost first. A relative
    `name` is resolved against the innermost one's directory, or else the working directory.
    """
    base_directory = include_stack[-1].parent if include_stack else Path()
    if not (path := base_directory / Path(name).expanduser()).is_file():
        path = PRESET_DIRECTORY / name
    if not path.is_file():
        presets = list_presets()
        matches = difflib.get_close_matches(name, presets, 1)
        hint = f"Did you mean {matches[0]}?" if matches else f"Presets: {', '.join(presets)}."
        raise UserError(f"No gin file or preset named {name} was found. {hint}")
    if any(map(path.samefile, include_stack)):
        raise UserError(f"Circular include: {path} includes itself through {include_stack[-1]}.")
    if (size := path.stat().st_size) > _MAX_FILE_BYTES:
        raise UserError(f"{path} has {size:,} bytes; a gin file's limit is {_MAX_FILE_BYTES:,}.")
    with _wrap_config_errors(str(path)):
        text = path.read_text(encoding="utf-8-sig")
    names = _apply_text(text, str(path), (*include_stack, path))
    return [] if path.is_relative_to(PRESET_DIRECTORY) else names


def _apply_text(text: str, source: str, include_stack: tuple[Path, ...]) -> list[str]:
    """Applies statements one by one, since gin's `include` is not relative to the including file.

    Returns the setting names bound outside presets. `source` identifies `text` in error messages.
    """
    names = []
    with _wrap_config_errors(source):
        for statement in config_parser.ConfigParser(text, gin.config.ParserDelegate()):
            if isinstance(statement, config_parser.IncludeStatement):
                names += _apply_file(statement.filename, include_stack)
            elif isinstance(statement, config_parser.ImportStatement):
                with block_run_directory_imports():
                    gin.parse_config(statement.format())
            elif isinstance(statement, config_parser.BindingStatement):
                _apply_binding(statement, f"{source}, line {statement.location.line_num}")
                names.append(_get_name(statement))
    return names


def _apply_binding(binding: config_parser.BindingStatement, location: str) -> None:
    name, value = _get_name(binding), binding.value
    if _is_call(value) and value.configurable.module.startswith("metrpo_tf."):
        raise UserError(f"{location}: {name} must be @{value.selector}, without parentheses.")
    _bind_value(name if binding.arg_name else (name, "gin.macro", "value"), name, value, location)


def _bind_value(key: str | tuple[str, ...], name: str, value: object, location: str) -> None:
    try:
        gin.bind_parameter(key, to_gin_literal(value))
    except (ValueError, KeyError) as error:
        if "Ambiguous" in str(error):
            raise UserError(f"{location}: rename your configurable. {error.args[0]}") from error
        raise UserError(f"{location}: unknown setting {name}.{suggest_setting(name)}") from error


def _is_call(value: object) -> bool:
    """Returns whether `value` is a reference that gin evaluates: `@name()` or `%macro`."""
    return isinstance(value, gin.config.ConfigurableReference) and value.evaluate


def _parse_bindings(text: str, skip_unknown: bool = False) -> list[config_parser.BindingStatement]:
    statements = config_parser.ConfigParser(text, gin.config.ParserDelegate(skip_unknown))
    return [x for x in statements if isinstance(x, config_parser.BindingStatement)]


def _get_name(binding: config_parser.BindingStatement) -> str:
    """Returns the binding's left-hand side: `scope/Class.argument`, or a macro's name."""
    scoped_selector = "/".join(filter(None, [binding.scope, binding.selector]))
    return ".".join(filter(None, [scoped_selector, binding.arg_name]))


@contextlib.contextmanager
def _wrap_config_errors(source: str) -> Iterator[None]:
    """Converts any exception into a `UserError` that names `source`."""
    try:
        yield
    except UserError:
        raise
    except SyntaxError as error:
        line = (error.text or "").strip()
        raise UserError(f"{source}, line {error.lineno}: {error.msg}\n    {line}") from error
    except Exception as error:  # A gin file may import any module, which may raise any exception.
        raise UserError(f"{source}: {describe_exception(error)}") from error
