"""Counts the drafts that real vLLM accepts from an EAGLE-3 head, with shared noise or with vLLM's argmax.

    scripts/vllm_on_cpu/run python scripts/benchmarks/vllm_acceptance.py MODEL_FOLDER HEAD_FOLDER PROMPTS

PROMPTS is a JSON Lines file with a "prompt" in each line.
"""

import argparse
import json
import os
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("head")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--num-prompts", type=int, default=8, help="takes the shortest")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--argmax", action="store_true", help="leave vLLM's drafter as it is")
    args = parser.parse_args()
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", SKIP_JAX_PRECOMPILE="1", MIN_TOKEN_BUCKET="32")
    os.environ.update(TPU_SPEC_VLLM="1", VLLM_ON_CPU_MEMORY_MB="48", VLLM_LOGGING_LEVEL="ERROR")
    from vllm import LLM, SamplingParams

    from tpu_spec.integrations.vllm import drafters

    if args.argmax:
        drafters.install = lambda: None
    llm = LLM(
        args.model,
        speculative_config={"method": "eagle3", "model": args.head, "num_speculative_tokens": 3},
        dtype="float32",
        max_model_len=128,
        max_num_seqs=8,
        max_num_batched_tokens=32,
        block_size=16,
        disable_log_stats=False,
    )
    prompts = sorted((json.loads(line)["prompt"] for line in args.prompts.read_text().splitlines()), key=len)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts[: args.num_prompts]]

    def counts() -> list[int]:
        values = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
        return [
            values[f"vllm:spec_decode_num_{name}"] for name in ("drafts", "draft_tokens", "accepted_tokens")
        ]

    for temperature in (0.7, 1.0):
        before = counts()
        llm.chat(chats, SamplingParams(temperature=temperature, max_tokens=args.max_tokens), use_tqdm=False)
        rounds, drafted, accepted = (new - old for new, old in zip(counts(), before, strict=True))
        print(
            f"T = {temperature}: {accepted} of {drafted} accepted, {1 + accepted / rounds:.2f} tokens a step"
        )


if __name__ == "__main__":
    main()
