"""What happens to a block of eight rows: the draw, with masks, bias, penalties, logprobs and ratio tests."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_spec.core.call import Options
from tpu_spec.core.noise import LANES, SPAN
from tpu_spec.metadata.draw_params import DrawParams, Status
from tpu_spec.pallas_kernels import block, logprobs, masks, sampling_mask, shortlist, whole_row
from tpu_spec.pallas_kernels.adjustments import Adjustments, Lists, count_drafts
from tpu_spec.pallas_kernels.block import ROWS, TILE, filled, ones_where
from tpu_spec.pallas_kernels.kept_set import KeptSet
from tpu_spec.pallas_kernels.list_draw import Needs
from tpu_spec.pallas_kernels.logits import RUN, Logits, columns_of, unstacked
from tpu_spec.pallas_kernels.logprobs import Asked, RowLogprobs
from tpu_spec.pallas_kernels.ratio import NO_WEIGHT, RatioTest
from tpu_spec.pallas_kernels.shortlist import Shortlist
from tpu_spec.pallas_kernels.steps import Steps


class Variant(NamedTuple):
    """What is fixed when the kernel is compiled."""

    options: Options
    history_capacity: int  # the most distinct outputs that a row with penalties may have
    mask_capacity: int | None
    is_block: bool  # it has draft logits, and tests them as a block

    @property
    def width(self) -> int:
        """A row in VMEM has whole spans."""
        return pl.align_to(self.options.vocab_size, SPAN)

    @property
    def reports_sets(self) -> bool:
        return self.options.logprobs_are_processed or bool(self.wide_results)

    @property
    def wide_results(self) -> dict[str, int]:
        """The columns in VMEM of each result that is not one tile, by its name in `Drawn`."""
        widths = {
            "kept_logits": pl.align_to(self.options.vocab_size, RUN) if self.options.keeps_logits else 0,
            "sampling_mask": pl.align_to(self.mask_capacity or 0, LANES),
        }
        return {name: width for name, width in widths.items() if width}


class Work(NamedTuple):
    """What each row asks for."""

    params: DrawParams
    is_wanted: jax.Array  # i32
    is_masked: jax.Array  # i32: its banned bits count
    num_logprobs: jax.Array  # i32: -1 for none, and at most 128
    has_logprob_token_ids: jax.Array  # i32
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
    wide_refs: dict[str, Any],  # f32[8, any] each, for `Variant.wide_results`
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
    options, is_greedy = variant.options, work.params.scale == 0
    has_ids = is_wanted & (work.has_logprob_token_ids != 0)
    is_processed = (work.num_logprobs >= 0) & options.logprobs_are_processed
    keeps_all = is_processed & is_greedy & options.greedy_logprobs_keep_all
    reports_set = is_processed | (~is_greedy & options.return_sampling_mask) | options.keeps_logits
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
        must_adjust_row=(is_processed & has_ids) | keeps_all | options.keeps_logits,
    )
    is_masked, needs_lists = steps.is_masked, block.any_row(steps.is_adjusted | has_ids)
    copies = list(map(pltpu.make_async_copy, list_refs, scratch.lists, scratch.lists_arrived))

    @pl.when(needs_lists)
    def _fetch_lists() -> None:  # they arrive while the block is read
        for copy in copies:
            copy.start()

    def count_outputs() -> jax.Array:
        for copy in copies:
            copy.wait()
        return count_drafts(scratch.lists, steps.adjustments.num_distinct_outputs, work.earlier_drafts)

    listed, has_maxima = _load(row, is_wanted & steps.suits_first_list, is_masked, banned_ref, scratch)
    num_distinct = lax.cond(needs_lists, count_outputs, lambda: 0 * block.lanes())
    is_history_full = num_distinct > variant.history_capacity
    counted = steps.adjustments._replace(num_distinct_outputs=num_distinct)
    steps = dataclasses.replace(steps, adjustments=counted)
    found, is_row_adjusted = steps.decide(is_wanted & ~is_history_full, listed, has_maxima)

    token_id = jnp.where(is_wanted, found.token_id, 0.0)
    token_id = jnp.where(is_history_full, -float(Status.HISTORY_FULL), token_id)
    has_token, passes = is_wanted & (token_id >= 0), filled(0)
    may_emit: tuple[jax.Array, ...] = (token_id,)
    if test:
        scratch.weight[...] = found.tested.next_weight
        if variant.is_block:
            passes = ones_where(test.passes(found.tested))
            may_emit += (jnp.where(test.draft < 0, token_id, test.draft.astype(jnp.float32)),)
    if options.keeps_logits:
        _write_kept(row, found.kept, has_token, wide_refs["kept_logits"])
    if capacity := variant.mask_capacity:  # before raw logprobs load the row again
        drawn = jnp.where(has_token, token_id, -1.0)
        mask_ref = wide_refs["sampling_mask"]
        sampling_mask.write(mask_ref, capacity, row, found.listed, found.kept, drawn, is_greedy)
    num_logprobs, maxima_ref = jnp.where(has_token, work.num_logprobs, -1), scratch.groups.maxima
    ids_ref = scratch.lists.logprob_token_ids
    asked = Asked(may_emit, num_logprobs, has_token & has_ids, ids_ref, options.logprobs_are_logits)

    def processed() -> RowLogprobs:
        kept, scale = found.kept, jnp.where(is_greedy, 1.0, work.params.scale)

        def uncut_where_greedy() -> KeptSet:
            uncut = logprobs.every_token(
                row, maxima_ref, found.listed, jnp.where(keeps_all, num_logprobs, -1)
            )
            return block.select(keeps_all, uncut, found.kept)

        if options.greedy_logprobs_keep_all:
            kept = block.if_any(keeps_all & has_token, uncut_where_greedy, kept)
        return logprobs.find(row, maxima_ref, found.listed, kept, scale, asked)

    def raw() -> RowLogprobs:
        pl.when(block.any_row((num_logprobs >= 0) & (is_masked | is_row_adjusted)))(row.load)
        raw_list = block.select(is_masked, Shortlist.empty(), listed)
        every_token = logprobs.every_token(row, maxima_ref, raw_list, num_logprobs)
        return logprobs.find(row, maxima_ref, raw_list, every_token, filled(1), asked)

    found_logprobs = RowLogprobs.empty(len(may_emit))
    if not options.is_draft:
        find = processed if options.logprobs_are_processed else raw
        found_logprobs = block.if_any(num_logprobs >= 0, find, found_logprobs)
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
