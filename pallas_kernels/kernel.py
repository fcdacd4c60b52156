"""What happens to a block of eight rows: the draw, with masks, bias, penalties, logprobs and ratio tests."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_spec.core.noise import SPAN
from tpu_spec.metadata.draw_params import DrawParams, Status
from tpu_spec.pallas_kernels import block, logprobs, masks, shortlist, whole_row
from tpu_spec.pallas_kernels.adjustments import Adjustments, Lists, count_drafts
from tpu_spec.pallas_kernels.block import ROWS, TILE, filled, ones_where
from tpu_spec.pallas_kernels.kept_set import KeptSet
from tpu_spec.pallas_kernels.list_draw import Needs
from tpu_spec.pallas_kernels.logits import RUN, Logits, columns_of, unstacked
from tpu_spec.pallas_kernels.logprobs import RowLogprobs
from tpu_spec.pallas_kernels.ratio import NO_WEIGHT, RatioTest
from tpu_spec.pallas_kernels.shortlist import Shortlist
from tpu_spec.pallas_kernels.steps import Steps


class Variant(NamedTuple):
    """What is fixed when the kernel is compiled."""

    vocab_size: int
    history_capacity: int  # the most distinct outputs that a row with penalties may have
    logprobs_mode: str | None  # None gives no logprobs
    is_block: bool = False
    keeps_logits: bool = False  # also gives the adjusted logits, with -inf outside the kept set

    @property
    def width(self) -> int:
        """A row in VMEM has whole spans."""
        return pl.cdiv(self.vocab_size, SPAN) * SPAN

    @property
    def reports_sets(self) -> bool:
        return self.logprobs_mode == "processed" or self.keeps_logits


class Work(NamedTuple):
    """What each row asks for."""

    params: DrawParams
    is_wanted: jax.Array  # i32
    is_masked: jax.Array  # i32: its banned bits count
    num_logprobs: jax.Array  # i32: -1 for none, and at most 128
    adjustments: Adjustments
    earlier_drafts: tuple[jax.Array, ...]  # i32: outputs that the lists do not hold yet, or -1
    draft: jax.Array | None = None  # i32: the token to test, or -1. It goes with the drafter's logits.


class Results(NamedTuple):
    token_ids: jax.Array  # a token, or minus a status; 0 after a draft that `rejection` refused
    passes: jax.Array  # for `block`: the drafts before this row stand
    logprobs: RowLogprobs  # of the token, and for `block` of the draft too


class Scratch(NamedTuple):
    groups: whole_row.Scratch
    residual_groups: Any  # like `groups`, or None without a ratio test
    weight: Any  # f32[8, 128]: what the ratio tests pass on from one position to the next
    banned: Any
    lists: Any
    lists_arrived: Any

    @classmethod
    def shapes(cls, lists: Lists, variant: Variant, *, has_ratio_test: bool) -> Self:
        width = variant.width
        return cls(
            groups=whole_row.Scratch.shapes(width, finds_sets=has_ratio_test or variant.reports_sets),
            residual_groups=whole_row.Scratch.shapes(width, finds_sets=False) if has_ratio_test else None,
            weight=pltpu.VMEM(TILE, jnp.float32),
            banned=pltpu.VMEM((ROWS, width // 32), jnp.int32),
            lists=jax.tree.map(lambda x: pltpu.VMEM((ROWS, x.shape[1]), x.dtype), lists),
            lists_arrived=jax.tree.map(lambda _: pltpu.SemaphoreType.DMA, lists),
        )


def draw_block(
    rows: list[Logits],  # the target's, then the drafter's if there is one
    work: Work,
    list_refs: Lists,  # in HBM, these eight rows
    banned_ref: Any,  # likewise
    kept_ref: Any,  # f32[8, >=V], for `keeps_logits`
    scratch: Scratch,
    variant: Variant,
) -> Results:
    """Takes tiles and returns float32 tiles. The grid is (block of requests, position)."""
    row, is_wanted, test = rows[0], work.is_wanted != 0, None
    if work.draft is not None:
        weight = lax.cond(pl.program_id(1) == 0, lambda: filled(1), lambda: scratch.weight[...])
        is_wanted &= (weight != NO_WEIGHT) | variant.is_block
        draft = jnp.where(is_wanted, work.draft, -1)
        test = RatioTest(rows[1], scratch.residual_groups, work.params, draft, weight, variant.is_block)
    is_processed = variant.logprobs_mode == "processed"
    reports_set = ((work.num_logprobs >= 0) & is_processed) | variant.keeps_logits
    needs = Needs(reports_set | test.has_q if test else reports_set, every_token=reports_set)
    steps = Steps(
        row=row,
        groups=scratch.groups,
        lists=scratch.lists,
        params=work.params,
        adjustments=work.adjustments.only_where(is_wanted),
        needs=needs if test or variant.reports_sets else None,
        test=test,
        is_masked=is_wanted & (work.is_masked != 0),
        must_adjust_row=variant.keeps_logits,
    )
    is_masked, any_adjusted = steps.is_masked, block.any_row(steps.is_adjusted)
    copies = list(map(pltpu.make_async_copy, list_refs, scratch.lists, scratch.lists_arrived))

    @pl.when(any_adjusted)
    def _fetch_lists() -> None:  # they arrive while the block is read
        for copy in copies:
            copy.start()

    def count_outputs() -> jax.Array:
        for copy in copies:
            copy.wait()
        return count_drafts(scratch.lists, steps.adjustments.num_distinct_outputs, work.earlier_drafts)

    listed, has_maxima = _load(row, is_wanted & steps.suits_first_list, is_masked, banned_ref, scratch)
    num_distinct = lax.cond(any_adjusted, count_outputs, lambda: 0 * block.lanes())
    is_history_full = num_distinct > variant.history_capacity
    counted = steps.adjustments._replace(num_distinct_outputs=num_distinct)
    steps = dataclasses.replace(steps, adjustments=counted)
    found, is_row_adjusted = steps.decide(is_wanted & ~is_history_full, listed, has_maxima)

    token_id = jnp.where(is_wanted, found.token_id, 0.0)
    token_id = jnp.where(is_history_full, -float(Status.HISTORY_FULL), token_id)
    has_token, passes = is_wanted & (token_id >= 0), filled(0)
    asked: tuple[jax.Array, ...] = (token_id,)  # the tokens whose logprobs may be emitted
    if test:
        scratch.weight[...] = found.tested.next_weight
        if variant.is_block:
            passes = ones_where(test.passes(found.tested))
            asked += (jnp.where(test.draft < 0, token_id, test.draft.astype(jnp.float32)),)
    if variant.keeps_logits:
        _write_kept(row, found.kept, has_token, kept_ref)
    num_logprobs, maxima_ref = jnp.where(has_token, work.num_logprobs, -1), scratch.groups.maxima

    def find_logprobs() -> RowLogprobs:
        if is_processed:
            scale = jnp.where(work.params.scale > 0, work.params.scale, 1.0)
            return logprobs.find(row, maxima_ref, found.listed, found.kept, scale, asked, num_logprobs)
        pl.when(block.any_row((num_logprobs >= 0) & (is_masked | is_row_adjusted)))(row.load)
        raw_list = block.select(is_masked, Shortlist.empty(), listed)
        every_token = logprobs.every_token(row, maxima_ref, raw_list, num_logprobs)
        return logprobs.find(row, maxima_ref, raw_list, every_token, filled(1), asked, num_logprobs)

    found_logprobs = RowLogprobs.empty(len(asked))
    if variant.logprobs_mode:
        found_logprobs = block.if_any(num_logprobs >= 0, find_logprobs, found_logprobs)
    return Results(token_id, passes, found_logprobs)


def _load(
    row: Logits, wants_list: jax.Array, is_masked: jax.Array, banned_ref: Any, scratch: Scratch
) -> tuple[Shortlist, jax.Array]:
    """Fills the row and applies its masks.

    Returns its list, which is empty unless some row wants it, and whether the groups' maxima have been kept.
    """
    any_masked = block.any_row(is_masked)
    any_wants_list = block.any_row(wants_list)

    def listed_while_loading() -> Shortlist:
        return shortlist.make(row.load, row.num_bits)

    def listed_afterwards() -> Shortlist:
        row.load_with_maxima(scratch.groups.maxima)

        @pl.when(any_masked)
        def _apply_masks() -> None:
            pltpu.sync_copy(banned_ref, scratch.banned)
            masks.change_marked(row, scratch.banned, is_masked, masks.banned)

        return lax.cond(any_wants_list, lambda: shortlist.make(row.fold, row.num_bits), Shortlist.empty)

    listed = lax.cond(any_wants_list & ~any_masked, listed_while_loading, listed_afterwards)
    return listed, ~any_masked & ~any_wants_list


def _write_kept(row: Logits, kept: KeptSet, has_token: jax.Array, kept_ref: Any) -> None:
    def write_run(index: jax.Array, _: None) -> None:
        tokens = row.tokens(index)
        is_kept = has_token & kept.includes(tokens)
        kept_ref[:, columns_of(index, RUN)] = unstacked(jnp.where(is_kept, tokens.logit, -jnp.inf))

    row.loop(kept_ref.shape[1] // RUN, write_run, None, unroll=4)
