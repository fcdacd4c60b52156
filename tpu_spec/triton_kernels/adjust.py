"""Masks, bias and penalties for one span. The logits stay where they are: this writes marks and patches.

Each stage reads what other threads wrote in the one before, hence the barriers.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tpu_spec.metadata import layout
from tpu_spec.triton_kernels.batch import (
    FIRST_STOP_COLUMN,
    Batch,
    Slot,
    drafts_at,
    float_setting,
    row_of,
    setting,
)
from tpu_spec.triton_kernels.noise import IS_INTERPRETED, SPAN
from tpu_spec.triton_kernels.ranking import MINUS_INF
from tpu_spec.triton_kernels.row import (
    Row,
    banned,
    has_bit,
    holds_back_stops,
    load_adjusted,
    may_be_forced,
    repeated,
)
from tpu_spec.triton_kernels.thinking import appended, load_progress, next_of_forced_end

_ENTRIES = tl.constexpr(64)
_OUTPUTS = tl.constexpr(256)
_PLACE_SHIFT = tl.constexpr(layout.WORD_PLACE_SHIFT)
_ID_MASK = tl.constexpr(layout.MAX_VOCAB_SIZE - 1)


@triton.jit
def adjust_span(batch: Batch, slot: Slot, row: Row, span: tl.tensor) -> None:
    forced, is_history_full = tl.full([], -1, tl.int32), tl.full([], False, tl.int1)
    outputs = _load_outputs(batch, slot, tl.zeros([], tl.int32))  # early, so that it overlaps the next loads
    if may_be_forced(slot):
        forced = _forced_token(batch, slot)
    _write_marks(batch, slot, row, span, forced)
    _add_bias(batch, slot, row, span)
    if setting(slot, "has_penalties") != 0:
        is_history_full = _penalise_outputs(batch, slot, row, span, outputs)
    tl.store(row.scratch.notes.is_history_full, is_history_full.to(tl.int32), span == 0)
    if forced < 0:
        _ban_bad_words(batch, slot, row, span)
    if holds_back_stops(slot):
        _move_stops(batch, slot, row, span, forced, False)


@triton.jit
def release_stops(batch: Batch, slot: Slot, row: Row, span: tl.tensor) -> None:
    """Undoes `min_tokens`, for a row in which it left nothing."""
    _move_stops(batch, slot, row, span, -1, True)


@triton.jit
def _is_in(row: Row, span: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    return (token_ids >= span * SPAN) & (token_ids < tl.minimum(span * SPAN + SPAN, row.vocab_size))


@triton.jit
def _patch(row: Row, ids: tl.tensor, logits: tl.tensor, is_due: tl.tensor) -> None:
    tl.debug_barrier()  # several warps may hold one entry, and all must have read it
    tl.store(row.scratch.patches + ids, logits, is_due)
    bits = tl.full(ids.shape, 1 << 32 | 1, tl.int64) << (ids & 31)
    tl.atomic_or(row.scratch.marks + (ids >> 5), bits, is_due, sem="relaxed", scope="cta")
    tl.debug_barrier()


@triton.jit
def _in_prompt(batch: Batch, slot: Slot, token_ids: tl.tensor, is_wanted: tl.tensor) -> tl.tensor:
    prompts = batch.tables.in_prompt
    return has_bit(row_of(prompts, slot.request), token_ids, is_wanted & (token_ids >> 5 < prompts.stride))


@triton.jit
def _write_marks(batch: Batch, slot: Slot, row: Row, span: tl.tensor, forced: tl.tensor) -> None:
    """A forced token is free of the grammar and the allowed ids, and bans all the others."""
    disallowed, prompts = batch.tables.disallowed, batch.tables.in_prompt
    words = span * (SPAN // 32) + tl.arange(0, SPAN // 32)
    in_prompt = tl.load(row_of(prompts, slot.request) + words, words < prompts.stride, 0)
    bans = tl.zeros(words.shape, tl.int32)
    if setting(slot, "has_allowed_ids") != 0:
        bans = tl.load(row_of(disallowed, slot.request) + words, words < disallowed.stride, -1)
    if row.has_grammar:
        bans |= ~tl.load(row.grammar + words, words * 32 < row.vocab_size, 0)
    if forced >= 0:
        bans = ~tl.where(words == forced >> 5, 1 << (forced & 31), 0)
    tl.store(row.scratch.marks + words, bans.to(tl.int64) << 32 | (in_prompt & ~bans).to(tl.uint32))
    tl.debug_barrier()


@triton.jit
def _forced_token(batch: Batch, slot: Slot) -> tl.tensor:
    """Returns the token that a trace or a spent thinking budget forces after the slot's drafts, or -1."""
    tags, progress = row_of(batch.tables.thinking_tags, slot.request), load_progress(slot.settings)
    if batch.NUM_DRAFTS > 0:
        place = tl.zeros([], tl.int32)
        while place < slot.offset:
            progress = appended(progress, tags, drafts_at(batch, slot, place))
            place += 1
    trace, num_left = batch.tables.trace, setting(slot, "max_tokens_left") - slot.offset
    is_traced = (setting(slot, "has_trace") != 0) & (num_left > 0) & (num_left <= trace.stride)
    forced = tl.load(row_of(trace, slot.request) + num_left - 1, is_traced, -1)
    budget = setting(slot, "thinking_token_budget")
    if (budget >= 0) & (progress.num_thinking_tokens >= budget):
        forced = next_of_forced_end(progress, tags)
    return forced


