"""Bias and penalties, applied to the shortlist alone.

The penalties here only lower a logit, so a token of the tail stays there unless a bias lifts it out. Those
few are looked up and join the list.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from tpu_spec.noise import LANES, SPAN
from tpu_spec.pallas_kernels import block
from tpu_spec.pallas_kernels.block import Tiles, filled
from tpu_spec.pallas_kernels.logits import Logits, span_of
from tpu_spec.pallas_kernels.shortlist import DEPTH, Shortlist


class Adjustments(NamedTuple):
    """Each row's scalars."""

    num_biases: jax.Array  # i32
    has_penalties: jax.Array  # i32
    num_distinct_outputs: jax.Array  # i32
    repetition_penalty: jax.Array  # f32, at least 1
    frequency_penalty: jax.Array  # f32, at least 0
    presence_penalty: jax.Array  # f32, at least 0
    earlier_drafts: tuple[jax.Array, ...]  # i32: outputs that the lists do not hold yet, or -1

    def are_on(self) -> jax.Array:
        return (self.num_biases > 0) | (self.has_penalties != 0)


class Lists(NamedTuple):
    """Each request's lists: these fields of `layout.Tables`."""

    bias_ids: Any
    bias_values: Any
    in_prompt: Any
    output_ids: Any
    output_counts: Any


def adjust(row: Logits, listed: Shortlist, adjustments: Adjustments, lists: Lists) -> Shortlist:
    logits, ids, bound = _add_bias(row, listed, adjustments.num_biases, lists)

    def penalised() -> jax.Array:
        repetition, counts = adjustments.repetition_penalty, _output_counts(row, ids, adjustments, lists)
        in_prompt = block.if_any(repetition != 1, lambda: _bits_at(row, lists.in_prompt, ids), 0 * ids)
        repeated = jnp.where((logits > 0) & (repetition != 1), logits / repetition, logits * repetition)
        generated = repeated - adjustments.frequency_penalty * counts - adjustments.presence_penalty
        return jnp.where(counts > 0, generated, jnp.where(in_prompt != 0, repeated, logits))

    return Shortlist.above(bound, block.if_any(adjustments.has_penalties != 0, penalised, logits), ids)


def _fold_entries(
    row: Logits,
    num_entries: jax.Array,
    refs: tuple[Any, Any],  # [8, N] each
    step: Callable[[jax.Array, jax.Array, Tiles], Tiles],
    initial: Tiles,
    *,
    entries_per_trip: int,
    unroll: int,
) -> Tiles:
    """Folds `step(id, value, carry)` over each row's entries. Past a row's last one the id is -1."""

    def trip(state: tuple[jax.Array, Tiles]) -> tuple[jax.Array, Tiles]:
        first, carry = state
        start = pl.multiple_of(first & -LANES, LANES)
        ids, values = (ref[:, pl.ds(start, LANES)] for ref in refs)
        ids = jnp.where(start + block.lanes() < num_entries, ids, -1)

        def visit(offset: jax.Array, carry: Tiles) -> Tiles:
            lane = jnp.full(block.TILE, first + offset)
            return step(block.take_lanes(ids, lane), block.take_lanes(values, lane), carry)

        return first + entries_per_trip, row.loop(entries_per_trip, visit, carry, unroll)

    return block.while_any(lambda state: state[0] < num_entries, trip, (jnp.int32(0), initial))[1]


def _add_bias(row: Logits, listed: Shortlist, num_biases: jax.Array, lists: Lists) -> Shortlist:
    def add(token_id: jax.Array, bias: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        logits, lifted, lifted_ids, num_lifted = state
        tile = row.tile_with(token_id)
        is_token = (block.lanes() == token_id & (LANES - 1)) & (token_id >= 0) & (token_id < row.width)
        is_lifted = is_token & (tile <= listed.bound) & (tile + bias > listed.bound)
        return (
            jnp.where(listed.ids == token_id, logits + bias, logits),
            *block.select(is_lifted, (tile + bias, token_id), (lifted, lifted_ids)),
            num_lifted + block.ones_where(is_lifted),
        )

    initial: tuple[jax.Array, ...] = (listed.logits, filled(-jnp.inf), block.lanes(), filled(0))
    logits, lifted, lifted_ids, num_lifted = _fold_entries(
        row, num_biases, (lists.bias_ids, lists.bias_values), add, initial, entries_per_trip=4, unroll=4
    )
    is_last = block.tile_indices(DEPTH) == DEPTH - 1
    logits, ids = block.select(is_last, (lifted, lifted_ids), (logits, listed.ids))
    # A lane has one free place. If two tokens need it, the list proves nothing.
    return Shortlist(logits, ids, jnp.where(block.row_has(num_lifted > 1), jnp.inf, listed.bound))


def _output_counts(row: Logits, ids: jax.Array, adjustments: Adjustments, lists: Lists) -> jax.Array:
    counts = _fold_entries(
        row,
        adjustments.num_distinct_outputs,
        (lists.output_ids, lists.output_counts),
        lambda token_id, count, counts: jnp.where(ids == token_id, count, counts),
        0 * ids,
        entries_per_trip=32,
        unroll=16,
    )
    for draft in adjustments.earlier_drafts:
        counts = jnp.where(ids == draft, counts + 1, counts)
    return counts.astype(jnp.float32)


def _bits_at(row: Logits, words_ref: Any, ids: jax.Array) -> jax.Array:  # i32[8, 8, 128]
    """Reads a bitmask. One tile of its words covers one span of ids."""

    def read_place(place: jax.Array, words: jax.Array) -> jax.Array:
        is_place = block.tile_indices(DEPTH) == place
        token_ids = jnp.sum(jnp.where(is_place, ids, 0), axis=0)

        def read_span(span: jax.Array, found: jax.Array) -> jax.Array:
            tile = words_ref[:, pl.ds(pl.multiple_of(span * LANES, LANES), LANES)]
            return jnp.where(span_of(token_ids) == span, block.take_lanes(tile, token_ids >> 5), found)

        num_spans = min(row.width // SPAN, words_ref.shape[1] // LANES)
        return jnp.where(is_place, row.loop(num_spans, read_span, 0 * token_ids, unroll=64), words)

    return (row.loop(DEPTH, read_place, 0 * ids, unroll=1) >> (ids & 31)) & 1
