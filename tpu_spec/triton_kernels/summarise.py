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
from tpu_spec.triton_kernels.row import Row, as_drawn, draft_row, drawn_row, load_adjusted, raw_row, read_span
from tpu_spec.triton_kernels.scratch import SPAN_WORDS
from tpu_spec.triton_kernels.span_winners import note_winner

_BITS_OF_ONE = tl.constexpr(0x3F800000)


class Weighing(NamedTuple):
    """Whether masses are summed, and the inverse of their temperature."""

    scale: Any
    is_wanted: Any


@triton.jit
def summarise(
    batch: Batch, first_request: tl.tensor, num_rows: tl.tensor, DRAWS: tl.constexpr, RUN: tl.constexpr
) -> None:
    """`DRAWS` is for a small batch: see `span_winners`."""
    wait_for_last_launch(batch)
    let_next_launch_start(batch)
    span, slot = tl.program_id(0), locate(batch, first_request, num_rows, tl.program_id(1))
    if slot.is_active:
        given = read_span(raw_row(batch, slot), span * SPAN, RUN)
        tl.debug_barrier()  # or the compiler makes those loads wait for the settings
        key = key_of(batch, slot) if DRAWS else None
        row, rule = drawn_row(batch, slot), rule_of(batch, slot, 0.0)
        weighing, has_logprobs = _weighing(batch, slot, rule), setting(slot, "num_logprobs") >= 0
        if DRAWS and row.is_adjusted:
            adjust_span(batch, slot, row, span)
            logits = as_drawn(row, given, span * SPAN, True, RUN)
        else:
            logits = as_drawn(row, given, span * SPAN, False, RUN)
        maxima, masses = _of_groups(logits, weighing)
        _store_groups(row, span * LANES + tl.arange(0, LANES), maxima, masses, weighing, None)
        if not DRAWS and row.is_adjusted:
            adjust_span(batch, slot, row, span)
            summarise_marked(batch, slot, row, span)
        else:
            best = _store_span(row, span, maxima, masses, weighing)
            note_winner(row, span, logits, best, rule, key)

        if not batch.PROCESSED_LOGPROBS and has_logprobs:
            _summarise_raw(batch, slot, span, RUN)
        if batch.draft_logits is not None and is_ratio_tested(batch, slot):
            _summarise_plain(draft_row(batch, slot), span, Weighing(rule.scale, True), RUN)


@triton.jit(noinline=True)
def _summarise_raw(batch: Batch, slot: Slot, span: tl.tensor, RUN: tl.constexpr) -> None:
    raw = raw_row(batch, slot)
    maxima = _summarise_plain(raw, span, Weighing(1.0, not batch.LOGITS_FOR_LOGPROBS), RUN)
    tl.store(raw.summary.maxima + span * LANES + tl.arange(0, LANES), maxima)


@triton.jit
def summarise_marked(batch: Batch, slot: Slot, row: Row, span: tl.tensor) -> None:
    """Corrects a span's summary in the groups that have a marked token, which are mostly few."""
    weighing, lanes = _weighing(batch, slot, rule_of(batch, slot, 0.0)), tl.arange(0, LANES)
    words = span * (SPAN // 32) + lanes
    marks = tl.load(row.scratch.marks + words)
    marked = tl.reshape((marks | marks >> 32).to(tl.int32), [GROUP_SIZE, LANES // 32])
    is_marked = tl.reshape(tl.reduce_or(marked, 0)[:, None] >> tl.arange(0, 32)[None, :] & 1, [LANES])
    listed, count, start = row.scratch.groups + span * LANES, tl.sum(is_marked), tl.zeros([], tl.int32)
    tl.store(listed + tl.cumsum(is_marked, 0) - 1, lanes, is_marked != 0)
    tl.debug_barrier()
    while start < count:
        entries, lines = start + tl.arange(0, 32), tl.arange(0, GROUP_SIZE)[None, :]
        own = tl.load(listed + tl.minimum(entries, count - 1))
        firsts = span * SPAN + own[:, None]
        logits = load_adjusted(row, firsts, lines * LANES < row.vocab_size - firsts, lines)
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
def _summarise_plain(row: Row, span: tl.tensor, weighing: Weighing, RUN: tl.constexpr) -> tl.tensor:
    """Stores only the span's own figures, and returns the groups' maxima."""
    maxima, masses = _of_groups(read_span(row, span * SPAN, RUN).to(tl.float32), weighing)
    _store_span(row, span, maxima, masses, weighing)
    return maxima


@triton.jit
def _of_groups(logits: tl.tensor, weighing: Weighing) -> tl.tuple:  # f32[32, n] -> f32[n], twice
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
