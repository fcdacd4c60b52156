"""Reads a slot's logits, as they are drawn from or as the model gave them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tpu_spec.triton_kernels.batch import Batch, Slot, row_of, setting
from tpu_spec.triton_kernels.noise import GROUP_SIZE, LANES, SPAN
from tpu_spec.triton_kernels.ranking import MINUS_INF, NO_ID, fast_exp, fixed, floating
from tpu_spec.triton_kernels.scratch import Scratch, Summary, scratch_at


class Row(NamedTuple):
    logits: Any  # a pointer to the caller's
    grammar: Any  # a pointer to its bitmask
    has_grammar: Any
    is_adjusted: Any  # if so, `scratch.adjusted` takes the place of the logits and the grammar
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
    return Row(logits, slot.scratch, never, never, batch.vocab_size, num_groups, summary, scratch)


@triton.jit
def drawn_row(batch: Batch, slot: Slot) -> Row:
    raw = raw_row(batch, slot)
    lists = setting(slot, "num_biases") | setting(slot, "num_bad_word_tokens")
    flags = setting(slot, "has_allowed_ids") | setting(slot, "has_penalties")
    return Row(
        raw.logits,
        raw.grammar if batch.grammar is None else row_of(batch.grammar, slot.row),
        tl.full([], batch.grammar is not None, tl.int1),
        ((lists | flags) != 0) | holds_back_stops(slot) | may_be_forced(slot),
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
    return tl.where(logits != logits, logits, MINUS_INF)


@triton.jit
def has_bit(words: tl.tensor, token_ids: tl.tensor, is_wanted: tl.tensor) -> tl.tensor:
    return (tl.load(words + (token_ids >> 5), is_wanted, 0) >> (token_ids & 31)) & 1 != 0


@triton.jit
def bits_of_run(
    words: tl.tensor, num_words: tl.tensor, start: tl.tensor, HEIGHT: tl.constexpr, FILL: tl.constexpr
) -> tl.tensor:  # bool[HEIGHT, 128]
    index = start // 32 + tl.arange(0, HEIGHT * LANES // 32)
    run = tl.load(words + index, index < num_words, FILL)
    return tl.reshape((run[:, None] >> tl.arange(0, 32)[None, :]) & 1 != 0, [HEIGHT, LANES])


@triton.jit
def ids_of_run(start: tl.tensor, HEIGHT: tl.constexpr) -> tl.tensor:  # i32[HEIGHT, 128]
    return tl.multiple_of(start, LANES) + tl.arange(0, HEIGHT)[:, None] * LANES + tl.arange(0, LANES)[None, :]


@triton.jit
def load_run(row: Row, start: tl.tensor, HEIGHT: tl.constexpr, ADJUSTED: tl.constexpr) -> tl.tensor:
    """Returns the logits from `start`, a multiple of 128, on, as f32[HEIGHT, 128]."""
    ids, logits = ids_of_run(start, HEIGHT), row.scratch.adjusted if ADJUSTED else row.logits
    # A large batch would otherwise push the summaries, and the next launch's code, out of the L2 cache.
    run = tl.load(logits + ids, ids < row.vocab_size, MINUS_INF, eviction_policy="evict_first").to(tl.float32)
    if not ADJUSTED and row.has_grammar:
        is_allowed = bits_of_run(row.grammar, tl.cdiv(row.vocab_size, 32), start, HEIGHT, 0)
        run = tl.where(is_allowed, run, banned(run))
    return run


@triton.jit
def load_tokens(row: Row, ids: tl.tensor) -> tl.tensor:
    is_token = ids < row.vocab_size
    if row.is_adjusted:
        logits = tl.load(row.scratch.adjusted + ids, is_token, MINUS_INF)
    else:
        logits = tl.load(row.logits + ids, is_token, MINUS_INF).to(tl.float32)
        if row.has_grammar:
            logits = tl.where(has_bit(row.grammar, ids, is_token), logits, MINUS_INF)
    return logits


@triton.jit
def span_bests(batch: Batch, row: Row) -> tl.tensor:
    spans = tl.arange(0, batch.PADDED_SPANS)
    return tl.load(row.summary.span_bests + spans, spans * LANES < row.num_groups, MINUS_INF)


@triton.jit
def best_and_mass(batch: Batch, row: Row, scale: tl.tensor) -> tl.tuple:
    """Returns the best logit, and the mass of all tokens if it was summed, or -1 if there is a NaN."""
    bests, spans = span_bests(batch, row), tl.arange(0, batch.PADDED_SPANS)
    masses = tl.load(row.summary.span_masses + spans, spans * LANES < row.num_groups, 0.0)
    best = tl.max(bests)
    flags = tl.max(tl.where(masses < 0, 2, (masses > 0).to(tl.int32)))
    total = tl.where(flags == 2, -1.0, 0.0)
    if flags == 1:
        total = floating(tl.sum(fixed(tl.where(masses > 0, masses * fast_exp((bests - best) * scale), 0.0))))
    return best, total


@triton.jit
def first_best(batch: Batch, row: Row, best: tl.tensor) -> tl.tensor:
    span = tl.min(tl.where(span_bests(batch, row) == best, tl.arange(0, batch.PADDED_SPANS), NO_ID))
    ids = ids_of_run(span * SPAN, GROUP_SIZE)
    return tl.min(tl.where(load_tokens(row, ids) == best, ids, NO_ID))
