"""The count and mass ranked before a place, and the searches that rest on them.

`num_listed` is the length of a shortlist that holds every token that matters, or -1 to read the whole row.
"""

import triton
import triton.language as tl

from tpu_spec.triton_kernels.groups import SCAN_UNROLL, SCAN_WIDTH, THREADS, lowest_id, scan, scanned
from tpu_spec.triton_kernels.noise import GROUP_SIZE, LANES, SPAN
from tpu_spec.triton_kernels.ranking import (
    LOG2_E,
    LOWEST,
    MINUS_INF,
    NO_ID,
    Cut,
    Rule,
    fast_exp,
    fixed,
    float_of_rank,
    floating,
    is_outside,
    masses_of,
    ranked_before,
)
from tpu_spec.triton_kernels.row import Row, as_drawn, load_span, places_in_span, read_span
from tpu_spec.triton_kernels.shortlist import load_entries

LIST_WIDTH = tl.constexpr(1024)
# Wider than the rounding by which the groups' masses and the tokens' own can differ.
MASS_SLACK = tl.constexpr(2.0**-16)


@triton.jit
def measure(row: Row, num_listed: tl.tensor, cut: Cut, rule: Rule) -> tl.tuple:
    if num_listed >= 0:
        counts, masses = tl.zeros([LIST_WIDTH], tl.int32), tl.zeros([LIST_WIDTH], tl.int64)
        start = tl.zeros([], tl.int32)
        while start < num_listed:
            logits, ids = load_entries(row.scratch.listed, start + tl.arange(0, LIST_WIDTH), num_listed)
            is_before = ranked_before(logits, ids, cut)
            counts += is_before.to(tl.int32)
            masses += fixed(tl.where(is_before, masses_of(logits, rule), 0.0))
            start += LIST_WIDTH
        count, mass = tl.sum(counts), tl.sum(masses)
    else:
        place = Cut(cut.logit, tl.full([], cut.id, tl.int32))
        scale, min_score = tl.full([], rule.scale, tl.float32), tl.full([], rule.min_score, tl.float32)
        count, mass = _measure_row(row, place, Rule(rule.best, scale, min_score, 1.0, 0))
    return count, floating(mass)


@triton.jit(noinline=True)
def _measure_row(row: Row, cut: Cut, rule: Rule) -> tl.tuple:
    if row.is_adjusted:
        count, mass = _measure_all(row, cut, rule, True)
    else:
        count, mass = _measure_all(row, cut, rule, False)
    return count, mass


