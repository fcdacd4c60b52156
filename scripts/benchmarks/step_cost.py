"""Times a plain step and a fused EAGLE-3 step at Llama-3.1-8B's shapes, against one read of the weights.

The weights are random, so drafts are all but never accepted and every step does its full work.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_spec import EagleSpeculator, Engine, SamplingParams
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.head_checkpoint import draft_index
from tpu_spec.models.layers import Linear
from tpu_spec.models.llama import build_llama
from tpu_spec.models.weights import LlamaWeights, WeightReader, read_llama
from tpu_spec.training.new_head import head_config_for, initial_weights

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}
DRAFT_VOCAB_SIZE, PROMPT_TOKENS, TIMED_STEPS = 32_000, 512, 128


def random_weights(config: LlamaConfig, platform: str) -> LlamaWeights:
    shapes, structure = jax.tree.flatten(read_llama(WeightReader(None, jnp.bfloat16, platform), config))

    @functools.partial(jax.jit, static_argnums=(1, 2))
    def draw(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return (
            jnp.ones(shape, dtype)
            if len(shape) == 1
            else 0.02 * jax.random.normal(jax.random.key(seed), shape, dtype)
        )

    return structure.unflatten(draw(seed, x.shape, x.dtype) for seed, x in enumerate(shapes))


def random_head(config: LlamaConfig, target: LlamaWeights, platform: str) -> EagleSpeculator:
    head_config = head_config_for(config)
    weights = jax.tree.map(
        lambda x: x.astype(jnp.bfloat16), initial_weights(head_config, target, jax.random.key(0))
    )
    weights = weights._replace(
        embedding=target.embedding,
        lm_head=Linear(target.embedding[:DRAFT_VOCAB_SIZE].T.astype(jnp.bfloat16)),
        draft_index=jnp.asarray(
            draft_index(np.arange(DRAFT_VOCAB_SIZE) * 4, config.vocab_size, DRAFT_VOCAB_SIZE)
        ),
    )
    return EagleSpeculator(head_config, weights, platform=platform)


def median_seconds(run: Callable[[], Any]) -> float:
    times = []
    for _ in range(4):
        started = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def read_seconds(num_bytes: int) -> float:
    """One large array is read at the device's full bandwidth, which many small ones are not."""
    array, read = jax.random.bits(jax.random.key(0), (1 << 14, 1 << 16)), jax.jit(lambda x: x.max(axis=1))
    return median_seconds(lambda: [read(array) for _ in range(16)]) / 16 * num_bytes / array.nbytes


def step_seconds(engine: Engine, batch: int) -> float:
    """Two runs differ only in their number of steps, so their difference holds no prefill."""
    prompts = np.random.default_rng(0).integers(0, engine.vocab_size, (batch, PROMPT_TOKENS)).tolist()
    steps = []

    def run(max_tokens: int) -> None:
        params = [
            SamplingParams(temperature=0.8, top_k=50, top_p=0.95, seed=seed, max_tokens=max_tokens)
            for seed in range(batch)
        ]
        steps.append(max(output.num_target_steps for output in engine.generate(prompts, params)))

    short, long = (median_seconds(functools.partial(run, count)) for count in (9, 9 + TIMED_STEPS))
    return (long - short) / (steps[-1] - steps[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", nargs="+", type=int, default=[1, 8])
    arguments, platform, config = parser.parse_args(), jax.default_backend(), LlamaConfig.from_dict(LLAMA_8B)
    weights = random_weights(config, platform)
    head = random_head(config, weights, platform)
    one_read = read_seconds(sum(x.nbytes for x in jax.tree.leaves((weights.blocks, weights.lm_head))))
    print(
        f"{jax.devices()[0].device_kind}: one read of the weights takes {one_read * 1e3:.2f} ms", flush=True
    )
    for batch in arguments.batch_size:
        options = {
            "max_num_seqs": batch,
            "min_batch_bucket": batch,
            "max_model_len": 1024,
            "prefill_chunk_size": PROMPT_TOKENS,
        }
        plain = step_seconds(Engine(build_llama(config, weights, platform=platform), **options), batch)
        print(f"batch {batch}: plain step {plain * 1e3:.2f} ms, {plain / one_read:.2f}x one read", flush=True)
        target = build_llama(config, weights, platform=platform, aux_layers=head.aux_layers)
        fused = step_seconds(Engine(target, proposer=head, num_speculative_tokens=3, **options), batch)
        print(
            f"batch {batch}: EAGLE-3 step, K = 3, {fused * 1e3:.2f} ms, {fused / plain:.2f}x a plain step",
            flush=True,
        )


if __name__ == "__main__":
    main()
