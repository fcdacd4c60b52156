"""Bias and penalties, applied to the shortlist alone.

This serves penalties that only lower a logit, so that a token of the tail stays there unless a bias lifts it
out. Those few are looked up and join the list.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tpu_spec.core.noise import LANES
from tpu_spec.pallas_kernels import block, masks
from tpu_spec.pallas_kernels.adjustments import Adjustments, Lists, fold_entries
from tpu_spec.pallas_kernels.block import Tiles, filled
from tpu_spec.pallas_kernels.logits import Logits
from tpu_spec.pallas_kernels.shortlist import DEPTH, Shortlist


def adjust(row: Logits, listed: Shortlist, adjustments: Adjustments, lists: Lists) -> Shortlist:
    logits, ids, bound = _add_bias(row, listed, adjustments.num_biases, lists)

    def penalised() -> jax.Array:
        counts = _fold_each(
            row,
            adjustments.num_distinct_outputs,
            (lists.output_ids, lists.output_counts),
            lambda token_id, count, counts: jnp.where(ids == token_id, count, counts),
            0 * ids,
            batch_size=16,
        )
        in_prompt = block.if_any(
            adjustments.repetition_penalty != 1, lambda: _in_prompt(row, lists, ids), 0 * ids
        )
        repeated = adjustments.repeated(logits)
        return jnp.where(
            counts > 0, adjustments.generated(repeated, counts), jnp.where(in_prompt != 0, repeated, logits)
        )

    return Shortlist.above(bound, block.if_any(adjustments.has_penalties != 0, penalised, logits), ids)


def _fold_each(
    row: Logits,
    num_entries: jax.Array,
    refs: tuple[Any, Any],
    step: Callable[[jax.Array, jax.Array, Tiles], Tiles],  # takes an id, its value and a carry
    initial: Tiles,
    batch_size: int,
) -> Tiles:
    def visit_batch(read: Callable[[Any], tuple[jax.Array, jax.Array]], carry: Tiles) -> Tiles:
        return row.loop(batch_size, lambda i, carry: step(*read(i), carry), carry, batch_size)

    return fold_entries(row.vocab_size, num_entries, refs, visit_batch, initial, batch_size)


def _add_bias(row: Logits, listed: Shortlist, num_biases: jax.Array, lists: Lists) -> Shortlist:
    def add(token_id: jax.Array, bias: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        logits, lifted, lifted_ids, num_lifted = state
        tile = row.tile_with(token_id)
        is_token = (block.lanes() == token_id & (LANES - 1)) & (token_id >= 0)
        is_lifted = is_token & (tile <= listed.bound) & (tile + bias > listed.bound)
        return (
            jnp.where(listed.ids == token_id, logits + bias, logits),
            *block.select(is_lifted, (tile + bias, token_id), (lifted, lifted_ids)),
            num_lifted + block.ones_where(is_lifted),
        )

    initial: tuple[jax.Array, ...] = (listed.logits, filled(-jnp.inf), block.lanes(), filled(0))
    logits, lifted, lifted_ids, num_lifted = _fold_each(
        row, num_biases, (lists.bias_ids, lists.bias_values), add, initial, batch_size=4
    )
    is_last = block.tile_indices(DEPTH) == DEPTH - 1
    logits, ids = block.select(is_last, (lifted, lifted_ids), (logits, listed.ids))
    # A lane has one free place. If two tokens need it, the list proves nothing.
    return Shortlist(logits, ids, jnp.where(block.row_has(num_lifted > 1), jnp.inf, listed.bound))


def _in_prompt(row: Logits, lists: Lists, ids: jax.Array) -> jax.Array:  # i32[8, 8, 128]
    def read_place(place: jax.Array, found: jax.Array) -> jax.Array:
        is_place = block.tile_indices(DEPTH) == place
        token_ids = jnp.sum(jnp.where(is_place, ids, 0), axis=0)
        return jnp.where(is_place & masks.is_marked(row, lists.in_prompt, token_ids), 1, found)

    return row.loop(DEPTH, read_place, 0 * ids, unroll=1)