@triton.jit
def _read_spans(row: Row, start: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Use each behind a condition, or the compiler waits for one load before it starts the next."""
    given: tl.tuple = ()
    for span in tl.static_range(COUNT):
        given += (read_span(row, start + span * SPAN),)
    return given


@triton.jit
def _measure_all(row: Row, cut: Cut, rule: Rule, ADJUSTED: tl.constexpr) -> tl.tuple:
    """Adds span to span as floats, which is one fixed order, and only then turns to fixed point."""
    spans_per_iteration: tl.constexpr = 1 if ADJUSTED else 4
    cut_span = tl.minimum(cut.id, row.vocab_size) // SPAN * SPAN
    end = tl.where(cut.logit >= rule.best, cut_span, row.vocab_size)
    counts, masses = tl.zeros([GROUP_SIZE, LANES], tl.float32), tl.zeros([GROUP_SIZE, LANES], tl.float32)
    start = tl.zeros([], tl.int32)
    while start < end:
        given = _read_spans(row, start, spans_per_iteration)
        for span in tl.static_range(spans_per_iteration):
            if start + span * SPAN < row.vocab_size:
                logits = as_drawn(row, given[span], start + span * SPAN, ADJUSTED)
                # Ties count in the spans before the cut's own, and there no id need be compared.
                skipped = tl.where(start + span * SPAN < cut_span, MINUS_INF, cut.logit)
                scores = (logits - rule.best) * rule.scale
                is_before = tl.where(
                    (logits >= cut.logit) & (logits != skipped) & ~(scores < rule.min_score), 1.0, 0.0
                )
                counts += is_before
                masses += is_before * fast_exp(scores)
        start += spans_per_iteration * SPAN
    is_tie = (load_span(row, cut_span, ADJUSTED) == cut.logit) & (cut_span + places_in_span() < cut.id)
    num_ties = tl.sum(is_tie.to(tl.int32))
    return tl.sum(counts).to(tl.int32) + num_ties, tl.sum(fixed(masses)) + num_ties * fixed(
        masses_of(cut.logit, rule)
    )


@triton.jit(noinline=True)
def mass_from(row: Row, cut: Cut, rule: Rule, enough: tl.tensor) -> tl.tensor:
    """Returns the mass of a token and all that rank after it, or as much of it as exceeds `enough`."""
    if row.is_adjusted:
        mass = _mass_from(row, cut, rule, enough, True)
    else:
        mass = _mass_from(row, cut, rule, enough, False)
    return mass


@triton.jit
def _mass_from(row: Row, cut: Cut, rule: Rule, enough: tl.tensor, ADJUSTED: tl.constexpr) -> tl.tensor:
    spans_per_iteration: tl.constexpr = 2 if ADJUSTED else 8
    cut_span = cut.id // SPAN * SPAN
    is_tie = (load_span(row, cut_span, ADJUSTED) == cut.logit) & (cut_span + places_in_span() >= cut.id)
    masses = tl.where(is_tie, masses_of(cut.logit, rule), 0.0)
    mass, start = tl.zeros([], tl.float32), tl.zeros([], tl.int32)
    while (start < row.vocab_size) & (mass <= enough):
        given = _read_spans(row, start, spans_per_iteration)
        for span in tl.static_range(spans_per_iteration):
            if start + span * SPAN < row.vocab_size:
                logits = as_drawn(row, given[span], start + span * SPAN, ADJUSTED)
                skipped = tl.where(start + span * SPAN > cut_span, MINUS_INF, cut.logit)
                own = tl.exp2((logits - rule.best) * (rule.scale * LOG2_E))
                masses = tl.where((logits <= cut.logit) & (logits != skipped), masses + own, masses)
        mass = tl.sum(masses)
        start += spans_per_iteration * SPAN
    return mass


@triton.jit(noinline=True)
def bound_top_mass(row: Row, least: tl.tensor, rule: Rule) -> tl.tuple:
    """Returns the least and the most mass of the top k, which all reach `least`, from the summaries alone.

    Any k tokens weigh no more than the top k, and fewer than k maxima are a step of bfloat16 above `least`.
    """
    above = tl.where(least > MINUS_INF, least + tl.abs(least) * 2.0**-7, MINUS_INF)
    counts = tl.zeros([THREADS, 4], tl.int32)
    low, high = tl.zeros([THREADS, 4], tl.float32), tl.zeros([THREADS, 4], tl.float32)
    start = tl.zeros([], tl.int32)
    while start < row.num_groups:
        for part in tl.static_range(SCAN_UNROLL):
            maxima = scan(row, row.summary.maxima, start + part * SCAN_WIDTH)
            shares = scan(row, row.summary.masses, start + part * SCAN_WIDTH)
            masses = masses_of(maxima, rule)
            counts += (maxima > above).to(tl.int32)
            low += tl.where(maxima > above, masses, 0.0)
            high += tl.where(maxima >= tl.maximum(least, LOWEST), masses * shares, 0.0)
        start += SCAN_UNROLL * SCAN_WIDTH
    low_mass = tl.where(tl.sum(counts) <= rule.top_k, tl.sum(low), 0.0)
    return low_mass * (1 - MASS_SLACK), tl.sum(high) * (1 + MASS_SLACK)


@triton.jit(noinline=True)
def bound_mass_before(row: Row, cut: Cut, rule: Rule) -> tl.tuple:
    """Returns the least and the most mass before a token, from the summaries of its row alone."""
    least, most = tl.zeros([THREADS, 4], tl.float32), tl.zeros([THREADS, 4], tl.float32)
    start = tl.zeros([], tl.int32)
    while start < row.num_groups:
        for part in tl.static_range(SCAN_UNROLL):
            maxima = scan(row, row.summary.maxima, start + part * SCAN_WIDTH)
            shares = scan(row, row.summary.masses, start + part * SCAN_WIDTH)
            masses = masses_of(maxima, rule)
            least += tl.where(maxima > cut.logit, masses, 0.0)
            may_reach = ranked_before(maxima, lowest_id(scanned(start + part * SCAN_WIDTH)) - 1, cut)
            most += tl.where(may_reach, masses * shares, 0.0)
        start += SCAN_UNROLL * SCAN_WIDTH
    return tl.sum(least) * (1 - MASS_SLACK), tl.sum(most) * (1 + MASS_SLACK) - masses_of(cut.logit, rule)


@triton.jit
def last_logit(
    row: Row, num_listed: tl.tensor, least: tl.tensor, total_mass: tl.tensor, rule: Rule
) -> tl.tensor:
    """Returns the logit of the last token that top-k and top-p keep, or -inf. It is at least `least`."""
    is_bfloat16: tl.constexpr = row.logits.dtype.element_ty == tl.bfloat16
    num_bits = tl.where(~row.is_adjusted & is_bfloat16, 16, 32)
    rank, step = tl.full([], -(2**31), tl.int32), tl.zeros([], tl.int32)
    while step < num_bits:
        trial = rank + (1 << (31 - step))
        value = float_of_rank(trial, num_bits)
        is_enough = value <= least
        if (value > least) & (value <= rule.best):
            count, mass = measure(row, num_listed, Cut(value, NO_ID), rule)
            is_enough = is_outside(count, mass, total_mass, rule)
        rank = tl.where(is_enough, trial, rank)
        step += 1
    return float_of_rank(rank, num_bits)


@triton.jit
def find_edge(
    row: Row, num_listed: tl.tensor, least: tl.tensor, total_mass: tl.tensor, rule: Rule
) -> tl.tuple:
    """Returns the logit and id of the `Cut` that ends the kept set, and the mass before it."""
    logit = last_logit(row, num_listed, least, total_mass, rule)
    # Bisects for the first id that is outside, among the ties. The last iteration measures there.
    low, high = tl.zeros([], tl.int32), tl.where(logit > MINUS_INF, row.vocab_size, 0)
    mass, is_open = total_mass, logit > MINUS_INF
    while is_open:
        is_open = high - low > 1
        trial = tl.where(is_open, (low + high) // 2, high)
        count, mass = measure(row, num_listed, Cut(logit, trial), rule)
        is_past = is_outside(count, mass, total_mass, rule) | ~is_open
        low, high = tl.where(is_past, low, trial), tl.where(is_past, trial, high)
    return logit, high, mass
