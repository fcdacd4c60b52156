"""Answers a prompt, or a file of them."""

import argparse
import dataclasses
import sys
import time
from pathlib import Path
from typing import Any

import jax

from tpu_spec.cli import flags
from tpu_spec.compilation.compile_counter import record_compiles
from tpu_spec.jobs.files import naming
from tpu_spec.jobs.identity import JobIdentity
from tpu_spec.jobs.job import run_job
from tpu_spec.jobs.json_lines import to_json
from tpu_spec.jobs.request import read_request
from tpu_spec.models.checkpoint import read_json, read_text
from tpu_spec.models.settings import Settings
from tpu_spec.runtime.devices import check_same_on_every_host
from tpu_spec.runtime.engine import Engine

_ONLY_IN_JSON = ("logprobs", "logprob_token_ids", "n", "prompt_logprobs", "return_sampling_mask")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add, source = parser.add_argument, parser.add_mutually_exclusive_group(required=True).add_argument
    source("prompt", nargs="?", help="the user's message, or - to read it from standard input")
    source(
        "--input", type=Path, metavar="FILE", help="JSON Lines of requests; sampling flags are their defaults"
    )
    add("--model", required=True, help=flags.MODEL_HELP)
    add(
        "--output", type=Path, metavar="FILE", help="for the results of --input; a rerun adds what is missing"
    )
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add(
        "--chat-template-kwargs",
        **flags.JSON_VALUE,
        help="the template's variables, as in '{\"enable_thinking\": false}'",
    )
    add("--json", action="store_true", help="print one JSON object when done")
    constraint = parser.add_mutually_exclusive_group().add_argument
    constraint("--json-schema", type=Path, metavar="FILE", help="write JSON that follows this schema")
    constraint(
        "--choice", action="append", metavar="TEXT", help="write one of these texts; repeat it for each"
    )
    constraint("--regex", metavar="PATTERN", help="write a text that matches this")
    constraint("--grammar", type=Path, metavar="FILE", help="write a text of this GBNF or Lark grammar")
    flags.add_engine_flags(parser)
    flags.add_sampling_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    fields, options = flags.sampling_fields(arguments), flags.engine_options(arguments)
    if arguments.raw:
        fields["raw"] = True
    if variables := Settings(vars(arguments), "The command").nested("chat_template_kwargs").values:
        fields["chat_template_kwargs"] = variables
    if arguments.json_schema:
        fields["json_schema"] = read_json(arguments.json_schema)
    if arguments.grammar:
        fields["grammar"] = read_text(arguments.grammar)
    fields |= flags.given(arguments, ("choice", "regex"))
    flags.join_hosts(arguments)
    if jax.process_count() > 1 and arguments.tensor_parallel_size != jax.device_count():
        raise ValueError(f"{jax.process_count()} hosts need --tensor-parallel-size {jax.device_count()}.")
    if arguments.input is None:
        _answer_prompt(arguments, fields, options)
        return 0
    output = None if str(arguments.output) == "-" else arguments.output
    job = JobIdentity(defaults=fields, model=arguments.model, engine_options=options)
    # The job reads ahead by the number of slots, which is never meant to fill the queue.
    run_job(job, arguments.input, output, lambda: _load(job.model, options | {"max_queue_len": sys.maxsize}))
    return 0


def _load(model: str, options: dict[str, Any]) -> Engine:
    print(f"Loading {model}", file=sys.stderr)
    return Engine.from_pretrained(model, **options)


def _answer_prompt(arguments: argparse.Namespace, fields: dict[str, Any], options: dict[str, Any]) -> None:
    for name in () if arguments.json else _ONLY_IN_JSON:
        if (value := getattr(arguments, name)) is not None and (name, value) != ("n", 1):
            raise ValueError(f"--{name.replace('_', '-')} shows only in the output of --json. Add that flag.")
    if arguments.output:
        raise ValueError("--output takes the results of --input. For one prompt, redirect standard output.")
    text = sys.stdin.read().removeprefix("\ufeff") if arguments.prompt == "-" else arguments.prompt
    check_same_on_every_host("The prompt or a sampling flag", repr((text, fields)))
    engine = _load(arguments.model, {"max_num_seqs": 1 if fields.get("n", 1) == 1 else 8} | options)
    prompt, params, grammar = read_request(fields | {"prompt": text}, fields, engine)
    # The request is checked here, before the wait for the compiler.
    engine.add_request(0, prompt, params, grammar=grammar)
    engine.precompile(progress=True)

    started = time.perf_counter()
    with record_compiles() as compiles:
        while engine.has_unfinished_requests():
            for update in engine.step():
                if not arguments.json:
                    _show(update.text, end="\n" if update.output else "")
    seconds, output = time.perf_counter() - started, update.output
    assert output is not None, "a request's last update holds its output"

    stats = engine.stats()
    count = stats.num_output_tokens
    if arguments.json:
        figures = {
            "tokens_per_second": count / seconds,
            "tokens_per_target_step": stats.tokens_per_step,
            "num_fallback_rows": stats.num_fallback_rows,
            "compiles_after_warmup": len(compiles),
        }
        _show(to_json(dataclasses.asdict(output) | figures))
    else:
        print(
            f"\n{count} tokens ({output.finish_reason}), {count / seconds:.1f} tokens/s,"
            f" {stats.tokens_per_step:.2f} tokens per target step, {len(compiles)} compiles after warm-up",
            file=sys.stderr,
        )
    if error := next((sample.error for sample in output.outputs if sample.error), None):
        raise ValueError(error)


def _show(text: str, end: str = "\n") -> None:
    with naming(None):
        print(text, end=end, flush=True)
