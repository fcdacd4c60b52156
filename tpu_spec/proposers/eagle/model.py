"""A draft head: a block or two that continue from the target's states.

Row t takes the target's state at t and the token at t + 1, and predicts the token at t + 2. EAGLE, EAGLE-3
and MTP differ only in what goes into the blocks and what comes out.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tpu_spec.models.attention import PagedAttention
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.interface import PagedBatch
from tpu_spec.models.layers import Block, lm_head_of, run_block
from tpu_spec.models.linear import Linear, rms_norm
from tpu_spec.models.parallel import as_whole_rows
from tpu_spec.models.target_copies import TargetCopy
from tpu_spec.proposers.interface import check_aux_hidden
from tpu_spec.proposers.vocabulary import in_target_ids


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadConfig:
    method: str  # "eagle", "eagle3" or "mtp"
    block: LlamaConfig
    # The target's layers whose inputs the head reads. The number of layers stands for the last one's output.
    # With none, it reads the state after the target's final norm.
    aux_layers: tuple[int, ...] = ()
    state_first: bool = False  # `fc` takes [state, embedding], not [embedding, state]
    norm_before_residual: bool = False
    feeds_back_normed: bool = False
    logit_scale: float = 1.0
    target_copies: tuple[TargetCopy, ...] = dataclasses.field(default=(), compare=False, repr=False)


class HeadWeights(NamedTuple):
    embedding: jax.Array  # [>=V, H]
    fc: Linear
    blocks: tuple[Block, ...]
    lm_head: Linear | None = None  # to the draft vocabulary; None when it is the embedding
    # i32[V]: each target id's place in the draft vocabulary, or past its end
    draft_index: jax.Array | None = None
    aux_norm: jax.Array | None = None  # over all the target's states together
    aux_norms: tuple[jax.Array, ...] = ()  # over each
    token_norm: jax.Array | None = None
    state_norm: jax.Array | None = None
    final_norm: jax.Array | None = None
    # DeepSpec's later blocks read the token too, like the first.
    later_state_norms: tuple[jax.Array, ...] = ()


def first_state(
    config: HeadConfig,
    weights: HeadWeights,
    last_hidden: jax.Array,  # [B, Q, Ht]
    aux_hidden: Sequence[jax.Array],  # [B, Q, Ht] each
) -> jax.Array:  # [B, Q, H]
    """Turns the target's states into the head's. Later steps feed the head's own state back instead."""
    check_aux_hidden("head", config.aux_layers, aux_hidden)
    dtype, eps = weights.fc.weight.dtype, config.block.norm_eps
    if config.method != "eagle3":
        return (aux_hidden[0] if aux_hidden else last_hidden).astype(dtype)
    joined = rms_norm(jnp.concatenate(aux_hidden, axis=-1).astype(dtype), weights.aux_norm, eps)
    if weights.aux_norms:
        parts = zip(jnp.split(joined, len(aux_hidden), axis=-1), weights.aux_norms, strict=True)
        joined = jnp.concatenate([rms_norm(part, norm, eps) for part, norm in parts], axis=-1)
    return weights.fc(joined)


def run_head(
    config: HeadConfig,
    weights: HeadWeights,
    attention: PagedAttention,
    caches: Sequence[Any],
    token_ids: jax.Array,  # i32[B, Q]
    state: jax.Array,  # [B, Q, H]
    batch: PagedBatch,
) -> tuple[jax.Array, jax.Array, list[Any]]:
    """Returns the input of the LM head and the state to feed back, [B, Q, H] each, and the caches."""
    eps = config.block.norm_eps
    embedded = jnp.take(weights.embedding, token_ids, axis=0, mode="clip").astype(state.dtype)
    normed_state = rms_norm(state, weights.state_norm, eps)
    normed: jax.Array | None = None
    if config.method == "eagle3":
        hidden = normed_state if config.norm_before_residual else state
        normed = jnp.concatenate(
            [rms_norm(embedded, weights.blocks[0].input_norm, eps), normed_state], axis=-1
        )
    else:
        if config.method == "mtp":
            embedded = jnp.where(batch.positions[:, :, None] == 0, 0, embedded)
        parts = [rms_norm(embedded, weights.token_norm, eps), normed_state]
        hidden = weights.fc(jnp.concatenate(parts[::-1] if config.state_first else parts, axis=-1))

    rotation, new_caches = config.block.rope.rotation(batch.positions), []
    run = functools.partial(run_block, config=config.block, attention=attention)
    for index, (block, cache, window) in enumerate(
        zip(weights.blocks, caches, config.block.windows, strict=True)
    ):
        if index and weights.later_state_norms:
            norms = ((embedded, block.input_norm), (hidden, weights.later_state_norms[index - 1]))
            normed = jnp.concatenate([rms_norm(x, norm, eps) for x, norm in norms], axis=-1)
        elif index:
            normed = None
        hidden, cache = run(block, hidden, normed, cache, batch, rotation, window=window)
        new_caches.append(cache)
    output = rms_norm(hidden, weights.final_norm, eps)
    return output, output if config.feeds_back_normed else hidden, new_caches


def head_logits(
    config: HeadConfig, weights: HeadWeights, output: jax.Array, mesh: jax.sharding.Mesh | None = None
) -> jax.Array:  # [N, H] -> f32[N, V]
    """Returns logits in the target's ids, with -inf outside the draft vocabulary."""
    logits = as_whole_rows(lm_head_of(weights)(output), mesh).astype(jnp.float32) * config.logit_scale
    return in_target_ids(logits, weights.draft_index, config.block.vocab_size)
