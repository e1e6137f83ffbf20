"""Trains a policy with ME-TRPO, or resumes the run in --root_dir.

metrpo train --root_dir=runs/pendulum --gin_file=fast/pendulum.gin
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
    "A gin file or preset name. Repeatable; later files override earlier ones. "
    "A new run defaults to fast/default.gin.",
)
_GIN_BINDINGS = flags.DEFINE_multi_string(
    "gin_bindings", [], "A gin binding, which overrides the files. Repeatable."
)
_ENV = flags.DEFINE_string("env", None, "A Gymnasium environment id. Sets Task.env.")
_LOGS = flags.DEFINE_multi_string(
    "logs", [], "A log file, dataset, directory or glob. Repeatable. Sets Logs.path."
)
_SEED = flags.DEFINE_integer("seed", None, "The random seed. Sets Agent.seed.", lower_bound=0)
_REAL_STEPS = flags.DEFINE_integer(
    "real_steps", None, "The total budget of environment steps. Sets Run.real_steps.", lower_bound=1
)
_START_FROM = flags.DEFINE_string(
    "start_from", None, "A run whose data, models and policy the new run copies."
)


def main() -> None:
    from metrpo_tf.training.command import train

    train(
        _ROOT_DIR.value,
        _GIN_FILES.value or None,
        _GIN_BINDINGS.value,
        env=_ENV.value,
        logs=_LOGS.value,
        seed=_SEED.value,
        real_steps=_REAL_STEPS.value,
        start_from=_START_FROM.value,
        start_time=process.START_TIME,
    )


if __name__ == "__main__":
    process.launch(main)
