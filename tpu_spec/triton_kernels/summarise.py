"""The first launch, one program per span: the only one that must read every logit."""

import triton
import triton.language as tl

from tpu_spec.triton_kernels.adjust import adjust_span
from tpu_spec.triton_kernels.batch import (
    Batch,
    Slot,
    is_ratio_tested,
    let_next_launch_start,
    locate,
    needs_edge,
    rule_of,
    setting,
    wait_for_last_launch,
)
from tpu_spec.triton_kernels.draw import tries_bounds
from tpu_spec.triton_kernels.noise import IS_INTERPRETED, LANES, SPAN
from tpu_spec.triton_kernels.ranking import INF, LOG2_E, MINUS_INF, Rule, fast_exp, fixed, floating
from tpu_spec.triton_kernels.row import Row, as_drawn, draft_row, drawn_row, raw_row, read_span
from tpu_spec.triton_kernels.scratch import SPAN_WORDS
from tpu_spec.triton_kernels.span_winners import note_no_winner, note_winner

_BITS_OF_ONE = tl.constexpr(0x3F800000)


@triton.jit
def summarise(batch: Batch, first_request: tl.tensor, num_rows: tl.tensor, DRAWS: tl.constexpr) -> None:
    """The grid's last axis has one program, or a second one for the raw and the drafter's logits."""
    wait_for_last_launch(batch)
    let_next_launch_start(batch)
    span, slot = tl.program_id(0), locate(batch, first_request, num_rows, tl.program_id(1))
    if slot.is_active:
        raw = raw_row(batch, slot)
        # With registers to hold them, the logits are read first, and the settings arrive meanwhile.
        early = read_span(raw, span * SPAN) if DRAWS else None
        is_last_part = tl.program_id(2) == tl.num_programs(2) - 1
        if not batch.PROCESSED_LOGPROBS and is_last_part & (setting(slot, "num_logprobs") >= 0):
            _summarise_span(
                raw, span, _logits(raw, span, early, False), 1.0, not batch.LOGITS_FOR_LOGPROBS, 1
            )
        if tl.program_id(2) == 0:
            row = drawn_row(batch, slot)
            if row.is_adjusted:
                adjust_span(batch, slot, row, span)
                summarise_drawn(batch, slot, row, span, _logits(row, span, early, True), DRAWS)
            else:
                summarise_drawn(batch, slot, row, span, _logits(row, span, early, False), DRAWS)
        if batch.draft_logits is not None and is_last_part & is_ratio_tested(batch, slot):
            draft, scale = draft_row(batch, slot), rule_of(batch, slot, 0.0).scale
            _summarise_span(draft, span, read_span(draft, span * SPAN).to(tl.float32), scale, True, 0)


@triton.jit
def _logits(row: Row, span: tl.tensor, early: tl.tensor, ADJUSTED: tl.constexpr) -> tl.tensor:
    given = read_span(row, span * SPAN) if early is None else early
    return as_drawn(row, given, span * SPAN, ADJUSTED, early is None)


@triton.jit
def _sums_masses(batch: Batch, slot: Slot, rule: Rule) -> tl.tensor:
    """Masses are worth summing where one is needed and no filter takes from it, or to bound a large top-k."""
    is_whole = ((rule.top_p < 1) | needs_edge(batch, slot)) & (rule.top_k == 0)
    is_needed = is_whole | tries_bounds(rule, needs_edge(batch, slot))
    return is_needed & (rule.scale > 0) & (rule.min_score == MINUS_INF)


@triton.jit
def summarise_drawn(
    batch: Batch, slot: Slot, row: Row, span: tl.tensor, logits: tl.tensor, DRAWS: tl.constexpr
) -> None:
    rule = rule_of(batch, slot, 0.0)
    scale, with_masses = rule.scale, _sums_masses(batch, slot, rule)
    if batch.GREEDY_LOGPROBS_KEEP_ALL and not batch.LOGITS_FOR_LOGPROBS:
        with_masses |= (scale == 0) & (setting(slot, "num_logprobs") >= 0)
        scale = tl.where(scale == 0, 1.0, scale)
    best = _summarise_span(row, span, logits, scale, with_masses, 2)
    if DRAWS:
        note_winner(batch, slot, row, span, logits, best, rule)
    else:
        note_no_winner(row, span)


@triton.jit
def _summarise_span(
    row: Row, span: tl.tensor, logits: tl.tensor, scale: tl.tensor, with_masses: tl.tensor, KEPT: tl.constexpr
) -> tl.tensor:
    """Returns the span's best logit. Of the groups' maxima and their masses, it stores the first `KEPT`."""
    groups, maxima = span * LANES + tl.arange(0, LANES), _largest(logits)
    best = _largest(maxima)
    if KEPT > 0:
        tl.store(row.summary.maxima + groups, maxima)
    mass = tl.where(best != best, -1.0, 0.0)
    if (best > MINUS_INF) & (best < INF) & with_masses:
        # Adding 1 leaves a share in the float's low bits, in fixed point, and is cheaper than a conversion.
        shares = tl.exp2((logits - tl.where(maxima > MINUS_INF, maxima, 0.0)[None, :]) * (scale * LOG2_E)) + 1
        sums = tl.sum(shares.to(tl.int32, bitcast=True) - _BITS_OF_ONE, axis=0)
        masses = sums.to(tl.float32) * 2.0**-23
        if KEPT > 1:
            tl.store(row.summary.masses + groups, masses)
        mass = floating(tl.sum(fixed(masses * fast_exp((maxima - best) * scale))))
    tl.store(row.summary.spans + span * SPAN_WORDS, best)
    tl.store(row.summary.spans + span * SPAN_WORDS + 1, mass)
    return best


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _largest(values: tl.tensor) -> tl.tensor:
    """Returns the maximum along the first axis, which unlike `tl.max` is a NaN if any value is."""
    if IS_INTERPRETED:  # the interpreter would call `_larger` for each pair
        largest = tl.max(values, axis=0) + tl.sum(tl.where(values != values, values, 0.0), axis=0)
    else:
        largest = tl.reduce(values, 0, _larger)
    return largest
