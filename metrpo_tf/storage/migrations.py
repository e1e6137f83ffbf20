"""The format version of a run directory, and the migrations from earlier versions.

A migration is applied in memory when a file is read, and never rewrites that file. To change what
is stored, increment `FORMAT`, add the migration here, and add a run to `tests/stored/`.
"""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from metrpo_tf.errors import UserError
from metrpo_tf.settings import SETTINGS

FORMAT = 2
# Components that a checkpoint may omit. In format 1, a control loop without logs had no safe start.
# A newly built one applies no penalties, so it is equivalent.
OPTIONAL_COMPONENTS = ("safe_start",)
# Settings that a manifest may omit, and the values that such a run had in effect.
_IMPLICIT_SETTINGS = {"Task.action_repeat": "1"}

# For each format, regular expressions for the checkpoint keys that it renamed, and the new keys.
_RENAMED_KEYS = {
    2: {
        r"/heard$": "/column_mask",
        r"^estimator/ends$": "estimator/final_states",
        r"^estimator/going$": "estimator/continuation_mask",
        r"^safe_start/dither_share$": "safe_start/dither_fraction",
        r"^safe_start/known$": "safe_start/state_bounds",
        r"^safe_start/unit$": "safe_start/reward_scale",
        r"^trials/deployed_return$": "deployment/reference_return",
        r"^trials/nominee$": "deployment/candidate",
        r"^trials/waiting$": "deployment/is_pending",
    },
}


class UnsupportedFormat(UserError):
    """A newer release wrote the run."""


def check_format(stored_format: int, path: Path) -> None:
    """Raises `UnsupportedFormat`, naming `path`, if `stored_format` is newer than `FORMAT`."""
    if stored_format > FORMAT:
        raise UnsupportedFormat(
            f"{path} has format {stored_format}, but this version of metrpo-tf reads only formats "
            f"up to {FORMAT}. Upgrade metrpo-tf."
        )


def upgrade_checkpoint(arrays: Mapping[str, np.ndarray], path: Path) -> dict[str, np.ndarray]:
    """Returns the arrays of the checkpoint at `path` under the keys of the current format.

    Each checkpoint records its format, because a resumed run may have checkpoints of several.
    """
    upgraded = dict(arrays)
    check_format(stored_format := int(upgraded.pop("format", 1)), path)
    for next_format in range(stored_format + 1, FORMAT + 1):
        for pattern, replacement in _RENAMED_KEYS.get(next_format, {}).items():
            upgraded = {re.sub(pattern, replacement, key): x for key, x in upgraded.items()}
    return upgraded


def upgrade_settings(
    stored: Mapping[str, str], stored_format: int, current: Mapping[str, str]
) -> dict[str, str]:
    """Returns a manifest's `stored` settings in a form that can be compared with `current`.

    Format 1 recorded a value that contained infinity as a Python object (`<name>`), and omitted
    Python objects that were bound to user-defined configurables. Those take the current value.
    """
    upgraded = {name: x for name, x in _IMPLICIT_SETTINGS.items() if name in current} | {**stored}
    for name, value in current.items() if stored_format < 2 else ():
        was_omitted = name not in stored and name not in SETTINGS
        was_object = was_omitted or stored.get(name, "").startswith("<")
        if (re.search(r"\binf\b", value) and was_object) or (value.startswith("<") and was_omitted):
            upgraded[name] = value
    return upgraded
