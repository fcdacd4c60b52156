"""Times sample and verify beside one read of the logits, a sorting sampler and the installed peers."""

import argparse
import os
from pathlib import Path

import jax
from tqdm import tqdm

from tpu_spec.bench import jax_timing, sampler_report, sampler_tasks, workloads
from tpu_spec.bench.sampler_tasks import CASE_NAMES
from tpu_spec.cli import bench_flags
from tpu_spec.metadata.params import parse_integer
from tpu_spec.sampler.backends import choice


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--logits", type=Path, metavar="FILE", help="a model's rows as .npy (default: synthetic rows)")
    bench_flags.add_sizes(parser, [1, 16, 64], 151_936)
    add("--case", nargs="+", default=CASE_NAMES, choices=CASE_NAMES, help="default all")
    add("--implementation", choices=choice.IMPLEMENTATIONS, help="default: the device's fastest")
    add(
        "--tensor-parallel-size",
        type=int,
        default=1,
        metavar="N",
        help="split the vocabulary over N chips; the rows then keep their ids (default 1)",
    )
    bench_flags.add_files(parser)


def run(arguments: argparse.Namespace) -> int:
    bench_flags.check_writable(arguments)
    batch_sizes, vocab_size = bench_flags.read_sizes(arguments)
    rows = workloads.load_rows(arguments.logits) if arguments.logits else workloads.synthetic_rows()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX and torch share a GPU here
    num_chips = parse_integer(
        "--tensor-parallel-size", arguments.tensor_parallel_size, low=1, high=jax.local_device_count()
    )
    mesh = jax_timing.mesh_of(num_chips)
    tasks = sampler_tasks.tasks(rows, arguments.case, batch_sizes, vocab_size, keep_ids=mesh is not None)
    progress = tqdm(tasks, total=len(arguments.case) * len(batch_sizes), disable=None, leave=False)
    device, timings = sampler_report.measure(progress, arguments.implementation, mesh)

    kind = "real" if arguments.logits else "synthetic"
    title = f"{device}, {vocab_size:,} {kind} bfloat16 logits a row"
    print(f"{title}. Microseconds a call.", sampler_report.format_table(timings), sep="\n\n")
    bench_flags.write_json(arguments, device=device, timings=[row._asdict() for row in timings])
    if arguments.plot:
        sampler_report.save_plot(timings, title, arguments.plot)
    return 0
