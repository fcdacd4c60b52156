"""DFlash and DSpark: a few layers that draft a whole block of tokens in one pass.

The block is the anchor, which is the token just sampled, and mask tokens after it. It attends to itself and
to the context: keys and values made from the target's states before the anchor. DSpark then biases each
slot's logits by the draft before it.

The layouts are those of z-lab's `dflash` package and of `speculators`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.dflash_attention import ContextAttention
from tpu_spec.models.interface import PagedBatch
from tpu_spec.models.layers import Block, lm_head_of, run_block
from tpu_spec.models.linear import Linear, rms_norm
from tpu_spec.models.rope import rotate
from tpu_spec.models.target_copies import TargetCopy
from tpu_spec.proposers.interface import check_aux_hidden


@dataclasses.dataclass(frozen=True, kw_only=True)
class DFlashConfig:
    block: LlamaConfig
    # The target's layers whose inputs make the context. None is the state after its final norm.
    taps: tuple[int | None, ...]
    num_slots: int  # a checkpoint's `block_size`
    mask_token_id: int
    samples_from_anchor: bool  # whether the anchor's own slot gives the first draft
    is_causal: tuple[bool, ...]  # for each layer, within the block
    window_from_anchor: bool = False  # see `ContextAttention`
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    target_copies: tuple[TargetCopy, ...] = dataclasses.field(default=(), compare=False, repr=False)

    @property
    def aux_layers(self) -> tuple[int, ...]:
        return tuple(tap for tap in self.taps if tap is not None)

    @property
    def max_drafts(self) -> int:
        return self.num_slots if self.samples_from_anchor else self.num_slots - 1


class DFlashWeights(NamedTuple):
    embedding: jax.Array  # [>=V, H]
    fc: Linear
    context_norm: jax.Array
    blocks: tuple[Block, ...]
    context_kv: tuple[Linear, ...]  # each block's `qkv` without the queries, which the context lacks
    final_norm: jax.Array
    lm_head: Linear | None = None  # to the draft vocabulary; None when it is the embedding
    draft_index: jax.Array | None = None  # i32[V], as in `HeadWeights`
    markov_in: jax.Array | None = None  # [>=V, rank]
    markov_out: Linear | None = None  # to the draft vocabulary


def context_states(
    config: DFlashConfig,
    weights: DFlashWeights,
    last_hidden: jax.Array,  # [B, Q, Ht]
    aux_hidden: Sequence[jax.Array],  # [B, Q, Ht] each
) -> jax.Array:  # [B, Q, H]
    check_aux_hidden("drafter", config.aux_layers, aux_hidden)
    remaining = iter(aux_hidden)
    states = [last_hidden if tap is None else next(remaining) for tap in config.taps]
    joined = jnp.concatenate(states, axis=-1).astype(weights.fc.weight.dtype)
    return rms_norm(weights.fc(joined), weights.context_norm, config.block.norm_eps)


def context_keys_and_values(
    config: DFlashConfig,
    projection: Linear,
    key_norm: jax.Array | None,
    context: jax.Array,  # [B, Q, H]
    positions: jax.Array,  # i32[B, Q]
) -> tuple[jax.Array, jax.Array]:  # [B, Q, KV heads, D] each
    shape = config.block
    keys, values = jnp.split(projection(context).reshape(*positions.shape, -1, shape.head_dim), 2, axis=2)
    return rotate(rms_norm(keys, key_norm, shape.norm_eps), shape.rope.rotation(positions)), values


def run_slots(
    config: DFlashConfig,
    weights: DFlashWeights,
    attention: ContextAttention,
    caches: Sequence[Any],
    anchors: jax.Array,  # i32[B]
    anchor_positions: jax.Array,  # i32[B]; 0 for an idle row, which then reads no context
    block_tables: jax.Array,  # i32[B, P]
) -> jax.Array:  # [B, max_drafts, H]: the LM head's input for each draft
    shape, slots = config.block, jnp.arange(config.num_slots, dtype=jnp.int32)[None]
    token_ids = jnp.where(slots == 0, anchors[:, None], config.mask_token_id)
    hidden = jnp.take(weights.embedding, token_ids, axis=0, mode="clip").astype(weights.final_norm.dtype)
    hidden *= config.embedding_scale
    positions = anchor_positions[:, None] + slots
    batch = PagedBatch(
        positions, jnp.full_like(anchors, config.num_slots), block_tables, jnp.full_like(positions, -1)
    )
    rotation = shape.rope.rotation(positions)
    layers = zip(weights.blocks, caches, shape.windows, config.is_causal, strict=True)
    for block, cache, window, is_causal in layers:
        own = dataclasses.replace(
            attention, is_causal=is_causal, window_from_anchor=config.window_from_anchor
        )
        hidden, _ = run_block(
            block, hidden, None, cache, batch, rotation, config=shape, attention=own, window=window
        )
    return rms_norm(hidden[:, -config.max_drafts :], weights.final_norm, shape.norm_eps)


def slot_logits(config: DFlashConfig, weights: DFlashWeights, hidden: jax.Array) -> jax.Array:
    """Returns f32[..., draft vocabulary] for `hidden` [..., H], before DSpark's bias."""
    logits = lm_head_of(weights)(hidden).astype(jnp.float32) * config.logit_scale
    return logits if config.logit_cap is None else jnp.tanh(logits / config.logit_cap) * config.logit_cap


def add_markov_bias(weights: DFlashWeights, logits: jax.Array, previous: jax.Array) -> jax.Array:
    """`previous` is i32[...], the target id before each of `logits` [..., draft vocabulary]."""
    if weights.markov_in is None or weights.markov_out is None:
        return logits
    embedded = jnp.take(weights.markov_in, previous, axis=0, mode="clip")
    return logits + weights.markov_out(embedded.astype(weights.markov_out.weight.dtype))
