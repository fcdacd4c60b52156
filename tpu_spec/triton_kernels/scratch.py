"""A slot's scratch memory, through which the launches pass their findings on."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tpu_spec.core import noise
from tpu_spec.triton_kernels.noise import LANES, SPAN

LIST_CAPACITY = tl.constexpr(4096)
_NOTE_WORDS = tl.constexpr(32)


class Summary(NamedTuple):
    """Pointers to floats. A mass is relative to its own group's or span's best logit."""

    maxima: Any  # [groups]
    masses: Any  # [groups]
    span_bests: Any  # [spans]
    span_masses: Any  # [spans]; -1 marks a NaN


class TokenList(NamedTuple):
    logits: Any
    ids: Any


class Notes(NamedTuple):
    """Pointers to scalars."""

    result: Any  # i32: the token, or minus a status
    is_history_full: Any  # i32
    edge_id: Any  # i32: with `edge_logit`, the `Cut` that ends the kept set
    num_listed: Any  # i32: the shortlist's length, or -1
    passes: Any  # i32: the test of `block`
    is_mask_full: Any  # i32
    edge_logit: Any
    best: Any
    kept_mass: Any
    ratio: Any  # p / q of the slot's draft, or -1 without a usable q
    draft_best: Any
    draft_factor: Any  # turns the drafter's masses into the target's units


class Scratch(NamedTuple):
    notes: Notes
    listed: TokenList
    ranked: TokenList
    groups: Any  # i32[groups]: a list of their lowest ids
    bounds: Any  # f32[groups]
    drawn: Summary  # of the logits that are drawn from
    raw: Summary  # for raw logprobs
    draft: Summary
    adjusted: Any  # f32[spans * 4096]: written only for a request with masks, bias or penalties
    held_stops: Any  # f32[stop tokens]: their logits before `min_tokens` banned them


def words_per_slot(vocab_size: int, num_stop_tokens: int) -> int:
    per_span = 2 * noise.LANES + 3 * (2 * noise.LANES + 4) + noise.SPAN
    words = _NOTE_WORDS.value + 4 * LIST_CAPACITY.value + triton.cdiv(vocab_size, noise.SPAN) * per_span
    return triton.cdiv(words + num_stop_tokens, 32) * 32


@triton.jit
def notes_at(words: tl.tensor) -> Notes:
    floats = (words + 8).to(tl.pointer_type(tl.float32))
    return Notes(
        words,
        words + 1,
        words + 2,
        words + 3,
        words + 4,
        words + 5,
        floats,
        floats + 1,
        floats + 2,
        floats + 3,
        floats + 4,
        floats + 5,
    )


@triton.jit
def _summary_at(floats: tl.tensor, num_spans: tl.tensor) -> Summary:
    spans = floats + 2 * LANES * num_spans
    return Summary(floats, floats + LANES * num_spans, spans, spans + num_spans)


@triton.jit
def scratch_at(words: tl.tensor, vocab_size: tl.tensor) -> Scratch:
    num_spans = tl.cdiv(vocab_size, SPAN)
    ids = words + _NOTE_WORDS
    groups = ids + 2 * LIST_CAPACITY
    logits = (groups + LANES * num_spans).to(tl.pointer_type(tl.float32))
    bounds = logits + 2 * LIST_CAPACITY
    adjusted = bounds + LANES * num_spans
    summaries = adjusted + SPAN * num_spans
    summary_words = (2 * LANES + 4) * num_spans  # keeps each aligned for 16-byte loads
    return Scratch(
        notes_at(words),
        TokenList(logits, ids),
        TokenList(logits + LIST_CAPACITY, ids + LIST_CAPACITY),
        groups,
        bounds,
        _summary_at(summaries, num_spans),
        _summary_at(summaries + summary_words, num_spans),
        _summary_at(summaries + 2 * summary_words, num_spans),
        adjusted,
        summaries + 3 * summary_words,
    )
