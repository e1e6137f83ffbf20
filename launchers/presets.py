"""Lists the presets that --gin_file accepts by name."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from metrpo_tf import process
from metrpo_tf.config import preset_files


def main() -> None:
    for name in preset_files.list_presets():
        print(f"{name:32}{preset_files.read_summary(name)}")


if __name__ == "__main__":
    process.launch(main)
