"""Runs the same requests without speculation, and under each draft, method and K."""

import argparse
import dataclasses
import itertools
from pathlib import Path

import jax

from tpu_spec.bench import generation, generation_report
from tpu_spec.cli import bench_flags, flags
from tpu_spec.core.call import METHODS
from tpu_spec.jobs.json_lines import PROMPTS_HELP, read_prompts
from tpu_spec.metadata.params import SamplingParams, parse_integer
from tpu_spec.models import checkpoint
from tpu_spec.runtime import devices

_PROMPTS = (
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "A train travels 180 km in 2.5 hours. What is its average speed?",
    "Write a short email that moves a meeting to next week.",
    "What should I see on a weekend in Lisbon?",
    "Tell a story about a lighthouse keeper.",
    "List the steps of baking bread.",
    "Compare electric and petrol cars.",
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help=flags.MODEL_HELP)
    add("--draft", nargs="+", default=["ngram"], help=f"{flags.DRAFT_HELP} (default ngram)")
    add("--method", nargs="+", default=["coupled"], choices=METHODS, help="default coupled")
    add(
        "--num-speculative-tokens",
        "-k",
        nargs="+",
        type=flags.parse_k,
        default=[1, 2, 4],
        metavar="K",
        help="numbers, or auto (default 1 2 4)",
    )
    add("--temperature", nargs="+", type=float, default=[0.0], metavar="T", help="default 0")
    add("--top-k", type=int, metavar="K")
    add("--top-p", type=float, metavar="P")
    add("--seed", type=int, help="of the first request; the others count up (default 0)")
    add("--prompts", type=Path, metavar="FILE", help=f"{PROMPTS_HELP} (default: eight short ones)")
    add("--max-tokens", type=int, default=128, metavar="N", help="per request (default 128)")
    add("--batch-size", type=int, metavar="N", help="requests at once, like --max-num-seqs (default 1)")
    flags.add_other_engine_flags(parser)
    bench_flags.add_files(parser)
    parser.set_defaults(max_model_len=2048)


def run(arguments: argparse.Namespace) -> int:
    sizes = {arguments.batch_size, arguments.max_num_seqs} - {None}
    if len(sizes) > 1:
        raise ValueError("--batch-size and --max-num-seqs mean the same. Give one of them.")
    arguments.batch_size = arguments.max_num_seqs = min(sizes, default=1)
    drafts = [draft for draft in map(flags.parse_draft, arguments.draft) if draft]
    compared = dict.fromkeys(("draft", "method", "num_speculative_tokens"))
    options = flags.engine_options(argparse.Namespace(**vars(arguments) | compared))
    _check_before_the_long_run(arguments, drafts)
    flags.join_hosts(arguments)
    sampling = {name: getattr(arguments, name) for name in ("top_k", "top_p", "seed", "max_tokens")}
    measurements = generation.measure(
        arguments.model,
        read_prompts(arguments.prompts) if arguments.prompts else _PROMPTS,
        SamplingParams(**sampling),
        itertools.product(drafts, arguments.method, arguments.num_speculative_tokens),
        arguments.temperature,
        {"min_batch_bucket": arguments.batch_size} | options,
    )
    if not devices.is_first_host():
        return 0
    device = jax.devices()[0].device_kind
    title = f"{arguments.model} on {device}, batch {arguments.batch_size}"
    print(title, generation_report.format_table(measurements), sep="\n\n")
    best_k = {
        name: row.num_speculative_tokens for name, row in generation_report.fastest(measurements).items()
    }
    rows = [dataclasses.asdict(row) for row in measurements]
    bench_flags.write_json(arguments, device=device, measurements=rows, best_k=best_k)
    if arguments.plot:
        generation_report.save_plot(measurements, title, arguments.plot)
    return 0


def _check_before_the_long_run(arguments: argparse.Namespace, drafts: list[str | list[str]]) -> None:
    bench_flags.check_writable(arguments)
    for length in {*arguments.num_speculative_tokens} - {"auto"}:
        parse_integer("--num-speculative-tokens", length, low=1)
    for temperature in arguments.temperature:
        SamplingParams(temperature=temperature)
    names = {name for draft in drafts for name in ([draft] if isinstance(draft, str) else draft)}
    if arguments.draft_config and (not drafts or "ngram" in drafts):
        raise ValueError("--draft-config applies to every --draft, and ngram and none have no settings.")
    for name in names - {"ngram", "suffix", "mtp"}:
        checkpoint.find_folder(name, with_weights=False)
