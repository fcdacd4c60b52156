"""Compares `num_speculative_tokens="auto"` with fixed values of K. K = 0 runs without a drafter.

Without --model, the target has Llama-3.1-8B's shapes and random weights, and the drafter is a random EAGLE-3
head, which is useless. Run it from the repository's root: python -m scripts.benchmarks.auto_k
"""

import argparse
import concurrent.futures
import dataclasses
import os
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from scripts.benchmarks.step_cost import LLAMA_8B, random_head, random_weights
from tpu_spec import Engine, SamplingParams
from tpu_spec.cli.flags import parse_draft
from tpu_spec.jobs.json_lines import read_prompts
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.llama import build_llama
from tpu_spec.runtime.loading import Pretrained, load_pretrained

NARROW = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4, "head_dim": 2}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model")
    add("--draft", type=parse_draft, default="suffix", help="with --model")
    add("--prompts", type=Path, help='with --model: JSON Lines, each with a "prompt"')
    add("--narrow", action="store_true", help="shrink the random model, to try this script")
    add("--batch-size", nargs="+", type=int, default=[1, 8])
    add("-k", nargs="+", type=int, default=[0, 1, 2, 4, 7])
    add("--rounds", type=int, default=4, help="batches that each contender runs, in turns")
    add("--max-tokens", type=int, default=128)
    add("--temperature", type=float, default=0)
    arguments = parser.parse_args()
    if bool(arguments.model) != bool(arguments.prompts):
        parser.error("--model and --prompts go together")
    return arguments


def load(arguments: argparse.Namespace) -> tuple[Pretrained, list[list[int]]]:
    if arguments.model:
        loaded = load_pretrained(arguments.model, arguments.draft, None, None)
        chats = map(loaded.tokenizer.encode_chat, read_prompts(arguments.prompts))
        return loaded, [chat for chat in chats if len(chat) <= 256]  # so that decoding takes most of the time
    config = LlamaConfig.from_dict(LLAMA_8B | (NARROW if arguments.narrow else {}))
    platform = jax.default_backend()
    weights = random_weights(config, platform)
    head = random_head(config, weights, platform)
    target = build_llama(config, weights, platform=platform, aux_layers=head.aux_layers)
    prompts = np.random.default_rng(0).integers(0, config.vocab_size, (256, 64)).tolist()
    return Pretrained(target, head, None, ()), prompts


def precompile_together(engines: list[Engine]) -> None:
    """One after another, these programs would take minutes."""
    runners = [engine._runner for engine in engines]
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [
            (runner, name, pool.submit(runner.programs[name].lower().compile))
            for runner in runners
            for name in runner.programs.names
        ]
    for runner, name, job in jobs:
        runner._executables[name] = job.result()
    for engine in engines:
        engine.precompile()
        engine.generate([[0]], SamplingParams(max_tokens=2))


def compare(engines: dict[Any, Engine], batches: list[list[list[int]]], params: SamplingParams) -> None:
    """The contenders take turns, so that a change in the machine's load meets them all."""
    totals = {k: np.zeros(3) for k in engines}
    for prompts in batches:
        requests = [dataclasses.replace(params, seed=seed) for seed in range(len(prompts))]
        for k, engine in engines.items():
            started = time.perf_counter(), time.process_time()
            outputs = engine.generate(prompts, requests)
            seconds = time.perf_counter() - started[0], time.process_time() - started[1]
            assert not any(output.error for output in outputs)
            totals[k] += [sum(len(output.token_ids) for output in outputs), *seconds]
    speeds = {k: total[0] / total[1:] for k, total in totals.items()}
    for k, (by_clock, by_cpu) in speeds.items():
        stats = engines[k].stats()
        print(
            f"  K = {k}: {by_clock:.1f} tokens/s, {by_cpu:.1f} per CPU second,"
            f" {stats.tokens_per_step:.2f} per step, steps by K {stats.num_steps_by_k}"
        )
    by_clock, by_cpu = speeds.pop("auto") / np.max([*speeds.values()], axis=0)
    on_cpu = f", and {by_cpu:.2f}x by CPU time" if jax.default_backend() == "cpu" else ""
    print(f"  auto runs at {by_clock:.2f}x the best fixed K{on_cpu}", flush=True)


def main() -> None:
    arguments = parse_arguments()
    (target, proposer, _, eos_token_ids), prompts = load(arguments)
    contenders = {
        size: {
            k: Engine(
                target,
                proposer=proposer if k else None,
                eos_token_ids=eos_token_ids,
                num_speculative_tokens=k,
                max_num_seqs=size,
                min_batch_bucket=size,
                max_prefill_seqs=1,
                prefill_chunk_size=64,
                max_model_len=256 + arguments.max_tokens,
            )
            for k in (*arguments.k, "auto")
        }
        for size in arguments.batch_size
    }
    precompile_together([engine for engines in contenders.values() for engine in engines.values()])
    params = SamplingParams(temperature=arguments.temperature, max_tokens=arguments.max_tokens)
    for size, engines in contenders.items():
        print(f"{jax.devices()[0].device_kind}, batch {size}:")
        # No prompt comes twice, since the suffix store would know its answer.
        order = np.random.default_rng(0).permutation(len(prompts))[: size * arguments.rounds]
        batches = order[: len(order) // size * size].reshape(-1, size)
        compare(engines, [[prompts[index] for index in batch] for batch in batches], params)


if __name__ == "__main__":
    main()
