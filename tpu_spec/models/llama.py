"""The Llama family: Llama 2 and 3, SmolLM2, Mistral, Qwen2 and dense Qwen3."""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from tpu_spec.models import checkpoint
from tpu_spec.models.attention import PagedAttention
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.interface import ExtraInput, Model, ModelOutput, PagedBatch
from tpu_spec.models.layers import Linear, rms_norm, run_block
from tpu_spec.models.weights import LlamaWeights, WeightReader, read_llama

# Jitted so that a block is traced once, not once per layer.
_run_block = jax.jit(run_block, static_argnames=("config", "attention", "window"))


def read_config(folder: Path) -> LlamaConfig:
    return LlamaConfig.from_dict(checkpoint.read_json(folder / "config.json"))


def build_llama(config: LlamaConfig, folder: Path | None, *, dtype: Any, platform: str) -> Model:
    """Returns the model with the weights in `folder`, or without one their shapes, which is enough to compile."""
    attention = PagedAttention(
        num_kv_heads=config.num_kv_heads, head_dim=config.head_dim, dtype=dtype, platform=platform
    )
    return Model(
        params=read_llama(WeightReader(checkpoint.Tensors(folder) if folder else None, dtype), config),
        forward=functools.partial(_forward, config=config, attention=attention),
        logits=_logits,
        cache_shape=lambda num_blocks, block_size: (
            [attention.cache_shape(num_blocks, block_size)] * len(config.windows)
        ),
        vocab_size=config.vocab_size,
        context_length=config.rope.context_length,
        extra_inputs={"prompt_embeds": jax.ShapeDtypeStruct((config.hidden_size,), dtype)},
    )


def _forward(
    weights: LlamaWeights,
    caches: list[jax.Array],
    token_ids: jax.Array,  # i32[B, Q]
    batch: PagedBatch,
    *,
    config: LlamaConfig,
    attention: PagedAttention,
    prompt_embeds: ExtraInput | None = None,
) -> tuple[ModelOutput, list[jax.Array]]:
    hidden = jnp.take(weights.embedding, token_ids, axis=0, mode="clip")
    if prompt_embeds is not None:
        hidden = jnp.where(prompt_embeds.is_given[:, None, None], prompt_embeds.values, hidden)
    rotation = config.rope.rotation(batch.positions)
    new_caches = []
    for block, cache, window in zip(weights.blocks, caches, config.windows, strict=True):
        normed = rms_norm(hidden, block.input_norm, config.norm_eps)
        hidden, cache = _run_block(
            block, hidden, normed, cache, batch, rotation, config=config, attention=attention, window=window
        )
        new_caches.append(cache)
    return ModelOutput(rms_norm(hidden, weights.final_norm, config.norm_eps)), new_caches


def _logits(weights: LlamaWeights, hidden: jax.Array) -> jax.Array:  # [N, H] -> [N, V]
    return Linear(weights.embedding if weights.lm_head is None else weights.lm_head)(hidden)
