"""`tpu-spec bench sample`."""

import argparse
import functools
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from tpu_spec.bench import jax_timing, sampler_report, sampler_tasks, workloads
from tpu_spec.cli import report_files
from tpu_spec.metadata.layout import MAX_VOCAB_SIZE
from tpu_spec.metadata.params import parse_integer
from tpu_spec.sampler.backends import choice, trials


def register(benchmarks: Any) -> None:
    parser = benchmarks.add_parser(
        "sample",
        help="how fast sample and verify are",
        description="Times them beside one read of the logits, a sorting sampler and the installed peers.",
    )
    add = parser.add_argument
    add("--logits", type=Path, metavar="FILE", help="a model's rows as .npy (default: synthetic rows)")
    add(
        "--vocab-size",
        type=int,
        default=151_936,
        metavar="V",
        help="rows are widened to this (default 151936)",
    )
    add("--batch-size", nargs="+", type=int, default=[1, 16, 64], metavar="B", help="default 1 16 64")
    add(
        "--case",
        nargs="+",
        default=sampler_tasks.CASE_NAMES,
        choices=sampler_tasks.CASE_NAMES,
        help="default all",
    )
    add("--implementation", choices=choice.IMPLEMENTATIONS, help="default: the device's fastest")
    add(
        "--tensor-parallel-size",
        type=int,
        default=1,
        metavar="N",
        help="split the vocabulary over N chips; the rows then keep their ids (default 1)",
    )
    report_files.add_flags(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    report_files.check_writable(arguments)
    vocab_size = parse_integer("--vocab-size", arguments.vocab_size, low=1, high=MAX_VOCAB_SIZE)
    batch_sizes = [parse_integer("--batch-size", size, low=1) for size in arguments.batch_size]
    rows = workloads.load_rows(arguments.logits) if arguments.logits else workloads.synthetic_rows()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX and torch share a GPU here
    num_chips = parse_integer(
        "--tensor-parallel-size", arguments.tensor_parallel_size, low=1, high=jax.local_device_count()
    )
    mesh = jax_timing.mesh_of(num_chips)
    timer = jax_timing if mesh is not None else _timer(arguments.implementation)
    contenders = timer.contenders if mesh is None else functools.partial(jax_timing.contenders, mesh=mesh)

    timings = []
    tasks = sampler_tasks.tasks(rows, arguments.case, batch_sizes, vocab_size, keep_ids=mesh is not None)
    for task in tqdm(tasks, total=len(arguments.case) * len(batch_sizes), disable=None, leave=False):
        times = {}
        for name, seconds_per_call in contenders(task, arguments.implementation).items():
            try:
                times[name] = seconds_per_call() * 1e6
            except Exception as error:  # a peer of another version must not end the run
                if name.startswith(sampler_tasks.OURS):
                    raise
                tqdm.write(f"{name} is left out of {task.case}: {trials.describe(error)}", file=sys.stderr)
        timings.append(sampler_report.Timing(task.case, task.batch_size, times))

    kind = "real" if arguments.logits else "synthetic"
    device = timer.device_name() if mesh is None else f"{num_chips} x {timer.device_name()}"
    title = f"{device}, {vocab_size:,} {kind} bfloat16 logits a row"
    print(f"{title}. Microseconds a call.", sampler_report.format_table(timings), sep="\n\n")
    report_files.write_json(arguments, device=device, timings=[row._asdict() for row in timings])
    if arguments.plot:
        sampler_report.save_plot(timings, title, arguments.plot)
    return 0


def _timer(implementation: str | None) -> Any:
    """The peers on a GPU take torch tensors, so there every sampler is timed through torch."""
    if implementation in (None, "triton") and all(map(importlib.util.find_spec, ("torch", "triton"))):
        import torch

        if torch.cuda.is_available():
            return importlib.import_module("tpu_spec.bench.cuda_timing")
    return jax_timing
