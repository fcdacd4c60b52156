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
from tpu_spec.triton_kernels.noise import GROUP_SIZE, IS_INTERPRETED, LANES, SPAN
from tpu_spec.triton_kernels.ranking import INF, LOG2_E, MINUS_INF, Rule, fast_exp, fixed, floating
from tpu_spec.triton_kernels.row import Row, draft_row, drawn_row, load_run, raw_row

_BITS_OF_ONE = tl.constexpr(0x3F800000)


@triton.jit
def summarise(batch: Batch, first_request: tl.tensor, num_rows: tl.tensor) -> None:
    """The grid's last axis has one program, or a second one for the raw and the drafter's logits."""
    wait_for_last_launch(batch)
    let_next_launch_start(batch)
    span, slot = tl.program_id(0), locate(batch, first_request, num_rows, tl.program_id(1))
    if slot.is_active:
        row, rule = drawn_row(batch, slot), rule_of(batch, slot, 0.0)
        if tl.program_id(2) == tl.num_programs(2) - 1:
            if not batch.PROCESSED_LOGPROBS and setting(slot, "num_logprobs") >= 0:
                _summarise_span(raw_row(batch, slot), span, 1.0, not batch.LOGITS_FOR_LOGPROBS, False)
            if batch.draft_logits is not None and is_ratio_tested(batch, slot):
                _summarise_span(draft_row(batch, slot), span, rule.scale, True, False)
        if tl.program_id(2) == 0:
            if row.is_adjusted:
                adjust_span(batch, slot, row, span)
                # Read again, since a rule that is held through `adjust_span` is spilled in every program.
                summarise_drawn(batch, slot, row, rule_of(batch, slot, 0.0), span, True)
            else:
                summarise_drawn(batch, slot, row, rule, span, False)


@triton.jit
def _sums_masses(batch: Batch, slot: Slot, rule: Rule) -> tl.tensor:
    """Masses are worth summing where one is needed and no filter takes from it, or to bound a large top-k."""
    is_whole = ((rule.top_p < 1) | needs_edge(batch, slot)) & (rule.top_k == 0)
    is_needed = is_whole | tries_bounds(rule, needs_edge(batch, slot))
    return is_needed & (rule.scale > 0) & (rule.min_score == MINUS_INF)


@triton.jit
def summarise_drawn(
    batch: Batch, slot: Slot, row: Row, rule: Rule, span: tl.tensor, ADJUSTED: tl.constexpr
) -> None:
    scale, with_masses = rule.scale, _sums_masses(batch, slot, rule)
    if batch.GREEDY_LOGPROBS_KEEP_ALL and not batch.LOGITS_FOR_LOGPROBS:
        with_masses |= (scale == 0) & (setting(slot, "num_logprobs") >= 0)
        scale = tl.where(scale == 0, 1.0, scale)
    _summarise_span(row, span, scale, with_masses, ADJUSTED)


@triton.jit
def _summarise_span(
    row: Row, span: tl.tensor, scale: tl.tensor, with_masses: tl.tensor, ADJUSTED: tl.constexpr
) -> None:
    groups, logits = span * LANES + tl.arange(0, LANES), load_run(row, span * SPAN, GROUP_SIZE, ADJUSTED)
    maxima = _largest(logits)
    best = _largest(maxima)
    tl.store(row.summary.maxima + groups, maxima)
    tl.store(row.summary.span_bests + span, best)
    mass = tl.where(best != best, -1.0, 0.0)
    if (best > MINUS_INF) & (best < INF) & with_masses:
        # Adding 1 leaves a share in the float's low bits, in fixed point, and is cheaper than a conversion.
        shares = tl.exp2((logits - tl.where(maxima > MINUS_INF, maxima, 0.0)[None, :]) * (scale * LOG2_E)) + 1
        sums = tl.sum(shares.to(tl.int32, bitcast=True) - _BITS_OF_ONE, axis=0)
        masses = sums.to(tl.float32) * 2.0**-23
        tl.store(row.summary.masses + groups, masses)
        mass = floating(tl.sum(fixed(masses * fast_exp((maxima - best) * scale))))
    tl.store(row.summary.span_masses + span, mass)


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
