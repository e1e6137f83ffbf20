"""python -m benchmarks.speed [SECTION...] [--stablehlo DIR] [--results DIR]"""

import argparse
import importlib
import os
from pathlib import Path

from metrpo_tf import process

# Each is a module with a `run_benchmark` function that returns a table.
SECTIONS = "plain_loop", "programs", "collection", "disk", "commands", "scaling"


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("sections", nargs="*", default=SECTIONS, help=", ".join(SECTIONS))
    parser.add_argument("--stablehlo", type=Path, help="only export the compiled programs to DIR")
    parser.add_argument("--results", type=Path, help="also write each table to DIR/SECTION.csv")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"Unknown section {unknown.pop()!r}. Choose from {', '.join(SECTIONS)}.")
    # oneDNN is TensorFlow's default and speeds up the eager baseline. The launchers disable it.
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"
    process.configure_tensorflow_logging()
    if args.stablehlo:
        from .stablehlo import export_programs

        return export_programs(args.stablehlo)
    for section in args.sections:
        table = importlib.import_module(f".{section}", __package__).run_benchmark()
        print(f"\n{section}\n{table.to_string(index=False, float_format='%.3g')}", flush=True)
        if args.results:
            args.results.mkdir(parents=True, exist_ok=True)
            table.to_csv(args.results / f"{section}.csv", index=False, float_format="%.4g")


main()
