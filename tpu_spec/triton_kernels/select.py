"""The second launch, one program per slot: finds its token and mask, and what the ratio test needs."""

import triton
import triton.language as tl

from tpu_spec.metadata.draw_params import Status
from tpu_spec.triton_kernels.adjust import release_stops
from tpu_spec.triton_kernels.batch import (
    Batch,
    Slot,
    drafts_at,
    is_ratio_tested,
    key_of,
    let_next_launch_start,
    locate,
    needs_edge,
    rule_of,
    setting,
    wait_for_last_launch,
)
from tpu_spec.triton_kernels.draw import draw, note_edge, noted_edge
from tpu_spec.triton_kernels.logprobs import clear_logprobs
from tpu_spec.triton_kernels.noise import LANES
from tpu_spec.triton_kernels.output import Output, write_token
from tpu_spec.triton_kernels.ranking import INF, MINUS_INF, NO_ID, Cut, Rule, masses_of, ranked_before
from tpu_spec.triton_kernels.row import (
    Row,
    best_and_mass,
    draft_logits_of,
    draft_row,
    drawn_row,
    first_best,
    holds_back_stops,
    load_tokens,
    span_bests,
)
from tpu_spec.triton_kernels.sampling_mask import MASK_FULL, write_mask
from tpu_spec.triton_kernels.span_winners import noted_best, noted_winner
from tpu_spec.triton_kernels.summarise import summarise_marked

_NAN_LOGITS = tl.constexpr(-int(Status.NAN_LOGITS))
_NO_TOKEN_LEFT = tl.constexpr(-int(Status.NO_TOKEN_LEFT))
_HISTORY_FULL = tl.constexpr(-int(Status.HISTORY_FULL))


@triton.jit
def select(batch: Batch, first_request: tl.tensor, num_rows: tl.tensor, output: Output) -> None:
    """`output` is None where a later launch writes it."""
    let_next_launch_start(batch)
    slot = locate(batch, first_request, num_rows, tl.program_id(0))
    if not slot.is_active:
        wait_for_last_launch(batch)
        return
    row, filters, key = drawn_row(batch, slot), rule_of(batch, slot, 0.0), key_of(batch, slot)
    ends_call: tl.constexpr = batch.METHOD is None and not batch.GIVES_LOGITS
    if ends_call:
        clear_logprobs(output.logprobs, slot.request)
    is_unfiltered = (filters.top_k == 0) & (filters.top_p >= 1) & (filters.min_score == MINUS_INF)
    wants_only_a_token = (setting(slot, "num_logprobs") < 0) & ~needs_edge(batch, slot)
    wait_for_last_launch(batch)
    is_history_full = tl.load(row.scratch.notes.is_history_full, row.is_adjusted, 0) != 0
    # First, and with its own end, because each jump over code waits for the instruction cache.
    if (is_unfiltered | (filters.scale == 0)) & wants_only_a_token:
        if filters.scale == 0:
            noted = noted_best(row, batch.PADDED_SPANS)
        else:
            noted = noted_winner(row, None, filters, batch.PADDED_SPANS)
        if (noted != NO_ID) & ~is_history_full:
            if ends_call:
                tl.store(output.status + slot.request, 0)
                tl.store(output.token_ids + slot.request, noted)
            else:
                tl.store(row.scratch.notes.result, noted)
                tl.store(row.scratch.notes.ratio, -1.0)
            return
    result = _find_token(batch, slot, row, filters, key, is_history_full)
    if ends_call:
        tl.store(output.status + slot.request, tl.maximum(-result, 0))
        write_token(batch, slot, output, tl.maximum(result, -1))


@triton.jit
def _find_token(
    batch: Batch, slot: Slot, row: Row, filters: Rule, key: tl.tuple, is_history_full: tl.tensor
) -> tl.tensor:
    """Writes the slot's notes and its mask. Returns the token, or minus a status."""
    if holds_back_stops(slot):
        _yield_if_nothing_is_left(batch, slot, row)
    best, whole_mass = best_and_mass(batch, row, filters.scale)
    rule = Rule(best, filters.scale, filters.min_score, filters.top_p, filters.top_k)
    may_need_edge: tl.constexpr = (
        batch.PROCESSED_LOGPROBS or batch.draft_logits is not None or batch.masks is not None
    )

    ratio = tl.full([], -1.0, tl.float32)
    if is_history_full:
        result = tl.full([], _HISTORY_FULL, tl.int32)
    elif whole_mass < 0:
        result = tl.full([], _NAN_LOGITS, tl.int32)
    elif best == MINUS_INF:
        result = tl.full([], _NO_TOKEN_LEFT, tl.int32)
    elif (rule.scale == 0) | (best == INF):
        result = first_best(batch, row, best)
        note_edge(row, Cut(best, result + 1), 1.0)
        if batch.masks is not None:
            tl.store(row.scratch.notes.num_listed, -1)
    else:
        result = draw(row, rule, key, whole_mass, needs_edge(batch, slot), may_need_edge, batch.PADDED_SPANS)
        if batch.draft_logits is not None and is_ratio_tested(batch, slot):
            ratio = _weigh_draft(batch, slot, row, rule)
    tl.store(row.scratch.notes.result, result)
    tl.store(row.scratch.notes.best, best)
    tl.store(row.scratch.notes.ratio, ratio)
    if batch.masks is not None and result >= 0:
        is_mask_full = write_mask(batch, slot, row, rule, result)
        # The noted result stays, so that `verify` decides its tokens as it does without masks.
        tl.store(row.scratch.notes.is_mask_full, is_mask_full.to(tl.int32))
        result = tl.where(is_mask_full, MASK_FULL, result)
    return result


@triton.jit(noinline=True)
def _yield_if_nothing_is_left(batch: Batch, slot: Slot, row: Row) -> None:
    if tl.max(span_bests(batch, row)) == MINUS_INF:
        span = tl.zeros([], tl.int32)
        while span * LANES < row.num_groups:
            release_stops(batch, slot, row, span)
            summarise_marked(batch, slot, row, span)
            span += 1
        tl.debug_barrier()


@triton.jit
def _weigh_draft(batch: Batch, slot: Slot, row: Row, rule: Rule) -> tl.tensor:
    """Returns p / q of the slot's draft, or -1 if the drafter's row is of no use."""
    tl.debug_barrier()  # one thread noted the edge
    draft = drafts_at(batch, slot, slot.offset)
    draft_best, draft_mass = best_and_mass(batch, draft_row(batch, slot), rule.scale)
    drafter = tl.load(draft_logits_of(batch, slot) + draft, draft < row.vocab_size, MINUS_INF).to(tl.float32)
    q = tl.exp((drafter - draft_best) * rule.scale) / draft_mass
    logit, kept_mass = load_tokens(row, draft), tl.load(row.scratch.notes.kept_mass)
    p = tl.where(ranked_before(logit, draft, noted_edge(row)), masses_of(logit, rule), 0.0) / kept_mass
    tl.store(row.scratch.notes.draft_best, draft_best)
    tl.store(row.scratch.notes.draft_factor, kept_mass / draft_mass)
    return tl.where((draft_mass > 0) & (draft_best < INF) & (q > 0), p / q, -1.0)
