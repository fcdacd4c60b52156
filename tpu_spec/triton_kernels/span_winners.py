"""A small batch leaves most of the card idle, so each span makes all its noise and notes its own winner.

A key holds a perturbed score in fixed point, above the token's place in its span. The notes decide a draw
only by a margin wider than their rounding, so the token is the one that a large batch draws.
"""

import triton
import triton.language as tl

from tpu_spec.triton_kernels.noise import LANES, SPAN, gumbel
from tpu_spec.triton_kernels.ranking import INF, MINUS_INF, NO_ID, Cut, Rule, passes_min_p, ranked_before
from tpu_spec.triton_kernels.row import Row, load_tokens, of_spans, places_in_span
from tpu_spec.triton_kernels.scratch import SPAN_WORDS
from tpu_spec.triton_kernels.shortlist import SMALL_K

_STEP = tl.constexpr(2.0**-14)
# Added to a score between -32 and 32, it leaves the score's steps in the float's 20 lowest bits.
_TO_STEPS = tl.constexpr(768.0)
_LARGEST_SCORE = tl.constexpr(2.0**16)  # past it float32 is too coarse for the notes to decide much
_NO_KEY = tl.constexpr(-1 << 31)


@triton.jit
def note_winner(
    row: Row, span: tl.tensor, logits: tl.tensor, best: tl.tensor, rule: Rule, key: tl.tuple
) -> None:
    """Notes the two best keys. A greedy draw notes a place. Without a `key`, or for a short top k, none."""
    first, second = tl.full([], _NO_KEY, tl.int32), tl.full([], _NO_KEY, tl.int32)
    if key is not None:
        places = places_in_span()
        if rule.scale == 0:
            first = tl.min(tl.where(logits == best, places, SPAN - 1))
        elif (rule.top_k == 0) | (rule.top_k > SMALL_K):
            noise = gumbel(key, span * SPAN + places, span * SPAN + tl.arange(0, LANES)[None, :])
            scores = (logits - tl.where(best > MINUS_INF, best, 0.0)) * rule.scale + noise
            keys = (tl.maximum(scores, -31.0) + _TO_STEPS).to(tl.int32, bitcast=True) * SPAN + places
            first = tl.max(keys)
            second = tl.max(tl.where(keys == first, _NO_KEY, keys))
    words = row.summary.spans.to(tl.pointer_type(tl.int32)) + span * SPAN_WORDS
    tl.store(words + 2, first)
    tl.store(words + 3, second)


@triton.jit
def _keys(row: Row, spans: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    return of_spans(row, spans, WORD, 0.0).to(tl.int32, bitcast=True)


@triton.jit
def noted_best(row: Row, PADDED_SPANS: tl.constexpr) -> tl.tensor:
    """Returns the greedy token, or `NO_ID` if the notes leave it open or the row fails."""
    spans = tl.arange(0, PADDED_SPANS)
    bests, places = of_spans(row, spans, 0, MINUS_INF), _keys(row, spans, 2)
    best = tl.max(bests)
    ids = tl.where(bests == best, spans * SPAN + places, NO_ID)
    token_id = tl.min(tl.where((bests != bests) | (places == _NO_KEY), -1, ids))
    return tl.where((token_id < 0) | (best == MINUS_INF), NO_ID, token_id)


@triton.jit
def noted_winner(row: Row, cut: Cut, rule: Rule, PADDED_SPANS: tl.constexpr) -> tl.tensor:
    """As `noted_best`, for a random draw among the tokens before `cut`, or with None among all."""
    spans = tl.arange(0, PADDED_SPANS)
    first, second = _keys(row, spans, 2), _keys(row, spans, 3)
    bests = of_spans(row, spans, 0, MINUS_INF)
    scores, rivals = (first >> 12) * _STEP + bests * rule.scale, (second >> 12) * _STEP + bests * rule.scale
    if cut is not None:
        ids = tl.where(first == _NO_KEY, NO_ID, spans * SPAN + (first & (SPAN - 1)))
        logits = load_tokens(row, ids)
        scores = tl.where(ranked_before(logits, ids, cut) & passes_min_p(logits, rule), scores, MINUS_INF)
    top = tl.max(tl.where((first == _NO_KEY) | (bests != bests), INF, tl.maximum(scores, rivals)))
    least = top - (4 * _STEP + tl.abs(top) * 2.0**-20)
    # The high bits count what comes near the top, and the low ones name its span if it is alone.
    terms = tl.where(scores >= least, PADDED_SPANS + spans, 0) + tl.where(
        rivals >= least, 2 * PADDED_SPANS, 0
    )
    total = tl.sum(terms)
    span = total % PADDED_SPANS
    is_decided = (total // PADDED_SPANS == 1) & (tl.abs(top) < _LARGEST_SCORE)
    return tl.where(is_decided, span * SPAN + (_keys(row, span, 2) & (SPAN - 1)), NO_ID)
