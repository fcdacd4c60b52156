"""The first launch, one program per span: the only one that must read every logit."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tpu_spec.triton_kernels.adjust import adjust_span
from tpu_spec.triton_kernels.batch import (
    Batch,
    Slot,
    is_ratio_tested,
    key_of,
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
from tpu_spec.triton_kernels.row import (
    LAST_READ,
    READ_AGAIN,
    Row,
    as_drawn,
    draft_row,
    drawn_row,
    load_adjusted,
    raw_row,
    read_span,
)
from tpu_spec.triton_kernels.scratch import SPAN_WORDS
from tpu_spec.triton_kernels.span_winners import note_winner

_BITS_OF_ONE = tl.constexpr(0x3F800000)


class Weighing(NamedTuple):
    """Whether masses are summed, and the inverse of their temperature."""

    scale: Any
    is_wanted: Any


@triton.jit
def summarise(batch: Batch, first_request: tl.tensor, num_rows: tl.tensor, IS_SMALL: tl.constexpr) -> None:
    """A small batch adjusts every token, and draws within each span. A large one has no time for either."""
    wait_for_last_launch(batch)
    let_next_launch_start(batch)
    span, slot = tl.program_id(0), locate(batch, first_request, num_rows, tl.program_id(1))
    run: tl.constexpr = 2 if IS_SMALL else 0
    if slot.is_active:
        start, given, key = span * SPAN, None, None
        if IS_SMALL:
            given = read_span(raw_row(batch, slot), start, run)
            tl.debug_barrier()  # or the compiler makes those loads wait for the settings
            key = key_of(batch, slot)
        row, rule = drawn_row(batch, slot), rule_of(batch, slot, 0.0)
        weighing, groups = _weighing(batch, slot, rule), span * LANES + tl.arange(0, LANES)
        has_raw_logprobs = not batch.PROCESSED_LOGPROBS and setting(slot, "num_logprobs") >= 0
        if not IS_SMALL and has_raw_logprobs:
            _summarise_raw(batch, slot, span, run)
        if not IS_SMALL and row.is_adjusted:
            maxima, masses = _of_groups(read_span(row, start, run, READ_AGAIN), weighing)
            _store_groups(row, groups, maxima, masses, weighing, None)
            adjust_span(batch, slot, row, span)
            summarise_marked(batch, slot, row, span)
        else:
            if IS_SMALL and row.is_adjusted:
                adjust_span(batch, slot, row, span)
                logits = as_drawn(row, given, start, True, run)
            else:
                logits = as_drawn(row, given if IS_SMALL else read_span(row, start), start, False, run)
            maxima, masses = _of_groups(logits, weighing)
            _store_groups(row, groups, maxima, masses, weighing, None)
            note_winner(row, span, logits, _store_span(row, span, maxima, masses, weighing), rule, key)
        if IS_SMALL and has_raw_logprobs:  # last, when no logits are held
            _summarise_raw(batch, slot, span, run)
        if batch.draft_logits is not None and is_ratio_tested(batch, slot):
            draft, scaled = draft_row(batch, slot), Weighing(rule.scale, True)
            draft_maxima, draft_masses = _of_groups(read_span(draft, start, run), scaled)
            _store_span(draft, span, draft_maxima, draft_masses, scaled)


@triton.jit(noinline=True)
def _summarise_raw(batch: Batch, slot: Slot, span: tl.tensor, RUN: tl.constexpr) -> None:
    raw, weighing = raw_row(batch, slot), Weighing(1.0, not batch.LOGITS_FOR_LOGPROBS)
    maxima, masses = _of_groups(read_span(raw, span * SPAN, RUN, READ_AGAIN), weighing)
    tl.store(raw.summary.maxima + span * LANES + tl.arange(0, LANES), maxima)
    _store_span(raw, span, maxima, masses, weighing)


@triton.jit
def summarise_marked(batch: Batch, slot: Slot, row: Row, span: tl.tensor) -> None:
    """Corrects a span's summary in the groups that have a marked token, which are mostly few."""
    weighing, lanes = _weighing(batch, slot, rule_of(batch, slot, 0.0)), tl.arange(0, LANES)
    marks = tl.load(row.scratch.marks + span * (SPAN // 32) + lanes)
    marked = tl.reshape((marks | marks >> 32).to(tl.int32), [GROUP_SIZE, LANES // 32])
    is_marked = tl.reshape(tl.reduce_or(marked, 0)[:, None] >> tl.arange(0, 32)[None, :] & 1, [LANES])
    listed, count, start = row.scratch.groups + span * LANES, tl.sum(is_marked), tl.zeros([], tl.int32)
    tl.store(listed + tl.cumsum(is_marked, 0) - 1, lanes, is_marked != 0)
    tl.debug_barrier()
    while start < count:
        entries, lines = start + tl.arange(0, 32), tl.arange(0, GROUP_SIZE)[None, :]
        own = tl.load(listed + tl.minimum(entries, count - 1))
        firsts = span * SPAN + own[:, None]
        logits = load_adjusted(row, firsts, lines * LANES < row.vocab_size - firsts, lines, LAST_READ)
        maxima, masses = _of_groups(tl.trans(logits), weighing)
        _store_groups(row, span * LANES + own, maxima, masses, weighing, entries < count)
        start += 32
    tl.debug_barrier()
    maxima = tl.load(row.summary.maxima + span * LANES + lanes)
    masses = tl.load(row.summary.masses + span * LANES + lanes, lanes < weighing.is_wanted * LANES, 0.0)
    _store_span(row, span, maxima, masses, weighing)
    note_winner(row, span, None, None, None, None)


@triton.jit
def _weighing(batch: Batch, slot: Slot, rule: Rule) -> Weighing:
    """Masses are worth summing where one is needed and no filter takes from it, or to bound a large top-k."""
    is_whole = ((rule.top_p < 1) | needs_edge(batch, slot)) & (rule.top_k == 0)
    is_needed = is_whole | tries_bounds(rule, needs_edge(batch, slot))
    scale, is_wanted = rule.scale, is_needed & (rule.scale > 0) & (rule.min_score == MINUS_INF)
    if batch.GREEDY_LOGPROBS_KEEP_ALL and not batch.LOGITS_FOR_LOGPROBS:
        is_wanted |= (scale == 0) & (setting(slot, "num_logprobs") >= 0)
        scale = tl.where(scale == 0, 1.0, scale)
    return Weighing(scale, is_wanted)


@triton.jit
def _of_groups(logits: tl.tensor, weighing: Weighing) -> tl.tuple:  # [32, n] -> f32[n], twice
    logits = logits.to(tl.float32)
    maxima = _largest(logits)
    masses = tl.zeros_like(maxima)
    if weighing.is_wanted:
        scores = logits - tl.where(maxima > MINUS_INF, maxima, 0.0)[None, :]
        # Adding 1 leaves a share in the float's low bits, in fixed point, and is cheaper than a conversion.
        shares = tl.exp2(scores * (weighing.scale * LOG2_E)) + 1
        masses = tl.sum(shares.to(tl.int32, bitcast=True) - _BITS_OF_ONE, axis=0).to(tl.float32) * 2.0**-23
    return maxima, masses


@triton.jit
def _store_groups(
    row: Row, groups: tl.tensor, maxima: tl.tensor, masses: tl.tensor, weighing: Weighing, is_due: tl.tensor
) -> None:
    tl.store(row.summary.maxima + groups, maxima, is_due)
    if weighing.is_wanted:
        tl.store(row.summary.masses + groups, masses, is_due)


@triton.jit
def _store_span(
    row: Row, span: tl.tensor, maxima: tl.tensor, masses: tl.tensor, weighing: Weighing
) -> tl.tensor:
    """Returns the span's best logit."""
    best = _largest(maxima)
    mass = tl.where(best != best, -1.0, 0.0)
    if (best > MINUS_INF) & (best < INF) & weighing.is_wanted:
        mass = floating(tl.sum(fixed(masses * fast_exp((maxima - best) * weighing.scale))))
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
