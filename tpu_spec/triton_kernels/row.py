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
    has_grammar: Any  # a constant, so the compiler drops the branch that is not taken
    is_adjusted: Any  # if so, `scratch.adjusted` takes the place of the logits and the grammar
    vocab_size: Any
    num_groups: Any
    spans: Any  # 0, 1, 2, ... for at least every span
    summary: Summary
    scratch: Scratch


@triton.jit
def raw_row(batch: Batch, slot: Slot) -> Row:
    scratch = scratch_at(slot.scratch, batch.vocab_size)
    return Row(
        row_of(batch.logits, slot.row),
        slot.scratch,
        tl.full([], False, tl.int1),
        tl.full([], False, tl.int1),
        batch.vocab_size,
        tl.cdiv(batch.vocab_size, SPAN) * LANES,
        tl.arange(0, batch.PADDED_SPANS),
        scratch.raw,
        scratch,
    )


@triton.jit
def drawn_row(batch: Batch, slot: Slot) -> Row:
    raw = raw_row(batch, slot)
    is_adjusted = raw.is_adjusted
    if batch.tables is not None:
        lists = setting(slot, "num_biases") | setting(slot, "num_bad_word_tokens")
        flags = setting(slot, "has_allowed_ids") | setting(slot, "has_penalties")
        is_adjusted = ((lists | flags) != 0) | holds_back_stops(slot)
    return Row(
        raw.logits,
        raw.grammar if batch.grammar is None else row_of(batch.grammar, slot.row),
        tl.full([], batch.grammar is not None, tl.int1),
        is_adjusted,
        raw.vocab_size,
        raw.num_groups,
        raw.spans,
        raw.scratch.drawn,
        raw.scratch,
    )


@triton.jit
def holds_back_stops(slot: Slot) -> tl.tensor:
    return setting(slot, "min_tokens_left") > slot.offset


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
def load_run(logits: tl.tensor, vocab_size: tl.tensor, start: tl.tensor, HEIGHT: tl.constexpr) -> tl.tensor:
    """Returns the logits from `start`, a multiple of 128, on, as f32[HEIGHT, 128]."""
    ids = ids_of_run(start, HEIGHT)
    # A large batch would otherwise push the summaries, and the next launch's code, out of the L2 cache.
    return tl.load(logits + ids, ids < vocab_size, MINUS_INF, eviction_policy="evict_first").to(tl.float32)


@triton.jit
def load_run_of(row: Row, start: tl.tensor, HEIGHT: tl.constexpr, ADJUSTED: tl.constexpr) -> tl.tensor:
    if ADJUSTED:
        run = load_run(row.scratch.adjusted, row.vocab_size, start, HEIGHT)
    else:
        run = load_run(row.logits, row.vocab_size, start, HEIGHT)
        if row.has_grammar:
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
def span_bests(row: Row, summary: Summary) -> tl.tensor:
    return tl.load(summary.span_bests + row.spans, row.spans * LANES < row.num_groups, MINUS_INF)


@triton.jit
def best_and_mass(row: Row, summary: Summary, scale: tl.tensor) -> tl.tuple:
    """Returns the best logit, and the mass of all tokens if it was summed, or -1 if there is a NaN."""
    bests = span_bests(row, summary)
    masses = tl.load(summary.span_masses + row.spans, row.spans * LANES < row.num_groups, 0.0)
    best = tl.max(bests)
    total = tl.sum(fixed(tl.where(masses > 0, masses * fast_exp((bests - best) * scale), 0.0)))
    return best, tl.where(tl.min(masses) < 0, -1.0, floating(total))


@triton.jit
def first_best(row: Row, best: tl.tensor) -> tl.tensor:
    span = tl.min(tl.where(span_bests(row, row.summary) == best, row.spans, NO_ID))
    ids = ids_of_run(span * SPAN, GROUP_SIZE)
    return tl.min(tl.where(load_tokens(row, ids) == best, ids, NO_ID))
