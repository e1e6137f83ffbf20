"""The repository paths that the benchmarks share."""

import sys
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
RESULTS_DIRECTORY = REPOSITORY_ROOT / "benchmarks/results"
FIGURES_DIRECTORY = REPOSITORY_ROOT / "docs/figures"
TRAIN_COMMAND = sys.executable, str(REPOSITORY_ROOT / "launchers/train.py")
SWEEP_COMMAND = sys.executable, str(REPOSITORY_ROOT / "launchers/sweep.py")
