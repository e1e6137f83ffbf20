"""Trains a grid of seeds, presets, variants and values, and prints a table of the results.

Repeating the command resumes the unfinished runs.

metrpo sweep --root_dir=runs/kl --presets=fast/pendulum.gin --seeds=0,1,2 \\
    --vary='TRPO.max_kl = 0.01, 0.05'
"""

import sys
from pathlib import Path

from absl import flags

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from metrpo_tf import process

_ROOT_DIR = flags.DEFINE_string(
    "root_dir", None, "The parent directory of the runs.", required=True
)
_SEEDS = flags.DEFINE_list("seeds", ["0"], "Comma-separated seeds, such as 0,1,2.")
_PRESETS = flags.DEFINE_multi_string(
    "presets",
    [],
    "Comma-separated presets or gin files to compare. A+B applies both files. "
    "Without --gin_file, the default is fast/default.gin.",
)
_VARIANTS = flags.DEFINE_multi_string(
    "variants", [], "Overlays to compare, written like --presets. 'none' is no overlay."
)
_VARY = flags.DEFINE_multi_string(
    "vary", [], "A setting and its values, such as 'Ensemble.members = 1, 5'. Repeatable."
)
_GIN_FILES = flags.DEFINE_multi_string(
    "gin_file", [], "A gin file for every run, applied after the preset. Repeatable."
)
_GIN_BINDINGS = flags.DEFINE_multi_string(
    "gin_bindings", [], "A gin binding for every run. Repeatable."
)
_ENV = flags.DEFINE_string("env", None, "A Gymnasium environment id. Sets Task.env.")
_REAL_STEPS = flags.DEFINE_integer("real_steps", None, "Sets Run.real_steps.", lower_bound=1)
_CORES = flags.DEFINE_integer("cores", 1, "The number of CPU cores per run.", lower_bound=1)
_RUNS_PER_GPU = flags.DEFINE_integer(
    "runs_per_gpu", None, "Maximum runs per GPU; 4 if there is a GPU. 0 uses no GPU.", 0, 1000
)
_PARALLEL = flags.DEFINE_integer("parallel", None, "Maximum concurrent runs.", lower_bound=1)
_RETRIES = flags.DEFINE_integer("retries", 2, "Maximum restarts of a killed run.", lower_bound=0)
_RAY_ADDRESS = flags.DEFINE_string("ray_address", None, "A Ray cluster address, such as auto.")
flags.register_validator(
    _SEEDS, lambda seeds: all(map(str.isdecimal, seeds)), "Seeds must be non-negative integers."
)


def _split_entries(texts: list[str]) -> list[str]:
    return [entry.strip() for text in texts for entry in text.split(",") if entry.strip()]


def main() -> None:
    from metrpo_tf.sweeps.sweep import run_sweep

    table = run_sweep(
        _ROOT_DIR.value,
        presets=_split_entries(_PRESETS.value),
        gin_files=_GIN_FILES.value,
        variants=_split_entries(_VARIANTS.value),
        gin_bindings=_GIN_BINDINGS.value,
        vary=_VARY.value,
        env=_ENV.value,
        real_steps=_REAL_STEPS.value,
        seeds=[int(seed) for seed in _SEEDS.value],
        cores=_CORES.value,
        runs_per_gpu=_RUNS_PER_GPU.value,
        parallel=_PARALLEL.value,
        retries=_RETRIES.value,
        ray_address=_RAY_ADDRESS.value,
    )
    if failed_count := table.failed.sum():
        sys.exit(f"Error: {failed_count:.0f} of the runs failed. Repeat the command to retry them.")


if __name__ == "__main__":
    process.launch(main)
