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
    row_of,
    rule_of,
    setting,
)
from tpu_spec.triton_kernels.noise import GROUP_SIZE, LANES, SPAN
from tpu_spec.triton_kernels.ranking import INF, LOG2_E, MINUS_INF, Rule, fast_exp, fixed, floating
from tpu_spec.triton_kernels.row import Row, drawn_row, load_run, load_run_of
from tpu_spec.triton_kernels.scratch import Summary

_BITS_OF_ONE = tl.constexpr(0x3F800000)


@triton.jit(do_not_specialize=["first_request", "num_rows"])
def summarise(batch: Batch, first_request: tl.tensor, num_rows: tl.tensor) -> None:
    let_next_launch_start(batch)
    span, slot = tl.program_id(0), locate(batch, first_request, num_rows, tl.program_id(1))
    if slot.is_active:
        row, rule = drawn_row(batch, slot), rule_of(batch, slot, 0.0)
        if batch.tables is not None and not batch.PROCESSED_LOGPROBS and setting(slot, "num_logprobs") >= 0:
            raw = load_run(row.logits, row.vocab_size, span * SPAN, GROUP_SIZE)
            _summarise_span(raw, row.scratch.raw, span, 1.0, True)
        if batch.tables is not None and row.is_adjusted:
            adjust_span(batch, slot, row, span)
            summarise_adjusted(batch, slot, row, rule, span)
        else:
            logits = load_run_of(row, span * SPAN, GROUP_SIZE, False)
            _summarise_span(logits, row.summary, span, rule.scale, sums_masses(batch, slot, rule))
        if batch.draft_logits is not None and is_ratio_tested(batch, slot):
            drafter = load_run(draft_logits_of(batch, slot), row.vocab_size, span * SPAN, GROUP_SIZE)
            _summarise_span(drafter, row.scratch.draft, span, rule.scale, True)


@triton.jit
def draft_logits_of(batch: Batch, slot: Slot) -> tl.tensor:
    return row_of(batch.draft_logits, slot.request * batch.NUM_DRAFTS + slot.offset)


@triton.jit
def sums_masses(batch: Batch, slot: Slot, rule: Rule) -> tl.tensor:
    """Masses are worth summing where one is needed, and neither top-k nor min-p would take from it."""
    is_needed = (rule.top_p < 1) | needs_edge(batch, slot)
    return is_needed & (rule.scale > 0) & (rule.top_k == 0) & (rule.min_score == MINUS_INF)


@triton.jit
def summarise_adjusted(batch: Batch, slot: Slot, row: Row, rule: Rule, span: tl.tensor) -> None:
    logits = load_run_of(row, span * SPAN, GROUP_SIZE, True)
    _summarise_span(logits, row.summary, span, rule.scale, sums_masses(batch, slot, rule))


@triton.jit
def _summarise_span(
    logits: tl.tensor, summary: Summary, span: tl.tensor, scale: tl.tensor, with_masses: tl.tensor
) -> None:
    groups = span * LANES + tl.arange(0, LANES)
    maxima = tl.max(logits, axis=0)
    best = tl.max(maxima)
    size = tl.sum(tl.sum(tl.abs(logits), axis=0))  # a NaN exactly if a logit is one
    mass = tl.zeros([], tl.float32)
    if (best > MINUS_INF) & (best < INF) & with_masses:
        # Adding 1 leaves a share in the float's low bits, in fixed point, and is cheaper than a conversion.
        shares = tl.exp2((logits - tl.where(maxima > MINUS_INF, maxima, 0.0)[None, :]) * (scale * LOG2_E)) + 1
        masses = tl.sum(shares.to(tl.int32, bitcast=True) - _BITS_OF_ONE, axis=0).to(tl.float32) * 2.0**-23
        tl.store(summary.masses + groups, masses)
        mass = floating(tl.sum(fixed(masses * fast_exp((maxima - best) * scale))))
    tl.store(summary.maxima + groups, maxima)
    tl.store(summary.span_bests + span, best)
    tl.store(summary.span_masses + span, tl.where(size != size, -1.0, mass))