@triton.jit
def _add_bias(batch: Batch, slot: Slot, row: Row, span: tl.tensor) -> None:
    count, start = setting(slot, "num_biases"), tl.zeros([], tl.int32)
    while start < count:
        entries = start + tl.arange(0, _ENTRIES)
        ids = tl.load(row_of(batch.tables.bias_ids, slot.request) + entries, entries < count, -1)
        bias = tl.load(row_of(batch.tables.bias_values, slot.request) + entries, entries < count, 0.0)
        is_due = _is_in(row, span, ids)
        # From the raw logit, because the bias comes before the prompt's penalty.
        logits = tl.load(row.logits + ids, is_due, 0.0).to(tl.float32)
        is_banned = (bias == MINUS_INF) | (load_adjusted(row, ids, is_due) == MINUS_INF)
        logits = tl.where(is_banned, banned(logits), logits + bias)
        _patch(
            row, ids, tl.where(_in_prompt(batch, slot, ids, is_due), repeated(row, logits), logits), is_due
        )
        start += _ENTRIES


@triton.jit
def _penalise(
    batch: Batch, slot: Slot, row: Row, ids: tl.tensor, counts: tl.tensor, is_due: tl.tensor
) -> None:
    is_repeated, logits = _in_prompt(batch, slot, ids, is_due), load_adjusted(row, ids, is_due)
    logits = tl.where(is_repeated, logits, repeated(row, logits))
    per_use = -float_setting(slot, "frequency_penalty") * counts
    # A plain sum would be fused with a product, and round unlike the reference's.
    logits = logits + per_use if IS_INTERPRETED else libdevice.add_rn(logits, per_use)
    _patch(row, ids, logits - float_setting(slot, "presence_penalty"), is_due)


@triton.jit
def _load_outputs(batch: Batch, slot: Slot, start: tl.tensor) -> tl.tuple:
    entries, ids, counts = start + tl.arange(0, _OUTPUTS), batch.tables.output_ids, batch.tables.output_counts
    is_entry = entries < tl.minimum(setting(slot, "num_distinct_outputs"), ids.stride)
    return (
        tl.load(row_of(ids, slot.request) + entries, is_entry, -1),
        tl.load(row_of(counts, slot.request) + entries, is_entry, 0),
    )


