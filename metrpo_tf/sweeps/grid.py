"""Expands a sweep's flags into a grid of gin configurations, and names their directories."""

import itertools
import math
import urllib.parse
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import gin

from metrpo_tf.config import parsing
from metrpo_tf.config.preset_files import DEFAULT_PRESET
from metrpo_tf.errors import UserError

_MAX_RUNS, _MAX_NAME_LENGTH = 10_000, 200
_NO_VARIANT = "none"


class SweepConfiguration(NamedTuple):
    """One point of the grid, which is trained once per seed."""

    name: str  # A relative path that does not depend on the sweep's other configurations.
    gin_config: str
    user_setting_names: list[str]  # The settings that were bound outside a preset.


class _Choice(NamedTuple):
    """One value on an axis of the grid."""

    directory_name: str
    gin_sources: Sequence[str]  # Gin files, or one binding.


def build_configurations(
    presets: Sequence[str],
    gin_files: Sequence[str],
    variants: Sequence[str],
    gin_bindings: Sequence[str],
    vary: Sequence[str],
    overrides: Mapping[str, object],
    seeds: Sequence[int],
) -> list[SweepConfiguration]:
    """Returns the Cartesian product of `presets`, `variants` and the values in `vary`.

    The arguments from `presets` to `overrides` are applied in order, so later ones override
    earlier ones. `overrides` maps setting names to values, of which None is ignored. `seeds` is
    only validated. `run_sweep` documents the other arguments.
    """
    varied_settings = [parsing.parse_alternatives(text) for text in vary]
    bound_names = ["Agent.seed", *(name for name, value in overrides.items() if value is not None)]
    bound_names += [name for name, _ in varied_settings]
    _reject_duplicates(bound_names, "the settings that --seeds, --env, --real_steps and --vary set")
    _reject_duplicates(seeds, "--seeds")
    if not (presets or gin_files):
        gin_files = [DEFAULT_PRESET]
    axes = [_build_file_axis(presets), _build_file_axis(variants)]
    axes += [_build_value_axis(name, values) for name, values in varied_settings]
    if not 0 < (run_count := len(seeds) * math.prod(map(len, axes))) <= _MAX_RUNS:
        raise UserError(f"The sweep has {run_count:,} runs, but must have 1 to {_MAX_RUNS:,}.")

    configurations = []
    for choices in itertools.product(*axes):
        preset, variant, *values = (choice.gin_sources for choice in choices)
        gin.clear_config()
        bindings = [*gin_bindings, *itertools.chain(*values)]
        setting_names = parsing.configure([*preset, *gin_files, *variant], bindings, overrides)
        if not parsing.has_system_binding():
            raise UserError("Task.env is not set. Pass --env, or --presets that set it.")
        name = "/".join(choice.directory_name for choice in choices if choice.directory_name)
        configurations.append(SweepConfiguration(name, gin.config_str(), setting_names))
    return configurations


def _build_file_axis(entries: Sequence[str]) -> list[_Choice]:
    """Returns a choice for each entry: a gin file, several files joined by `+`, or `none`."""
    choices = []
    for entry in entries:
        files = [] if entry == _NO_VARIANT else [file.strip() for file in entry.split("+")]
        path_parts = (Path(file).with_suffix("").parts[-2:] for file in files if Path(file).name)
        name = "+".join("-".join(parts).removeprefix("variants-") for parts in path_parts)
        choices.append(_Choice(name, files))
    return _escape_directory_names(choices) or [_Choice("", [])]


def _build_value_axis(name: str, values: Sequence[str]) -> list[_Choice]:
    """Returns a choice for each value of the setting `name`."""
    deletions = str.maketrans("", "", " '")
    choices = [_Choice(f"{name}={x}".translate(deletions), [f"{name} = {x}"]) for x in values]
    return _escape_directory_names(choices)


def _escape_directory_names(choices: Sequence[_Choice]) -> list[_Choice]:
    """Percent-encodes the directory names, and checks that they are unique and short enough."""
    choices = [_Choice(urllib.parse.quote(name, safe="=,()[]@+"), x) for name, x in choices]
    _reject_duplicates([name or _NO_VARIANT for name, _ in choices], "the run directory names")
    for name, _ in choices:
        if len(name) > _MAX_NAME_LENGTH:
            raise UserError(
                f"The directory name {name[:40]}... exceeds {_MAX_NAME_LENGTH} characters. "
                "Put the value in a gin file, and pass that file in --variants."
            )
    return choices


def _reject_duplicates(items: Sequence[object], source: str) -> None:
    for item, count in Counter(items).items():
        if count > 1:
            raise UserError(f"{item} occurs {count} times in {source}, but must be unique.")
