"""Exports a run's last or best policy as the next numbered version in --out.

metrpo export --root_dir=runs/pendulum --out=models/pendulum --which=best
"""

import sys
from pathlib import Path

from absl import flags

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from metrpo_tf import process

_ROOT_DIR = flags.DEFINE_string("root_dir", None, "The run directory.", required=True)
_OUT = flags.DEFINE_string("out", None, "The directory of versions.", required=True)
_WHICH = flags.DEFINE_enum(
    "which",
    "last",
    ["last", "best"],
    "The policy to use: the newest, or the one with the best evaluation.",
)
_FORMAT = flags.DEFINE_enum(
    "format", "saved_model", ["saved_model", "litert"], "litert also writes model.tflite."
)


def main() -> None:
    from metrpo_tf.serving.exporter import export_policy

    export_policy(_ROOT_DIR.value, _OUT.value, _WHICH.value, litert=_FORMAT.value == "litert")


if __name__ == "__main__":
    process.launch(main)
