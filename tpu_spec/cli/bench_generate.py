"""`tpu-spec bench generate`."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import jax

from tpu_spec.bench import generation, generation_report
from tpu_spec.call import METHODS
from tpu_spec.cli import report_files
from tpu_spec.cli.prompt_file import read_prompts
from tpu_spec.metadata.params import SamplingParams, parse_integer
from tpu_spec.models import checkpoint
from tpu_spec.runtime.loading import DTYPES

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


def register(benchmarks: Any) -> None:
    parser = benchmarks.add_parser(
        "generate",
        help="what speculation gains",
        description="Runs the same requests without speculation, and under each draft, method and K.",
    )
    add = parser.add_argument
    add("--model", required=True, help="a Hugging Face Hub name or a folder")
    add("--draft", nargs="+", default=["ngram"], help="as for generate (default ngram)")
    add("--method", nargs="+", default=["coupled"], choices=METHODS, help="default coupled")
    add(
        "--num-speculative-tokens",
        "-k",
        nargs="+",
        type=int,
        default=[1, 2, 4],
        metavar="K",
        help="default 1 2 4",
    )
    add("--temperature", nargs="+", type=float, default=[0.0], metavar="T", help="default 0")
    add("--top-k", type=int, metavar="K")
    add("--top-p", type=float, metavar="P")
    add("--seed", type=int, help="of the first request; the others count up (default 0)")
    add(
        "--prompts",
        type=Path,
        metavar="FILE",
        help='JSON Lines, each with a "prompt" (default: eight short ones)',
    )
    add("--max-tokens", type=int, default=128, metavar="N", help="per request (default 128)")
    add("--batch-size", type=int, default=1, metavar="N", help="requests at once (default 1)")
    add("--max-model-len", type=int, default=2048, metavar="N", help="default 2048")
    add("--dtype", choices=DTYPES)
    report_files.add_flags(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    _check_before_the_long_run(arguments)
    measurements = list(
        generation.measure(
            arguments.model,
            read_prompts(arguments.prompts) if arguments.prompts else _PROMPTS,
            SamplingParams(
                top_k=arguments.top_k,
                top_p=arguments.top_p,
                seed=arguments.seed,
                max_tokens=arguments.max_tokens,
            ),
            drafts=arguments.draft,
            methods=arguments.method,
            draft_lengths=arguments.num_speculative_tokens,
            temperatures=arguments.temperature,
            options={
                "dtype": arguments.dtype,
                "max_model_len": arguments.max_model_len,
                "max_num_seqs": arguments.batch_size,
                "min_batch_bucket": arguments.batch_size,
            },
        )
    )
    device = jax.devices()[0].device_kind
    title = f"{arguments.model} on {device}, batch {arguments.batch_size}"
    print(title, generation_report.format_table(measurements), sep="\n\n")
    best_k = {
        name: row.num_speculative_tokens for name, row in generation_report.fastest(measurements).items()
    }
    rows = [dataclasses.asdict(row) for row in measurements]
    report_files.write_json(arguments, device=device, measurements=rows, best_k=best_k)
    if arguments.plot:
        generation_report.save_plot(measurements, title, arguments.plot)
    return 0


def _check_before_the_long_run(arguments: argparse.Namespace) -> None:
    report_files.check_writable(arguments)
    for length in arguments.num_speculative_tokens:
        parse_integer("--num-speculative-tokens", length, low=1)
    for temperature in arguments.temperature:
        SamplingParams(temperature=temperature)
    for draft in {*arguments.draft} - {"ngram", "mtp"}:
        checkpoint.find_folder(draft, with_weights=False)
