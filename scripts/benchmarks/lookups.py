"""Tokens per target step of each lookup, a head and the hybrid, and of a second run over the same prompts."""

import argparse
from pathlib import Path

import numpy as np

from tpu_spec import Engine, SamplingParams
from tpu_spec.jobs.json_lines import read_prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help='JSON Lines, each with a "prompt"')
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--head", default="examples/smollm2-135m-eagle3")
    names = ["ngram", "suffix", "head", "hybrid"]
    parser.add_argument("--draft", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    drafts = {"head": arguments.head, "hybrid": ["suffix", arguments.head]}
    for name in arguments.draft:
        engine = Engine.from_pretrained(
            arguments.model,
            draft=drafts.get(name, name),
            num_speculative_tokens=7,
            dtype="bfloat16",
            max_num_seqs=8,
            min_batch_bucket=8,
        )
        chats = [engine.tokenizer.encode_chat(prompt) for prompt in read_prompts(arguments.prompts)]
        for label in (name, f"{name}, second run") if name == "suffix" else (name,):
            outputs = engine.generate(chats, SamplingParams(temperature=0, max_tokens=128))
            tokens, steps = np.array([(len(x.token_ids), x.num_target_steps) for x in outputs]).T
            per_step = tokens.sum() / steps.sum()
            error = np.linalg.norm(tokens - per_step * steps) / steps.sum()
            print(f"{label}: {tokens.sum()} tokens, {per_step:.2f} ± {error:.2f} a step", flush=True)


if __name__ == "__main__":
    main()
