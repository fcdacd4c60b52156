"""Times a plain step and a fused step of an 8B model, against one read of the weights.

EAGLE-3 runs at Llama-3.1-8B's shapes, and DSpark at Qwen3-8B's.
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
from tpu_spec.models.linear import Linear
from tpu_spec.models.llama import build_llama
from tpu_spec.models.weights import LlamaWeights, WeightReader, read_llama
from tpu_spec.proposers import DFlashSpeculator
from tpu_spec.proposers.block.checkpoint import read_dflash
from tpu_spec.proposers.vocabulary import HeadTarget, draft_index
from tpu_spec.training.new_drafters import head_config_for, initial_weights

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
QWEN3_8B = LLAMA_8B | {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "max_position_embeddings": 40_960,
}
# DeepSpec's recipe: five layers, the whole vocabulary, and an embedding and an LM head of its own.
DSPARK = {"architectures": ["Qwen3DSparkModel"], "num_hidden_layers": 5, "block_size": 7, "mask_token_id": 0}
DRAFT_VOCAB_SIZE, PROMPT_TOKENS, TIMED_STEPS = 32_000, 512, 128


def random_weights(config: LlamaConfig, platform: str) -> LlamaWeights:
    return _filled(read_llama(WeightReader(None, jnp.bfloat16, platform), config))


def _filled(weights: Any, first_seed: int = 0) -> Any:
    shapes, structure = jax.tree.flatten(weights)

    @functools.partial(jax.jit, static_argnums=(1, 2))
    def draw(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return (
            jnp.ones(shape, dtype)
            if len(shape) == 1
            else 0.02 * jax.random.normal(jax.random.key(seed), shape, dtype)
        )

    return structure.unflatten(draw(seed, x.shape, x.dtype) for seed, x in enumerate(shapes, first_seed))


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


def random_dspark(settings: dict[str, Any], target: LlamaWeights, platform: str) -> DFlashSpeculator:
    config, shapes = read_dflash(
        WeightReader(None, jnp.bfloat16, platform),
        settings | DSPARK,
        HeadTarget(target.embedding, target.lm_head, settings["vocab_size"], len(target.blocks)),
    )
    return DFlashSpeculator(config, _filled(shapes, first_seed=10_000), platform=platform)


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
    parser.add_argument("--draft", choices=["eagle3", "dspark"], default="eagle3")
    arguments, platform = parser.parse_args(), jax.default_backend()
    is_dspark = arguments.draft == "dspark"
    config = LlamaConfig.from_dict(QWEN3_8B if is_dspark else LLAMA_8B)
    weights = random_weights(config, platform)
    head = random_dspark(QWEN3_8B, weights, platform) if is_dspark else random_head(config, weights, platform)
    name, width = ("DSpark", 7) if is_dspark else ("EAGLE-3", 3)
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
        fused = step_seconds(Engine(target, proposer=head, num_speculative_tokens=width, **options), batch)
        cost = f"{fused * 1e3:.2f} ms, {fused / plain:.2f}x a plain step"
        print(f"batch {batch}: {name} step, K = {width}, {cost}", flush=True)


if __name__ == "__main__":
    main()
