"""Rollout tokens a second, for `TpuSpecRollout` and for Tunix's own sampler, on the same Tunix Llama.

Each round is timed whole, from the prompts' text to the samples' text. Ours includes taking the trainer's
weights, and freeing its memory afterwards.
"""

import argparse
import dataclasses
import json
import statistics
import time

import jax
import jax.numpy as jnp
import transformers
from tunix import RolloutConfig
from tunix.models.llama3 import model as llama3
from tunix.models.llama3.params import create_model_from_safe_tensors
from tunix.rl.rollout.base_rollout import CacheConfig
from tunix.rl.rollout.vanilla_rollout import VanillaRollout

from tpu_spec.integrations.tunix import TpuSpecRollout
from tpu_spec.models import checkpoint
from tpu_spec.models.config import LlamaConfig

QUESTIONS = [
    "A train covers 180 km in 2.5 hours. How far does it go in 4 hours? Reason step by step.",
    "Explain why the sky is blue, and why sunsets are red.",
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "Tom has 3 boxes of 12 pencils and gives away a quarter. How many are left? Show your work.",
    "Write a short story about a lighthouse keeper.",
    "What are the main causes of inflation?",
    "Plan a three-day trip to Rome for a family.",
    "Describe how a hash table handles collisions.",
]


def load_llama(folder, dtype):
    ours = LlamaConfig.from_dict(settings := checkpoint.read_config(folder))
    config = llama3.ModelConfig(
        num_layers=len(ours.windows),
        vocab_size=ours.vocab_size,
        embed_dim=ours.hidden_size,
        hidden_dim=ours.intermediate_size,
        num_heads=ours.num_heads,
        head_dim=ours.head_dim,
        num_kv_heads=ours.num_kv_heads,
        rope_theta=settings.get("rope_theta", 10_000),
        norm_eps=ours.norm_eps,
        weight_tying=ours.ties_embeddings,
    )
    return create_model_from_safe_tensors(str(folder), config, dtype=jnp.dtype(dtype))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--options", type=json.loads, nargs="+", default=[{}], help="of TpuSpecRollout, as JSON: one run each"
    )
    args = parser.parse_args()

    folder = checkpoint.find_folder(args.model, with_weights=True)
    model, tokenizer = load_llama(folder, args.dtype), transformers.AutoTokenizer.from_pretrained(folder)
    chats = ([{"role": "user", "content": question}] for question in QUESTIONS)
    texts = [tokenizer.apply_chat_template(x, add_generation_prompt=True, tokenize=False) for x in chats]
    prompts = [text for text in texts for _ in range(args.group_size)]
    prompt_length = 16 * (1 + max(len(tokenizer.encode(text)) for text in texts) // 16)
    config = RolloutConfig(
        max_prompt_length=prompt_length,
        max_tokens_to_generate=args.max_tokens,
        kv_cache_size=prompt_length + args.max_tokens,  # the least that Tunix's sampler takes, and reads
        top_p=0.95,
    )
    cache = CacheConfig(
        config.kv_cache_size, model.config.num_layers, model.config.num_kv_heads, model.config.head_dim
    )

    def measure(name, rollout):
        rates, counts = [], []
        for seed in range(1 + args.rounds):
            start = time.perf_counter()
            output = rollout.generate(prompts, dataclasses.replace(config, seed=seed))
            counts.append(sum(map(len, output.tokens)))
            rates.append(counts[-1] / (time.perf_counter() - start))
        rates, counts = rates[1:], counts[1:]  # the first round compiles
        rate, spread = statistics.median(rates), f"{min(rates):,.0f} to {max(rates):,.0f}"
        print(f"{name}: {rate:,.0f} tokens a second ({spread}), {statistics.mean(counts):,.0f} a round")
        return rate

    print(f"{jax.devices()[0].device_kind}, {args.dtype}, {len(texts)} prompts x {args.group_size} samples")
    theirs = measure("Tunix's sampler", VanillaRollout(model, tokenizer, cache))
    for options in args.options:
        ours = measure(f"TpuSpecRollout {options}", TpuSpecRollout(model, tokenizer, None, config, **options))
        print(f"Ratio: {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
