"""Ranks, masses and thresholds, for tokens held in registers.

Masses are summed in fixed point: a float sum's order would follow the register layout, which changes with
the logits' alignment.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tpu_spec.metadata.params import FLOAT32_MAX

INF = tl.constexpr(float("inf"))
MINUS_INF = tl.constexpr(float("-inf"))
LOWEST = tl.constexpr(-FLOAT32_MAX)
LOG2_E = tl.constexpr(math.log2(math.e))
NO_ID = tl.constexpr(2**30)
# Whole masses are at most 1 each, and there are at most 2^23 of them, so their sum fits 64 bits.
MASS_UNIT = tl.constexpr(2.0**39)


class Rule(NamedTuple):
    """A row's best logit, and its `DrawParams`."""

    best: Any
    scale: Any
    min_score: Any
    top_p: Any
    top_k: Any


class Cut(NamedTuple):
    """A place in the ranking: just before the token that has, or would have, this logit and id."""

    logit: Any
    id: Any


@triton.jit
def fast_exp(values: tl.tensor) -> tl.tensor:
    """Flushes subnormal results, which `tl.exp` spends three more instructions on."""
    return tl.exp2(values * LOG2_E)


@triton.jit
def passes_min_p(logits: tl.tensor, rule: Rule) -> tl.tensor:
    return ~((logits - rule.best) * rule.scale < rule.min_score)


@triton.jit
def scores_of(logits: tl.tensor, rule: Rule) -> tl.tensor:
    """Returns (logit - best) / T, or -inf for what min-p drops."""
    scores = (logits - rule.best) * rule.scale
    return tl.where(scores >= rule.min_score, scores, MINUS_INF)


@triton.jit
def masses_of(logits: tl.tensor, rule: Rule) -> tl.tensor:
    return fast_exp(scores_of(logits, rule))


@triton.jit
def fixed(masses: tl.tensor) -> tl.tensor:  # f32 -> i64
    return (masses * MASS_UNIT).to(tl.int64)


@triton.jit
def floating(masses: tl.tensor) -> tl.tensor:  # i64 -> f32
    return masses.to(tl.float32) * (1 / MASS_UNIT)


@triton.jit
def ranked_before(logits: tl.tensor, ids: tl.tensor, cut: Cut) -> tl.tensor:
    return (logits > cut.logit) | ((logits == cut.logit) & (ids < cut.id))


@triton.jit
def is_kept(logits: tl.tensor, ids: tl.tensor, edge: Cut, rule: Rule) -> tl.tensor:
    return (logits > MINUS_INF) & ranked_before(logits, ids, edge) & passes_min_p(logits, rule)


@triton.jit
def is_outside(
    count_before: tl.tensor, mass_before: tl.tensor, total_mass: tl.tensor, rule: Rule
) -> tl.tensor:
    is_past_k = count_before >= tl.where(rule.top_k > 0, rule.top_k, NO_ID)
    is_past_p = mass_before >= tl.where(rule.top_p < 1, rule.top_p * total_mass, INF)
    return (count_before > 0) & (is_past_k | is_past_p)


@triton.jit
def winner(values: tl.tensor, ids: tl.tensor) -> tl.tuple:
    """Returns the largest value, and the lowest id that has it."""
    largest = tl.max(values)
    return largest, tl.min(tl.where(values == largest, ids, NO_ID))


@triton.jit
def float_of_rank(rank: tl.tensor, num_bits: tl.tensor) -> tl.tensor:
    """Maps integers to floats in the same order, for a bisection like `tpu_spec.core.float_order`'s."""
    magnitude_bits = 0x7FFFFFFF >> (32 - num_bits) << (32 - num_bits)
    value = tl.where(rank < 0, rank ^ magnitude_bits, rank).to(tl.float32, bitcast=True)
    return tl.where((rank < 0) & (value != value), MINUS_INF, value)


@triton.jit
def _short_rank(values: tl.tensor) -> tl.tensor:
    """Numbers the bfloat16 values in order. A float32 gets the number of the one next to it, toward zero."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits) >> 16


@triton.jit
def kth_largest(values: tl.tensor, k: tl.tensor, best: tl.tensor) -> tl.tensor:
    """Returns the k-th of under 1,024 values, rounded down to bfloat16. None is above `best`."""
    low, high = tl.min(_short_rank(values)) - 1, _short_rank(best) + 1
    while high - low > 1:
        # Three counts of ten bits share one reduction, which leaves a quarter of the bracket.
        step, counts = (high - low + 3) >> 2, tl.zeros(values.shape, tl.int32)
        for trial in tl.static_range(3):
            counts += (values >= float_of_rank((low + step * (trial + 1)) << 16, 16)).to(tl.int32) << (
                10 * trial
            )
        packed = tl.sum(counts)
        for trial in tl.static_range(3):
            low += tl.where((packed >> (10 * trial)) & 1023 >= k, step, 0)
        high = tl.minimum(high, low + step)
    return float_of_rank(low << 16, 16)
