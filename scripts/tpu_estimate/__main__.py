"""Counts one executable's work on a v5e, for each of the benchmark's cases. It needs no TPU and no libtpu.

python -m scripts.tpu_estimate --logits logits.npy --call sample --batch 128 --vocab-size 151936
"""

import argparse
from pathlib import Path

import jax

from scripts.tpu_estimate import replay
from scripts.tpu_estimate.programs import CALLS, Program
from tpu_spec.bench import workloads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--logits", type=Path, help="a .npy file of a model's logits (default: synthetic rows)"
    )
    parser.add_argument("--call", choices=CALLS, default="sample", help="sample, or verify with this method")
    parser.add_argument("--batch", type=positive, default=128, help="requests; verify has 5 rows for each")
    parser.add_argument("--vocab-size", type=positive, default=151_936)
    parser.add_argument("--cases", nargs="+", choices=workloads.CASES, default=list(workloads.CASES))
    parser.add_argument("--top-k", type=positive, help="another k for the case top-k")
    parser.add_argument("--temperature", type=float, help="another temperature for every request")
    parser.add_argument(
        "--processed", type=int, nargs="+", default=[], metavar="N", help="also with N processed logprobs"
    )
    parser.add_argument("--masks", action="store_true", help="with return_sampling_mask=True")
    parser.add_argument("--profile", action="store_true", help="show the lines that take the most bundles")
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")  # on a TPU VM too: nothing here runs on a chip
    try:
        rows = workloads.load_rows(flags.logits) if flags.logits else workloads.synthetic_rows()
    except ValueError as error:
        parser.error(str(error))
    cases = workloads.CASES | ({"top-k": workloads.top_k_case(flags.top_k)} if flags.top_k else {})

    mode = "processed" if flags.processed else "raw"
    program = Program(flags.call, flags.batch, flags.vocab_size, logprobs_mode=mode, gives_masks=flags.masks)
    count = program.counter(rows)
    one_read = 2 * program.num_rows * program.vocab_size / replay.HBM_BYTES_PER_MICROSECOND
    print(f"{program}: one read of the {program.num_rows} rows takes {one_read:.1f} us")
    columns = "".join(f"{f'logprobs={n}':>13}" for n in flags.processed)
    print(f"{'case':<14}{'us':>9}{'reads':>7}{'bundles':>11}{'HBM bytes':>14}{columns}")
    for name in flags.cases:
        case = cases[name]
        if flags.temperature is not None:
            case = case.with_fields(temperature=flags.temperature)
        work = count(case.with_fields(logprobs=None) if flags.processed else case)
        time = work.microseconds
        others = [count(case.with_fields(logprobs=n)) for n in flags.processed]
        figures = f"{time:9.1f}{time / one_read:7.2f}{work.bundles:11,}{work.hbm_bytes:14,}"
        print(f"{name:<14}{figures}", *(f"{x.microseconds / time:11.2f}x" for x in others), flush=True)
        if flags.profile:
            for shown in (work, *others):
                print("   ", *(f"{place} {bundles:,};" for place, bundles in shown.profile().most_common(12)))


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{value} is not positive")
    return value


if __name__ == "__main__":
    main()
