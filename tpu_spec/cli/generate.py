"""`tpu-spec generate`."""

import argparse
import dataclasses
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

from tpu_spec.cli import flags
from tpu_spec.models.checkpoint import read_json
from tpu_spec.runtime.compile_counter import record_compiles
from tpu_spec.runtime.engine import Engine
from tpu_spec.runtime.grammar import Grammar


def register(commands: Any) -> None:
    parser = commands.add_parser("generate", help="answer a prompt", description="Answers a prompt.")
    parser.add_argument("prompt", help="the user's message, or - to read it from standard input")
    parser.add_argument("--raw", action="store_true", help="continue the prompt, without the chat template")
    parser.add_argument("--json", action="store_true", help="print one JSON object when done")
    parser.add_argument(
        "--json-schema", type=Path, metavar="FILE", help="write JSON that follows this schema"
    )
    flags.add_engine_flags(parser)
    flags.add_sampling_flags(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    params = flags.sampling_params(arguments)
    if params.logprobs is not None and not arguments.json:
        raise ValueError("--logprobs shows only in the output of --json. Add that flag.")
    schema = read_json(arguments.json_schema) if arguments.json_schema else None
    text = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt

    print(f"Loading {arguments.model}", file=sys.stderr)
    engine = Engine.from_pretrained(arguments.model, max_num_seqs=1, **flags.engine_options(arguments))
    is_chat = engine.tokenizer is not None and engine.tokenizer.has_chat_template and not arguments.raw
    prompt = engine.tokenizer.encode_chat(text) if engine.tokenizer and is_chat else text
    # The request is checked here, before the wait for the compiler. It runs when the stream is read.
    updates = engine.stream([prompt], params, grammars=[None if schema is None else _grammar(engine, schema)])
    engine.precompile(progress=True)

    started = time.perf_counter()
    with record_compiles() as compiles:
        for update in updates:
            if not arguments.json:
                print(update.text, end="\n" if update.output else "", flush=True)
    seconds, output = time.perf_counter() - started, update.output
    assert output is not None, "a request's last update holds its output"

    count = len(output.token_ids)
    speed, tokens_per_step = count / seconds, count / max(output.num_target_steps, 1)
    if arguments.json:
        figures = {
            "tokens_per_second": speed,
            "tokens_per_target_step": tokens_per_step,
            "compiles_after_warmup": len(compiles),
        }
        print(json.dumps(_without_infinities(dataclasses.asdict(output)) | figures))
    else:
        print(
            f"\n{count} tokens ({output.finish_reason}), {speed:.1f} tokens/s, {tokens_per_step:.2f}"
            f" tokens per target step, {len(compiles)} compiles after warm-up",
            file=sys.stderr,
        )
    if output.error:
        raise ValueError(output.error)
    return 0


def _grammar(engine: Engine, schema: dict[str, Any]) -> Grammar:
    try:
        from tpu_spec.integrations.llguidance import JsonSchemaGrammar
    except ImportError:
        raise ValueError("--json-schema needs llguidance. Install it with: pip install llguidance") from None
    return JsonSchemaGrammar(engine, schema)


def _without_infinities(value: Any) -> Any:
    """JSON has no -inf, so such a logprob becomes null."""
    if isinstance(value, dict):
        return {key: _without_infinities(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_infinities(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
