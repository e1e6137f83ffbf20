"""Shows which rows of a log training would use and which it would exclude, without training.

metrpo inspect --logs=oven.csv --gin_file=oven.gin
"""

import sys
from pathlib import Path

from absl import flags

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from metrpo_tf import process

_LOGS = flags.DEFINE_multi_string(
    "logs", [], "A log file, dataset, directory or glob. Repeatable. Sets Logs.path."
)
_GIN_FILES = flags.DEFINE_multi_string("gin_file", [], "A gin file or preset name. Repeatable.")
_GIN_BINDINGS = flags.DEFINE_multi_string("gin_bindings", [], "A gin binding. Repeatable.")
_ENV = flags.DEFINE_string("env", None, "A Gymnasium environment id. It is never stepped.")
_OUT = flags.DEFINE_string("out", "inspection", "The directory for the plot and the row list.")


def main() -> None:
    from metrpo_tf.analysis.log_inspection import inspect_logs

    inspect_logs(_LOGS.value, _GIN_FILES.value, _GIN_BINDINGS.value, _ENV.value, _OUT.value)


if __name__ == "__main__":
    process.launch(main)
