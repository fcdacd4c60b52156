"""What happens to a block of eight rows: the draw, with masks, bias, penalties, logprobs and ratio tests.

A row with top-k or top-p tries the shortlist first, and falls back on passes over the whole row. Bias,
penalties, logprobs and ratio tests work on the shortlist alone. Where that proves too little the row is
a fallback row, for the caller to finish by other means. A row without them never is.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_spec import noise
from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.pallas_kernels import (
    block,
    list_adjust,
    list_draw,
    list_logprobs,
    list_ratio,
    masks,
    shortlist,
    whole_row,
)
from tpu_spec.pallas_kernels.block import ROWS, TILE, filled, ones_where
from tpu_spec.pallas_kernels.list_adjust import Adjustments, Lists
from tpu_spec.pallas_kernels.list_logprobs import RowLogprobs
from tpu_spec.pallas_kernels.list_ratio import NO_WEIGHT, Tested
from tpu_spec.pallas_kernels.logits import Logits
from tpu_spec.pallas_kernels.shortlist import Shortlist


class Work(NamedTuple):
    """What each row asks for. The kernel has no code for a field that is None."""

    params: DrawParams
    is_wanted: jax.Array  # i32: 0 makes it a fallback row
    num_logprobs: jax.Array | None = None  # i32: -1 for none, and at most 128
    adjustments: Adjustments | None = None  # goes with the requests' lists
    is_masked: jax.Array | None = None  # i32: goes with the banned bits, and never with logprobs
    draft: jax.Array | None = None  # i32: the token to test, or -1. It goes with the drafter's logits.


class Results(NamedTuple):
    token_ids: jax.Array  # a token, or minus a status; 0 after a draft that `rejection` refused
    is_fallback: jax.Array  # the other fields mean nothing
    passes: jax.Array  # for `block`: the drafts before this row stand
    logprobs: RowLogprobs


class Scratch(NamedTuple):
    groups: whole_row.Scratch
    weight: Any  # f32[8, 128]: what the ratio tests pass on from one position to the next
    banned: Any
    lists: Any
    lists_arrived: Any

    @classmethod
    def shapes(cls, width: int, lists: Lists | None) -> Self:
        return cls(
            groups=whole_row.Scratch.shapes(width),
            weight=pltpu.VMEM(TILE, jnp.float32),
            banned=pltpu.VMEM((ROWS, width // 32), jnp.int32),
            lists=jax.tree.map(lambda x: pltpu.VMEM((ROWS, x.shape[1]), x.dtype), lists),
            lists_arrived=jax.tree.map(lambda _: pltpu.SemaphoreType.DMA, lists),
        )


def draw_block(
    rows: list[Logits],  # the target's, then the drafter's if there is one
    work: Work,
    list_refs: Lists | None,  # in HBM, these eight rows
    banned_ref: Any,  # likewise
    scratch: Scratch,
    *,
    is_block: bool,
) -> Results:
    """Takes tiles and returns float32 tiles. The grid is (block of requests, position)."""
    row, params, no_row = rows[0], work.params, block.lanes() < 0
    is_wanted, is_tested, weight = work.is_wanted != 0, no_row, filled(1)
    if work.draft is not None:
        weight = lax.cond(pl.program_id(1) == 0, lambda: weight, lambda: scratch.weight[...])
        is_tested = is_wanted & (weight != NO_WEIGHT) & (params.scale > 0) & (work.draft >= 0)
        is_wanted &= is_block | (weight != NO_WEIGHT)
    is_adjusted = no_row if work.adjustments is None else is_wanted & work.adjustments.are_on()
    has_logprobs = no_row if work.num_logprobs is None else is_wanted & (work.num_logprobs >= 0)
    needs_list = is_adjusted | is_tested
    # A row's path follows from that row alone, so its neighbours cannot change how its sums round.
    tries_list = needs_list | (is_wanted & ((params.top_k > 0) | (params.top_p < 1)))

    # Conditions that are known together are worked out together, because each takes a while to arrive.
    any_needs_list, any_tries_list = block.any_row(tries_list | has_logprobs), block.any_row(tries_list)
    if work.adjustments is not None:
        any_adjusted = block.any_row(is_adjusted)
        copies = list(map(pltpu.make_async_copy, list_refs or (), scratch.lists, scratch.lists_arrived))

        @pl.when(any_adjusted)
        def _fetch_lists() -> None:  # they arrive while the shortlist is made
            for copy in copies:
                copy.start()

    if work.is_masked is not None:
        is_masked = is_wanted & (work.is_masked != 0)

        @pl.when(block.any_row(is_masked))
        def _apply_masks() -> None:
            pltpu.sync_copy(banned_ref, scratch.banned)
            masks.ban(row, scratch.banned, is_masked)

    raw = lax.cond(any_needs_list, lambda: shortlist.make(row), Shortlist.empty)

    def from_list() -> tuple[Tested, jax.Array]:
        listed, tail = raw, None
        num_bits: int | jax.Array = row.num_bits
        if (adjustments := work.adjustments) is not None:

            def adjusted() -> Shortlist:
                for copy in copies:
                    copy.wait()
                return block.select(
                    is_adjusted, list_adjust.adjust(row, raw, adjustments, scratch.lists), raw
                )

            listed = lax.cond(any_adjusted, adjusted, lambda: raw)
            num_bits = jnp.where(any_adjusted, 32, num_bits)
            tail = list_draw.Adjusted(is_adjusted, num_raised=adjustments.num_biases.astype(jnp.float32))
        drawn = list_draw.draw(row, listed, params, tries_list, num_bits, tail)
        plain = untested._replace(token_id=drawn.token_id)
        if (draft := work.draft) is None:
            return plain, drawn.known_mass

        def tested() -> Tested:
            result = list_ratio.test_draft(
                rows[1], listed, drawn, draft, weight, is_tested, num_bits=num_bits, is_block=is_block
            )
            return block.select(is_tested, result, plain)

        return block.if_any(is_tested, tested, plain), drawn.known_mass

    untested = Tested(filled(-1), residual_mass=weight, next_weight=filled(NO_WEIGHT) if is_block else weight)
    result, known_mass = lax.cond(any_tries_list, from_list, lambda: (untested, filled(0)))
    is_left = is_wanted & ~needs_list & (result.token_id < 0)

    def from_whole_row() -> jax.Array:
        return jnp.where(
            is_left, whole_row.draw(row, scratch.groups, params, is_left, known_mass), result.token_id
        )

    token_id = jnp.where(is_wanted, block.if_any(is_left, from_whole_row, result.token_id), 0.0)
    is_fallback = (work.is_wanted == 0) | (needs_list & (token_id < 0))
    logprobs, passes = RowLogprobs.empty(), no_row
    if work.num_logprobs is not None:
        num_logprobs = jnp.where(has_logprobs & (token_id >= 0), work.num_logprobs, -1)
        logprobs = block.if_any(
            num_logprobs >= 0, lambda: list_logprobs.compute(row, raw, token_id, num_logprobs), logprobs
        )
        is_fallback |= (num_logprobs >= 0) & (logprobs.rank == 0)
    if work.draft is not None:
        scratch.weight[...] = result.next_weight
    if is_block:
        uniform, mass = noise.row_uniform((params.key_left, params.key_right)), result.residual_mass
        passes = (weight != NO_WEIGHT) & ((weight == 1) | (uniform * (mass + (1 - weight)) < mass))
    return Results(token_id, ones_where(is_fallback), ones_where(passes), logprobs)
