"""Prints `settings.md`, from the constructors' signatures and docstrings and from the presets."""

import inspect
import re
from collections.abc import Mapping

import gin

from metrpo_tf.config import parsing
from metrpo_tf.config.preset_files import PRESET_DIRECTORY
from metrpo_tf.config.registry import register_configurables
from metrpo_tf.settings import CLASSES

HEADER = """# Settings

These are all the settings that gin can bind. The columns `paper/` and `fast/` give the value in
that directory's `default.gin`, then each task preset that differs from it. An empty cell means the
default. [Terms](algorithm.md#terms) maps the names of Stable-Baselines3 and mbrl-lib to these.
`make docs` generates this page from the code.
"""
TABLE_HEADER = "\n| setting | default | `paper/` | `fast/` | meaning |\n" + "| --- " * 5 + "|\n"
PresetBindings = Mapping[str, Mapping[str, str]]  # By preset name, then by setting.


def read_presets(family: str) -> PresetBindings:
    presets = {}
    for path in sorted((PRESET_DIRECTORY / family).glob("*.gin")):
        if path.stem != "common":
            gin.clear_config()
            parsing.configure([path])
            presets[path.stem] = parsing.parse_settings(gin.config_str())
    return presets


def format_preset_values(setting: str, default: str, presets: PresetBindings) -> str:
    values = {name: bindings.get(setting, default) for name, bindings in presets.items()}
    base_value = values["default"]
    names_by_value: dict[str, list[str]] = {}
    for name, value in values.items():
        if value != base_value:
            names_by_value.setdefault(value, []).append(name)
    entries = [f"{', '.join(names)}: `{value}`" for value, names in names_by_value.items()]
    return "; ".join(entries if base_value == default else [f"`{base_value}`", *entries])


def format_default(value: object) -> str:
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        return repr(value)
    return "@" + next((name for name, cls in CLASSES.items() if cls is value), value.__name__)


def format_section(class_name: str, cls: type, families: list[PresetBindings]) -> str:
    summary, _, arguments = (inspect.getdoc(cls) or "").partition("Args:")
    meanings = dict(re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", arguments, re.MULTILINE))
    rows = []
    for name, parameter in inspect.signature(vars(cls)["__init__"]).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            default = format_default(parameter.default)
            values = [format_preset_values(f"{class_name}.{name}", default, x) for x in families]
            cells = [f"`{name}`", f"`{default}`", *values, " ".join(meanings[name].split())]
            rows.append(f"| {' | '.join(cells)} |\n")
    table = TABLE_HEADER + "".join(rows) if rows else ""
    return f"\n## {class_name}\n\n{summary.strip()}\n{table}"


def format_page() -> str:
    register_configurables()
    families = [read_presets("paper"), read_presets("fast")]
    return HEADER + "".join(format_section(*item, families) for item in sorted(CLASSES.items()))


if __name__ == "__main__":
    print(format_page(), end="")
