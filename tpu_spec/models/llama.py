"""The Llama family: Llama 2 and 3, SmolLM2, Mistral, Qwen2 and dense Qwen3."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from tpu_spec.models.attention import PagedAttention
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.interface import ExtraInput, Model, ModelOutput, PagedBatch
from tpu_spec.models.layers import attention_for, lm_head_of, run_block
from tpu_spec.models.linear import rms_norm
from tpu_spec.models.weights import LlamaWeights


def build_llama(
    config: LlamaConfig,
    weights: LlamaWeights,
    *,
    platform: str,
    mesh: jax.sharding.Mesh | None = None,
    aux_layers: tuple[int, ...] = (),
) -> Model:
    """Returns the model. Its `ModelOutput.aux` holds the inputs of `aux_layers`."""
    if not all(0 <= layer <= len(config.windows) for layer in aux_layers):
        raise ValueError(f"{aux_layers=} does not fit a model of {len(config.windows)} layers.")
    dtype = weights.final_norm.dtype
    attention = attention_for(config, dtype, platform, mesh)
    return Model(
        params=weights,
        forward=functools.partial(_forward, config=config, attention=attention, aux_layers=aux_layers),
        logits=_logits,
        cache_shape=lambda num_blocks, block_size: (
            [attention.cache_shape(num_blocks, block_size)] * len(config.windows)
        ),
        vocab_size=config.vocab_size,
        context_length=config.rope.context_length,
        extra_inputs={"prompt_embeds": jax.ShapeDtypeStruct((config.hidden_size,), dtype)},
        mesh=mesh,
        supports_prefix_caching=True,
    )


def _forward(
    weights: LlamaWeights,
    caches: list[Any],
    token_ids: jax.Array,  # i32[B, Q]
    batch: PagedBatch,
    *,
    config: LlamaConfig,
    attention: PagedAttention,
    aux_layers: tuple[int, ...],
    prompt_embeds: ExtraInput | None = None,
) -> tuple[ModelOutput, list[Any]]:
    hidden = jnp.take(weights.embedding, token_ids, axis=0, mode="clip").astype(weights.final_norm.dtype)
    if prompt_embeds is not None:
        hidden = jnp.where(prompt_embeds.is_given[:, None, None], prompt_embeds.values, hidden)
    rotation = config.rope.rotation(batch.positions)
    new_caches, states = [], [hidden]
    for block, cache, window in zip(weights.blocks, caches, config.windows, strict=True):
        hidden, cache = run_block(
            block, hidden, None, cache, batch, rotation, config=config, attention=attention, window=window
        )
        new_caches.append(cache)
        states.append(hidden)
    aux = tuple(states[layer] for layer in aux_layers)
    return ModelOutput(rms_norm(hidden, weights.final_norm, config.norm_eps), aux), new_caches


def _logits(weights: LlamaWeights, hidden: jax.Array) -> jax.Array:  # [N, H] -> [N, >=V]
    return lm_head_of(weights)(hidden)
