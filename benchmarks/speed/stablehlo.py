"""Exports the compiled training programs as StableHLO, for a machine with XLA but no TensorFlow."""

import re
from pathlib import Path

import numpy as np
import tensorflow as tf

from .programs import Program, build_programs

PRESETS = "paper/half_cheetah.gin", "fast/half_cheetah.gin"


def export_program(program: Program, path: Path) -> None:
    """Writes `path.mlir`, and `path.npz` with the inputs `in0`, ... and the outputs `out0`, ...

    The inputs are the arguments, followed by the captured tensors. The StableHLO program also
    returns the updated variables as its last outputs, which `path.npz` omits.
    """
    function, arguments = program.function, program.arguments
    text = function.experimental_get_compiler_ir(*arguments)(stage="stablehlo")
    if match := re.search(r"stablehlo\.(custom_call|infeed|outfeed|send|recv)\b.*", text):
        raise ValueError(f"Program {program.name!r} has a non-portable operation: {match[0][:200]}")
    graph = function.get_concrete_function(*arguments)
    variables = {id(variable.handle): variable for variable in graph.variables}
    captured_inputs = [variables.get(id(x), x) for x in graph.captured_inputs]
    arrays = {f"in{i}": x.numpy() for i, x in enumerate([*arguments, *captured_inputs])}
    # The call updates variables, so the inputs must be read first.
    arrays |= {f"out{i}": x.numpy() for i, x in enumerate(tf.nest.flatten(function(*arguments)))}
    path.with_suffix(".mlir").write_text(text)
    np.savez_compressed(path.with_suffix(".npz"), **arrays)


def export_programs(output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    for preset in PRESETS:
        for program in build_programs(preset, ()):
            path = output_directory / f"{Path(preset).parent}-{program.name.replace(' ', '-')}"
            export_program(program, path)
            print(f"{path}: {program.flop / 1e9:.4g} GFLOP", flush=True)
