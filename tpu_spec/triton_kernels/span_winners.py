"""A small batch leaves most of the card idle, so each span makes all its noise and notes its own winner.

A key holds a perturbed score in fixed point, above the token's place in its span. The notes decide a draw
only by a margin wider than their rounding, so the token is the one that a large batch draws.
"""

import triton
import triton.language as tl

from tpu_spec.triton_kernels.batch import Batch, Slot, key_of
from tpu_spec.triton_kernels.noise import LANES, SPAN, gumbel
from tpu_spec.triton_kernels.ranking import INF, MINUS_INF, NO_ID, Cut, Rule, passes_min_p, ranked_before
from tpu_spec.triton_kernels.row import Row, load_tokens, of_spans, places_in_span
from tpu_spec.triton_kernels.scratch import SPAN_WORDS
from tpu_spec.triton_kernels.shortlist import SMALL_K

_STEP = tl.constexpr(2.0**-14)
# Added to a score between -32 and 32, it leaves the score's steps in the float's 20 lowest bits.
_TO_STEPS = tl.constexpr(768.0)
_NO_KEY = tl.constexpr(-1 << 31)


@triton.jit
def _note(row: Row, span: tl.tensor, first: tl.tensor, second: tl.tensor) -> None:
    words = row.summary.spans.to(tl.pointer_type(tl.int32)) + span * SPAN_WORDS
    tl.store(words + 2, first)
    tl.store(words + 3, second)


@triton.jit
def note_no_winner(row: Row, span: tl.tensor) -> None:
    _note(row, span, _NO_KEY, _NO_KEY)


@triton.jit
def note_winner(
    batch: Batch, slot: Slot, row: Row, span: tl.tensor, logits: tl.tensor, best: tl.tensor, rule: Rule
) -> None:
    """Notes the two best keys. A greedy draw notes a place, and a short top-k list nothing."""
    key, ids, places = key_of(batch, slot), span * SPAN + places_in_span(), places_in_span()
    first, second = tl.full([], _NO_KEY, tl.int32), tl.full([], _NO_KEY, tl.int32)
    if (rule.scale == 0) | (best == INF):
        first = tl.min(tl.where(logits == best, places, SPAN - 1))
    elif (rule.top_k == 0) | (rule.top_k > SMALL_K):
        noise = gumbel(key, ids, span * SPAN + tl.arange(0, LANES)[None, :])
        scores = (logits - tl.where(best > MINUS_INF, best, 0.0)) * rule.scale + noise
        keys = (tl.maximum(scores, -31.0) + _TO_STEPS).to(tl.int32, bitcast=True) * SPAN + places
        first = tl.max(keys)
        second = tl.max(tl.where(keys == first, _NO_KEY, keys))
    _note(row, span, first, second)


@triton.jit
def _keys(row: Row, spans: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    return of_spans(row, spans, WORD, 0.0).to(tl.int32, bitcast=True)


@triton.jit
def first_best(row: Row, best: tl.tensor, PADDED_SPANS: tl.constexpr) -> tl.tensor:
    spans = tl.arange(0, PADDED_SPANS)
    places = _keys(row, spans, 2)
    ids = 2 * (spans * SPAN + (places & (SPAN - 1))) + (places == _NO_KEY).to(tl.int32)
    found = tl.min(tl.where(of_spans(row, spans, 0, MINUS_INF) == best, ids, NO_ID))
    token_id = found >> 1
    if found & 1:  # the span has no note
        members = token_id + places_in_span()
        token_id = tl.min(tl.where(load_tokens(row, members) == best, members, NO_ID))
    return token_id


@triton.jit
def noted_winner(row: Row, cut: Cut, rule: Rule, PADDED_SPANS: tl.constexpr) -> tl.tensor:
    """Returns the winner before `cut`, or for None of all tokens. `NO_ID` if the notes leave it open."""
    spans = tl.arange(0, PADDED_SPANS)
    first, second = _keys(row, spans, 2), _keys(row, spans, 3)
    offsets = (of_spans(row, spans, 0, MINUS_INF) - rule.best) * rule.scale
    ids, scores = spans * SPAN + (first & (SPAN - 1)), (first >> 12) * _STEP + offsets
    if cut is not None:
        logits = load_tokens(row, tl.where(first == _NO_KEY, NO_ID, ids))
        scores = tl.where(ranked_before(logits, ids, cut) & passes_min_p(logits, rule), scores, MINUS_INF)
    rivals = tl.where(first == _NO_KEY, INF, (second >> 12) * _STEP + offsets)
    least = tl.max(tl.maximum(scores, rivals)) - 4 * _STEP
    # The high bits count what comes near the top, and the low ones name it if it is alone.
    counts = (scores >= least).to(tl.int64) + 2 * (rivals >= least).to(tl.int64)
    total = tl.sum(counts << 40 | tl.where(scores >= least, ids, 0))
    return tl.where(total >> 40 == 1, total.to(tl.int32), NO_ID)
