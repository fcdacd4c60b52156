"""Reads a slot's logits, as they are drawn from or as the model gave them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tpu_spec.triton_kernels.batch import Batch, Slot, float_setting, row_of, setting
from tpu_spec.triton_kernels.noise import GROUP_SIZE, LANES, SPAN
from tpu_spec.triton_kernels.ranking import MINUS_INF, NO_ID, fast_exp, fixed, floating
from tpu_spec.triton_kernels.scratch import SPAN_WORDS, Scratch, Summary, scratch_at

# Logits that stayed in the L2 cache would push out a large batch's summaries, and the next launch's code.
LAST_READ, READ_AGAIN = tl.constexpr("evict_first"), tl.constexpr("")


class Row(NamedTuple):
    logits: Any  # a pointer to the caller's
    grammar: Any  # a pointer to its bitmask
    has_grammar: Any
    is_adjusted: Any  # if so, `scratch.marks` take the place of the grammar
    repetition_factors: Any  # for a positive logit, and for any other
    vocab_size: Any
    num_groups: Any
    summary: Summary
    scratch: Scratch


@triton.jit
def raw_row(batch: Batch, slot: Slot) -> Row:
    scratch = scratch_at(slot.scratch, batch.vocab_size)
    return _plain_row(batch, slot, row_of(batch.logits, slot.row), scratch.raw, scratch)


@triton.jit
def draft_row(batch: Batch, slot: Slot) -> Row:
    scratch = scratch_at(slot.scratch, batch.vocab_size)
    return _plain_row(batch, slot, draft_logits_of(batch, slot), scratch.draft, scratch)


@triton.jit
def _plain_row(batch: Batch, slot: Slot, logits: tl.tensor, summary: Summary, scratch: Scratch) -> Row:
    never, num_groups = tl.full([], False, tl.int1), tl.cdiv(batch.vocab_size, SPAN) * LANES
    one = tl.full([], 1.0, tl.float32)
    return Row(logits, slot.scratch, never, never, (one, one), batch.vocab_size, num_groups, summary, scratch)


@triton.jit
def drawn_row(batch: Batch, slot: Slot) -> Row:
    raw = raw_row(batch, slot)
    lists = setting(slot, "num_biases") | setting(slot, "num_bad_word_tokens")
    flags = setting(slot, "has_allowed_ids") | setting(slot, "has_penalties")
    penalty = float_setting(slot, "repetition_penalty")
    return Row(
        raw.logits,
        raw.grammar if batch.grammar is None else row_of(batch.grammar, slot.row),
        tl.full([], batch.grammar is not None, tl.int1),
        ((lists | flags) != 0) | holds_back_stops(slot) | may_be_forced(slot),
        (tl.div_rn(1.0, penalty), penalty),
        raw.vocab_size,
        raw.num_groups,
        raw.scratch.drawn,
        raw.scratch,
    )


@triton.jit
def draft_logits_of(batch: Batch, slot: Slot) -> tl.tensor:
    return row_of(batch.draft_logits, slot.request * batch.NUM_DRAFTS + slot.offset)


@triton.jit
def holds_back_stops(slot: Slot) -> tl.tensor:
    return setting(slot, "min_tokens_left") > slot.offset


@triton.jit
def may_be_forced(slot: Slot) -> tl.tensor:
    """A draft adds at most one thinking token, so a request is not adjusted until its budget is near."""
    budget = setting(slot, "thinking_token_budget")
    is_near = (budget >= 0) & (setting(slot, "num_thinking_tokens") + slot.offset >= budget)
    return is_near | (setting(slot, "has_trace") != 0)


@triton.jit
def banned(logits: tl.tensor) -> tl.tensor:
    """A NaN survives every mask: it fails its row whatever else the request asks for."""
    return tl.minimum(logits, MINUS_INF, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def repeated(row: Row, logits: tl.tensor) -> tl.tensor:
    return logits * tl.where(logits > 0, row.repetition_factors[0], row.repetition_factors[1])


@triton.jit
def has_bit(words: tl.tensor, token_ids: tl.tensor, is_wanted: tl.tensor) -> tl.tensor:
    return (tl.load(words + (token_ids >> 5), is_wanted, 0) >> (token_ids & 31)) & 1 != 0


@triton.jit
def places_in_span(RUN: tl.constexpr = 0) -> tl.tensor:  # i32[32, 128]
    """Added to a pointer last, they cost no register. A thread loads `RUN` at once, or for 0 all it can."""
    places = tl.arange(0, GROUP_SIZE)[:, None] * LANES + tl.arange(0, LANES)[None, :]
    return places if RUN == 0 else tl.max_contiguous(places, [1, RUN])


@triton.jit
def read_span(
    row: Row, start: tl.tensor, RUN: tl.constexpr = 0, EVICTION: tl.constexpr = LAST_READ
) -> tl.tensor:  # [32, 128]
    """Returns the caller's logits from `start` on, in their own dtype."""
    start, places = start // SPAN * SPAN, places_in_span(RUN)  # shows the compiler its alignment
    is_token = places < row.vocab_size - start
    return tl.load(row.logits + start + places, is_token, MINUS_INF, eviction_policy=EVICTION)


