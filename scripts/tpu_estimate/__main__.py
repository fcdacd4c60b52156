"""Estimates one executable's time on a TPU, for each of the benchmark's cases. It needs no TPU.

python -m scripts.tpu_estimate --logits logits.npy --call sample --batch 128 --vocab-size 151936
"""

import argparse
import functools
from pathlib import Path

import jax

from scripts.tpu_estimate import decisions, replay, schedule
from scripts.tpu_estimate.programs import CALLS, Program
from tpu_spec.bench import workloads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--logits", type=Path, help="a .npy file of a model's logits (default: synthetic rows)"
    )
    parser.add_argument("--chip", choices=replay.SPEEDS, default="v5e")
    parser.add_argument("--call", choices=CALLS, default="sample", help="sample, or verify with this method")
    parser.add_argument("--batch", type=positive, default=128, help="requests; verify has 5 rows for each")
    parser.add_argument("--vocab-size", type=positive, default=151_936)
    parser.add_argument("--cases", nargs="+", choices=workloads.CASES, default=list(workloads.CASES))
    parser.add_argument("--top-k", type=positive, help="another k for the case top-k")
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")  # on a TPU VM too: nothing here runs on a chip
    try:
        rows = workloads.load_rows(flags.logits) if flags.logits else workloads.synthetic_rows()
    except ValueError as error:
        parser.error(str(error))
    cases = workloads.CASES | ({"top-k": workloads.top_k_case(flags.top_k)} if flags.top_k else {})

    program = Program(flags.call, flags.batch, flags.vocab_size)
    compiled = schedule.schedule_of(flags.chip, program, [program.shapes()])
    record = decisions.recorder(functools.partial(program, implementation="pallas"), [program.shapes()])
    widened = workloads.widen(rows, program.num_rows, program.vocab_size)
    one_read = widened.nbytes / replay.SPEEDS[flags.chip].hbm_bytes
    print(f"{program} on {flags.chip}: one read of the {program.num_rows} rows takes {one_read:.1f} us")
    print(f"{'case':<14}{'us':>9}{'reads':>7}{'no overlap':>12}{'bundles':>11}{'HBM bytes':>14}")

    def report(name: str, cost: replay.Cost) -> None:
        time, serial = cost.microseconds(flags.chip), cost.serial_microseconds(flags.chip)
        figures = (
            f"{time:9.1f}{time / one_read:7.2f}{serial:12.1f}{cost.bundles:11,}{cost.hbm_bytes.total():14,}"
        )
        print(f"{name:<14}{figures}{'  rough: XLA finished some rows' * cost.ran_xla_fallback}", flush=True)

    for name in flags.cases:
        report(name, replay.replay(compiled, record(program.arguments(widened, cases[name]))))
    report("every region", replay.replay(compiled, None))


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{value} is not positive")
    return value


if __name__ == "__main__":
    main()
