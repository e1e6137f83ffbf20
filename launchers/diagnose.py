"""Reports and plots the prediction error of a run's models, without stepping the environment.

metrpo diagnose --root_dir=runs/pendulum
"""

import sys
from pathlib import Path

from absl import flags

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from metrpo_tf import process

_ROOT_DIR = flags.DEFINE_string("root_dir", None, "The run directory.", required=True)
_GIN_FILES = flags.DEFINE_multi_string(
    "gin_file",
    [],
    "A gin file for new models to fit to the run's data. Requires --out. Repeatable.",
)
_GIN_BINDINGS = flags.DEFINE_multi_string(
    "gin_bindings",
    [],
    "A gin binding for new models to fit to the run's data. Requires --out. Repeatable.",
)
_OUT = flags.DEFINE_string("out", None, "The output directory. Default: ROOT_DIR/diagnostics.")


def main() -> None:
    from metrpo_tf.analysis.diagnose import diagnose_run

    diagnose_run(_ROOT_DIR.value, _GIN_FILES.value, _GIN_BINDINGS.value, _OUT.value)


if __name__ == "__main__":
    process.launch(main)
