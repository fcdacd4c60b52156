"""A slot's scratch memory, through which the launches pass their findings on."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tpu_spec.core import noise
from tpu_spec.triton_kernels.noise import LANES, SPAN

LIST_CAPACITY = tl.constexpr(4096)
SPAN_WORDS = tl.constexpr(4)
_NOTE_WORDS = tl.constexpr(32)


class Summary(NamedTuple):
    """Pointers to floats. A mass is relative to its own group's or span's best logit."""

    maxima: Any  # [groups]
    masses: Any  # [groups]
    spans: Any  # [spans, SPAN_WORDS]: the best logit, the mass or -1 for a NaN, and two `span_winners` keys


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
    ranked: TokenList  # shares its words with the next two
    groups: Any  # i32[groups]: a list of their lowest ids
    bounds: Any  # f32[groups]
    drawn: Summary  # of the logits that are drawn from
    raw: Summary  # for raw logprobs; it has no masses
    draft: Summary  # it has only spans
    # For a request with masks, bias or penalties, an i64 for every 32 tokens. A token's bit in the low half
    # gives it the repetition penalty, and its bit in the high half bans it. With both, it has a patch.
    marks: Any
    patches: Any  # f32[V]: a token's adjusted logit. Few are ever written or read
    held_stops: Any  # f32[stop tokens]: their logits before `min_tokens` banned them


def words_per_slot(vocab_size: int, num_stop_tokens: int) -> int:
    num_spans, list_words = triton.cdiv(vocab_size, noise.SPAN), 2 * LIST_CAPACITY.value
    lists = list_words + max(list_words, 2 * noise.LANES * num_spans)
    words = _NOTE_WORDS.value + lists + (5 * noise.LANES + 3 * SPAN_WORDS.value) * num_spans
    return triton.cdiv(words + vocab_size + num_stop_tokens, 32) * 32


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
def scratch_at(words: tl.tensor, vocab_size: tl.tensor) -> Scratch:
    num_spans = tl.cdiv(vocab_size, SPAN)
    num_groups, span_words = LANES * num_spans, SPAN_WORDS * num_spans
    listed = words + _NOTE_WORDS
    floats: tl.constexpr = tl.pointer_type(tl.float32)
    shared = listed + 2 * LIST_CAPACITY
    marks = shared + LANES * tl.maximum(2 * LIST_CAPACITY // LANES, 2 * num_spans)
    maxima = (marks + 2 * num_groups).to(floats)
    spans = maxima + 3 * num_groups
    return Scratch(
        notes_at(words),
        TokenList((listed + LIST_CAPACITY).to(floats), listed),
        TokenList((shared + LIST_CAPACITY).to(floats), shared),
        shared,
        (shared + num_groups).to(floats),
        Summary(maxima, maxima + num_groups, spans),
        Summary(maxima + 2 * num_groups, maxima, spans + span_words),
        Summary(maxima, maxima, spans + 2 * span_words),
        marks.to(tl.pointer_type(tl.int64)),
        spans + 3 * span_words,
        spans + 3 * span_words + vocab_size,
    )
