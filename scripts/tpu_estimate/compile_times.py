"""Times the compile of one bucket for each TPU, at the ends of the range of shapes. It needs libtpu.

python -m scripts.tpu_estimate.compile_times [--call sample]
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import jax

from scripts.tpu_estimate.programs import CALLS, Program
from tpu_spec.compilation import topology

TOPOLOGIES = {
    "v4": "v4:2x2x1",
    "v5e": "v5e:2x2",
    "v5p": "v5p:2x2x1",
    "v6e": "v6e:2x2",
    "tpu7x": "tpu7x:2x2x1",
}
SHAPES = ((1, 32_000), (256, 32_000), (1, 262_144), (256, 262_144))  # batch, vocabulary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--call", choices=CALLS, default="sample", help="sample, or verify with this method")
    parser.add_argument("--chips", nargs="+", choices=TOPOLOGIES, default=list(TOPOLOGIES))
    flags = parser.parse_args()
    print("CPU seconds, from tracing to the executable, by batch x vocabulary")
    print(" " * 6, *(f"{f'{batch} x {vocab_size:,}':>14}" for batch, vocab_size in SHAPES))
    for chip in flags.chips:
        seconds = [cpu_seconds(chip, Program(flags.call, *shape)) for shape in SHAPES]
        print(f"{chip:<6}", *(f"{value:14.1f}" for value in seconds), flush=True)


def compile_for(chip: str, function: Callable[..., Any], shapes: Any) -> jax.stages.Compiled:
    with topology.compiling_for(topology.describe_chips(TOPOLOGIES[chip])[0]) as sharding:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)
        return jax.jit(function).lower(*shapes).compile()


def cpu_seconds(chip: str, program: Program) -> float:
    jax.clear_caches()
    start = time.process_time()
    compile_for(chip, program, [program.shapes()])
    return time.process_time() - start


if __name__ == "__main__":
    main()
