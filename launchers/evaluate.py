"""Measures the return of a run's last or best policy in the real environment.

metrpo evaluate --root_dir=runs/pendulum
"""

import sys
from pathlib import Path

from absl import flags

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from metrpo_tf import process

_ROOT_DIR = flags.DEFINE_string("root_dir", None, "The run directory.", required=True)
_EPISODES = flags.DEFINE_integer("episodes", 10, "The number of episodes.", 1, 10**5)
_SEED = flags.DEFINE_integer("seed", 0, "The seed of the environment resets.", lower_bound=0)
_WHICH = flags.DEFINE_enum(
    "which",
    "last",
    ["last", "best"],
    "The policy to use: the newest, or the one with the best evaluation.",
)
_VIDEO = flags.DEFINE_string("video", None, "An .mp4 file in which to record the first episode.")


def main() -> None:
    from metrpo_tf.training.evaluation import evaluate

    evaluate(_ROOT_DIR.value, _EPISODES.value, _SEED.value, _WHICH.value, _VIDEO.value)


if __name__ == "__main__":
    process.launch(main)
