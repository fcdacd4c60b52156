"""An untrained EAGLE-3 head or DSpark drafter for a target."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.layers import Block
from tpu_spec.models.linear import Linear
from tpu_spec.models.weights import LlamaWeights
from tpu_spec.proposers.block.config import spread_layer_ids
from tpu_spec.proposers.block.model import DFlashConfig
from tpu_spec.proposers.eagle.config import default_aux_layers
from tpu_spec.proposers.eagle.model import HeadConfig, HeadWeights
from tpu_spec.training.dspark_loss import DSparkWeights

_NUM_SLOTS = 7
_ones = functools.partial(jnp.ones, dtype=jnp.float32)


def head_config_for(target: LlamaConfig) -> HeadConfig:
    """One plain Llama block of the target's sizes."""
    num_layers = len(target.windows)
    plain = dict.fromkeys(("has_qkv_bias", "has_output_bias", "has_mlp_bias", "has_qk_norm"), False)
    return HeadConfig(
        method="eagle3",
        block=dataclasses.replace(target, windows=(None,), **plain),  # type: ignore[arg-type]
        aux_layers=default_aux_layers(num_layers) if num_layers >= 7 else (0, num_layers // 2, num_layers),
    )


def dspark_config_for(target: LlamaConfig, num_layers: int, mask_token_id: int) -> DFlashConfig:
    """Qwen3 blocks of the target's sizes. They read as many of its layers, and at least three."""
    head, depth = head_config_for(target), len(target.windows)
    spread = sorted({layer + 1 for layer in spread_layer_ids(max(num_layers, 3), depth)})
    return DFlashConfig(
        block=dataclasses.replace(head.block, windows=(None,) * num_layers, has_qk_norm=True),
        taps=tuple(spread) if depth >= 7 else head.aux_layers,
        num_slots=_NUM_SLOTS,
        mask_token_id=mask_token_id,
        samples_from_anchor=True,
        is_causal=(False,) * num_layers,
    )


def initial_weights(config: HeadConfig, target: LlamaWeights, key: jax.Array) -> Any:
    shape, keys = config.block, iter(jax.random.split(key, 6))
    width, group = shape.hidden_size, shape.num_heads // shape.num_kv_heads
    # The new token reaches the head only through attention. With equal queries and keys, a row starts out
    # attending to itself.
    key_weight = _matrix(keys, 2 * width, shape.num_kv_heads * shape.head_dim, gain=0.8)
    query_heads = jnp.repeat(key_weight.reshape(2 * width, -1, shape.head_dim), group, axis=1)
    qkv = [query_heads.reshape(2 * width, -1), key_weight, _matrix(keys, *key_weight.shape)]
    return HeadWeights(
        embedding=None,  # type: ignore[arg-type]  # the target's, which does not train
        blocks=(_block(keys, shape, jnp.concatenate(qkv, axis=1), gain=0.5),),
        fc=Linear(_matrix(keys, len(config.aux_layers) * width, width, gain=0.5)),
        state_norm=_ones(width),
        final_norm=target.final_norm.astype(jnp.float32) / 2,
    )


def initial_dspark(
    config: DFlashConfig, target: LlamaWeights, rank: int, draft_vocab_size: int, key: jax.Array
) -> DSparkWeights:
    shape, num_layers = config.block, len(config.is_causal)
    width, qkv_width = shape.hidden_size, (shape.num_heads + 2 * shape.num_kv_heads) * shape.head_dim
    keys = iter(jax.random.split(key, 2 + 4 * num_layers))
    # What the layers add starts at about the size of an embedding, so that it does not drown the anchor.
    added = jnp.sqrt(jnp.mean(target.embedding[: shape.vocab_size].astype(jnp.float32) ** 2) / num_layers)
    return DSparkWeights(
        blocks=tuple(_block(keys, shape, _matrix(keys, width, qkv_width), added) for _ in range(num_layers)),
        fc=Linear(_matrix(keys, len(config.taps) * width, width)),
        context_norm=_ones(width),
        final_norm=target.final_norm.astype(jnp.float32) / 2,
        markov_in=_matrix(keys, rank, shape.vocab_size, rank**0.5).ravel(),
        markov_out=Linear(jnp.zeros((rank, draft_vocab_size), jnp.float32)),
        confidence=jnp.zeros(width + rank, jnp.float32),
        confidence_bias=jnp.zeros(1, jnp.float32),
    )


def _block(keys: Iterator[jax.Array], shape: LlamaConfig, qkv: jax.Array, gain: float | jax.Array) -> Block:
    """`gain` scales what the block adds to its input."""
    width, inner = shape.hidden_size, shape.intermediate_size
    return Block(
        input_norm=_ones(width),
        qkv=Linear(qkv),
        query_norm=_ones(shape.head_dim) if shape.has_qk_norm else None,
        key_norm=_ones(shape.head_dim) if shape.has_qk_norm else None,
        output=Linear(_matrix(keys, shape.num_heads * shape.head_dim, width, gain)),
        mlp_norm=_ones(width),
        gate_and_up=Linear(_matrix(keys, width, 2 * inner)),
        down=Linear(_matrix(keys, inner, width, gain)),
    )


def _matrix(keys: Iterator[jax.Array], rows: int, columns: int, gain: float | jax.Array = 1.0) -> jax.Array:
    return jax.random.normal(next(keys), (rows, columns), jnp.float32) * gain * rows**-0.5