@triton.jit
def _penalise_outputs(batch: Batch, slot: Slot, row: Row, span: tl.tensor, outputs: tl.tuple) -> tl.tensor:
    """Counts the drafts before the slot as output too. Returns whether the history has overflowed."""
    capacity = batch.tables.output_ids.stride
    num_distinct = setting(slot, "num_distinct_outputs")
    places = tl.arange(0, triton.next_power_of_2(batch.NUM_DRAFTS + 1))
    drafts = tl.where(places < slot.offset, drafts_at(batch, slot, places), -2)
    is_twin = drafts[:, None] == drafts[None, :]
    is_new = (drafts >= 0) & (tl.min(tl.where(is_twin, places[None, :], places[:, None]), axis=1) == places)

    count, start = tl.minimum(num_distinct, capacity), tl.zeros([], tl.int32)
    while start < count:
        ids, counts = outputs
        start += _OUTPUTS
        if start < count:
            outputs = _load_outputs(batch, slot, start)
        if batch.NUM_DRAFTS > 0:
            matches = (drafts[:, None] == ids[None, :]).to(tl.int32)
            counts += tl.sum(matches, axis=0)
            is_new &= tl.sum(matches, axis=1) == 0
        _penalise(batch, slot, row, ids, counts, _is_in(row, span, ids))
    if batch.NUM_DRAFTS > 0:
        repeats = tl.sum(is_twin.to(tl.int32), axis=1)
        _penalise(batch, slot, row, drafts, repeats, is_new & _is_in(row, span, drafts))
        num_distinct += tl.sum(is_new.to(tl.int32))
    return num_distinct > capacity


@triton.jit
def _ban_bad_words(batch: Batch, slot: Slot, row: Row, span: tl.tensor) -> None:
    """Bans the last token of each word whose other tokens end the output."""
    words, recent = row_of(batch.tables.bad_words, slot.request), batch.tables.recent_outputs
    count, start = setting(slot, "num_bad_word_tokens"), tl.zeros([], tl.int32)
    while start < count:
        entries = start + tl.arange(0, _ENTRIES)
        last = tl.load(words + entries, entries < count, 0)
        ids = last & _ID_MASK
        is_due = (last >> _PLACE_SHIFT == 1) & _is_in(row, span, ids)
        goes_on, age = is_due, tl.zeros([], tl.int32)
        while tl.max(goes_on.to(tl.int32)) > 0:
            earlier = tl.load(words + entries - age - 1, goes_on & (entries > age), 0)
            is_output = (age >= slot.offset) & (age - slot.offset < recent.stride)
            output = tl.load(row_of(recent, slot.request) + age - slot.offset, is_output, 0) - 1
            seen = tl.where(age < slot.offset, drafts_at(batch, slot, slot.offset - 1 - age), output)
            goes_on &= earlier >> _PLACE_SHIFT == age + 2
            is_due &= ~goes_on | (earlier & _ID_MASK == seen)
            goes_on &= is_due
            age += 1
        _patch(row, ids, banned(load_adjusted(row, ids, is_due)), is_due)
        start += _ENTRIES


@triton.jit
def _move_stops(
    batch: Batch, slot: Slot, row: Row, span: tl.tensor, forced: tl.tensor, RELEASE: tl.constexpr
) -> None:
    count, start = batch.packed.stride - FIRST_STOP_COLUMN, tl.zeros([], tl.int32)
    while start < count:
        entries = start + tl.arange(0, _ENTRIES)
        ids = tl.load(slot.settings + FIRST_STOP_COLUMN + entries, entries < count, -1)
        is_due = _is_in(row, span, ids)
        if RELEASE:
            logits = tl.load(row.scratch.held_stops + entries, is_due, 0.0)
        else:
            logits = load_adjusted(row, ids, is_due)
            tl.store(row.scratch.held_stops + entries, logits, is_due)
            logits = tl.where(ids == forced, logits, banned(logits))
        _patch(row, ids, logits, is_due)
        start += _ENTRIES