@triton.jit
def as_drawn(
    row: Row, given: tl.tensor, start: tl.tensor, ADJUSTED: tl.constexpr, RUN: tl.constexpr = 0
) -> tl.tensor:
    """Takes what `read_span` gave to the row's own logits, f32[32, 128].

    A thread loads the word of bits for each run of tokens that it holds, so no tile changes its layout.
    """
    run: tl.constexpr = 128 // given.dtype.primitive_bitwidth if RUN == 0 else RUN
    firsts, logits = tl.arange(0, SPAN // run)[:, None] * run, given.to(tl.float32)
    exists, bits = firsts < row.vocab_size - start, 1 << ((firsts + tl.arange(0, run)[None, :]) & 31)
    if ADJUSTED:
        marks = tl.load(row.scratch.marks + start // 32 + (firsts >> 5), exists, 0)
        patches = row.scratch.patches + start + places_in_span(RUN)
        logits = _marked(row, logits, _flags(marks, bits), _flags(marks >> 32, bits), patches)
    elif row.has_grammar:
        is_allowed = _flags(tl.load(row.grammar + start // 32 + (firsts >> 5), exists, 0), bits)
        logits = tl.where(is_allowed, logits, banned(logits))
    return logits


@triton.jit
def _flags(words: tl.tensor, bits: tl.tensor) -> tl.tensor:  # bool[32, 128]
    return tl.reshape(words.to(tl.int32) & bits != 0, [GROUP_SIZE, LANES])


@triton.jit
def _marked(
    row: Row, logits: tl.tensor, is_low: tl.tensor, is_high: tl.tensor, patches: tl.tensor
) -> tl.tensor:
    logits = tl.where(is_high, banned(logits), tl.where(is_low, repeated(row, logits), logits))
    return tl.load(patches, is_low & is_high, logits)


@triton.jit
def load_span(row: Row, start: tl.tensor, ADJUSTED: tl.constexpr) -> tl.tensor:  # f32[32, 128]
    return as_drawn(row, read_span(row, start), start, ADJUSTED)


@triton.jit
def load_adjusted(
    row: Row, ids: tl.tensor, is_wanted: tl.tensor, lines: tl.tensor = 0, EVICTION: tl.constexpr = READ_AGAIN
) -> tl.tensor:
    """Loads the tokens that stand `lines` of 128 after these ids."""
    logits = tl.load(row.logits + ids + lines * LANES, is_wanted, MINUS_INF, eviction_policy=EVICTION).to(
        tl.float32
    )
    marks, bits = (
        tl.load(row.scratch.marks + (ids >> 5) + lines * (LANES // 32), is_wanted, 0),
        1 << (ids & 31),
    )
    is_low, is_high = marks.to(tl.int32) & bits != 0, (marks >> 32).to(tl.int32) & bits != 0
    return _marked(row, logits, is_low, is_high, row.scratch.patches + ids + lines * LANES)


@triton.jit
def load_tokens(row: Row, ids: tl.tensor, lines: tl.tensor = 0) -> tl.tensor:
    is_token = lines * LANES < row.vocab_size - ids
    if row.is_adjusted:
        logits = load_adjusted(row, ids, is_token, lines)
    else:
        logits = tl.load(row.logits + ids + lines * LANES, is_token, MINUS_INF).to(tl.float32)
        if row.has_grammar:
            logits = tl.where(has_bit(row.grammar, ids + lines * LANES, is_token), logits, MINUS_INF)
    return logits


@triton.jit
def of_spans(row: Row, spans: tl.tensor, WORD: tl.constexpr, FILL: tl.constexpr) -> tl.tensor:
    return tl.load(row.summary.spans + spans * SPAN_WORDS + WORD, spans * LANES < row.num_groups, FILL)


@triton.jit
def span_bests(batch: Batch, row: Row) -> tl.tensor:
    return of_spans(row, tl.arange(0, batch.PADDED_SPANS), 0, MINUS_INF)


@triton.jit
def best_and_mass(batch: Batch, row: Row, scale: tl.tensor) -> tl.tuple:
    """Returns the best logit, and the mass of all tokens if it was summed, or -1 if there is a NaN."""
    bests, masses = span_bests(batch, row), of_spans(row, tl.arange(0, batch.PADDED_SPANS), 1, 0.0)
    best = tl.max(bests)
    flags = tl.max(tl.where(masses < 0, 2, (masses > 0).to(tl.int32)))
    total = tl.where(flags == 2, -1.0, 0.0)
    if flags == 1:
        total = floating(tl.sum(fixed(tl.where(masses > 0, masses * fast_exp((bests - best) * scale), 0.0))))
    return best, total


@triton.jit
def first_best(batch: Batch, row: Row, best: tl.tensor) -> tl.tensor:
    span = tl.min(tl.where(span_bests(batch, row) == best, tl.arange(0, batch.PADDED_SPANS), NO_ID))
    ids = span * SPAN + places_in_span()
    return tl.min(tl.where(load_tokens(row, ids) == best, ids, NO_ID))
