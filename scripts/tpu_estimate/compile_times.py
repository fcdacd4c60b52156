"""Compiles one bucket for each TPU generation, at the ends of the range of shapes, and times it.

python -m scripts.tpu_estimate.compile_times [--call sample]
"""

import argparse
import time

import jax

from scripts.tpu_estimate import schedule
from scripts.tpu_estimate.programs import CALLS, Program

SHAPES = ((1, 32_000), (256, 32_000), (1, 262_144), (256, 262_144))  # batch, vocabulary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--call", choices=CALLS, default="sample", help="sample, or verify with this method")
    parser.add_argument("--chips", nargs="+", choices=schedule.TOPOLOGIES, default=list(schedule.TOPOLOGIES))
    flags = parser.parse_args()
    print("CPU seconds, from tracing to the executable, by batch x vocabulary")
    print(" " * 6, *(f"{f'{batch} x {vocab_size:,}':>14}" for batch, vocab_size in SHAPES))
    for chip in flags.chips:
        seconds = [cpu_seconds(chip, Program(flags.call, *shape)) for shape in SHAPES]
        print(f"{chip:<6}", *(f"{value:14.1f}" for value in seconds), flush=True)


def cpu_seconds(chip: str, program: Program) -> float:
    jax.clear_caches()
    start = time.process_time()
    schedule.compile_for(chip, program, [program.shapes()])
    return time.process_time() - start


if __name__ == "__main__":
    main()
