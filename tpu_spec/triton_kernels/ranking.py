"""Ranks, masses and thresholds, for tokens held in registers.

A `rule` is the tuple (best logit, scale, min_score, top_p, top_k). Masses are summed in fixed point: a
float sum's order would follow the register layout, which changes with the logits' dtype and alignment.
"""

import triton
import triton.language as tl

MINUS_INF = tl.constexpr(float("-inf"))
NO_ID = tl.constexpr(2**30)
# Whole masses are at most 1 each, and there are at most 2^23 of them, so their sum fits 64 bits.
MASS_UNIT = tl.constexpr(2.0**39)


@triton.jit
def scores_of(logits: tl.tensor, rule: tl.tuple) -> tl.tensor:
    """Returns (logit - best) / T, or -inf for what min-p drops."""
    scores = (logits - rule[0]) * rule[1]
    return tl.where(scores >= rule[2], scores, MINUS_INF)


@triton.jit
def masses_of(logits: tl.tensor, rule: tl.tuple) -> tl.tensor:  # -> i64
    return (tl.exp(scores_of(logits, rule)) * MASS_UNIT).to(tl.int64)


@triton.jit
def ranked_before(logits: tl.tensor, ids: tl.tensor, logit: tl.tensor, token_id: tl.tensor) -> tl.tensor:
    return (logits > logit) | ((logits == logit) & (ids < token_id))


@triton.jit
def count_and_mass_before(
    logits: tl.tensor, ids: tl.tensor, logit: tl.tensor, token_id: tl.tensor, rule: tl.tuple
) -> tl.tuple:
    is_before = ranked_before(logits, ids, logit, token_id)
    return tl.sum(is_before.to(tl.int32)), tl.sum(tl.where(is_before, masses_of(logits, rule), 0))


@triton.jit
def kept_mass(
    count_above_floor: tl.tensor, mass_above_floor: tl.tensor, floor: tl.tensor, rule: tl.tuple
) -> tl.tensor:
    """Returns the mass that min-p and top-k leave. Ties at the k-th logit fill up to exactly k."""
    return mass_above_floor + (rule[4] - count_above_floor) * masses_of(floor, rule)


@triton.jit
def is_outside(
    count_before: tl.tensor, mass_before: tl.tensor, total_mass: tl.tensor, rule: tl.tuple
) -> tl.tensor:
    top_p, top_k = rule[3], rule[4]
    is_past_k = (top_k > 0) & (count_before >= top_k)
    is_past_p = (top_p < 1) & (mass_before.to(tl.float32) >= top_p * total_mass.to(tl.float32))
    return (count_before > 0) & (is_past_k | is_past_p)


@triton.jit
def winner(perturbed: tl.tensor, ids: tl.tensor) -> tl.tuple:
    score = tl.max(perturbed)
    return score, tl.min(tl.where(perturbed == score, ids, NO_ID))


@triton.jit
def next_trial(rank: tl.tensor, step: tl.tensor, NUM_BITS: tl.constexpr) -> tl.tuple:
    """Returns a bisection's next rank to try and its float, as `tpu_spec.float_order` does."""
    trial = rank + (1 << (31 - step))
    return trial, float_of_rank(trial, NUM_BITS)


@triton.jit
def float_of_rank(rank: tl.tensor, NUM_BITS: tl.constexpr) -> tl.tensor:
    magnitude_bits: tl.constexpr = 0x7FFFFFFF >> (32 - NUM_BITS) << (32 - NUM_BITS)
    value = tl.where(rank < 0, rank ^ magnitude_bits, rank).to(tl.float32, bitcast=True)
    return tl.where((rank < 0) & (value != value), MINUS_INF, value)


@triton.jit
def kth_largest(values: tl.tensor, k: tl.tensor, NUM_BITS: tl.constexpr) -> tl.tensor:
    """Returns the k-th value, rounded down to a float of NUM_BITS bits, or -inf if there are too few."""
    rank = tl.full([], -(2**31), tl.int32)
    step = tl.zeros([], tl.int32)
    while step < NUM_BITS:
        trial, value = next_trial(rank, step, NUM_BITS)
        rank = tl.where(tl.sum((values >= value).to(tl.int32)) >= k, trial, rank)
        step += 1
    return float_of_rank(rank, NUM_BITS)
