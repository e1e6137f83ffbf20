"""Presets: the gin files that are distributed with the library."""

from pathlib import Path

# An installed package contains the presets. A source checkout has them in `gin/`.
_PACKAGE_DATA = Path(__file__).parents[1] / "presets"
PRESET_DIRECTORY = _PACKAGE_DATA if _PACKAGE_DATA.is_dir() else _PACKAGE_DATA.parents[1] / "gin"
DEFAULT_PRESET = "fast/default.gin"


def list_presets() -> list[str]:
    """Returns the sorted preset names, such as "fast/default.gin"."""
    paths = PRESET_DIRECTORY.rglob("*.gin")
    return sorted(path.relative_to(PRESET_DIRECTORY).as_posix() for path in paths)


def read_summary(name: str) -> str:
    """Returns the comment on the first line of the preset `name`."""
    text = (PRESET_DIRECTORY / name).read_text(encoding="utf-8")
    return text.partition("\n")[0].removeprefix("# ")
