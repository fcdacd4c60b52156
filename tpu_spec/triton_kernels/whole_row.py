"""The path for any nucleus and any k. The groups' maxima say which groups each question has to read."""

import triton
import triton.language as tl

from tpu_spec.triton_kernels.groups import gather, list_groups
from tpu_spec.triton_kernels.noise import group_minimum, gumbel
from tpu_spec.triton_kernels.ranking import (
    MINUS_INF,
    NO_ID,
    count_and_mass_before,
    float_of_rank,
    is_outside,
    kept_mass,
    next_trial,
    ranked_before,
    scores_of,
    winner,
)

# A round opens the groups whose bound is this close to the highest. The first nearly always has the winner.
_ROUND_MARGIN = tl.constexpr(3.0)
_NOISE_WIDTH = tl.constexpr(32)
_COUNT_WIDTH = tl.constexpr(128)


@triton.jit
def kth_logit(
    row: tl.tuple, num_groups: tl.tensor, least: tl.tensor, rule: tl.tuple, NUM_BITS: tl.constexpr
) -> tl.tensor:
    """Returns the k-th logit, which is known to be in the listed groups and at least `least`."""
    rank = tl.full([], -(2**31), tl.int32)
    step = tl.zeros([], tl.int32)
    while step < NUM_BITS:
        trial, value = next_trial(rank, step, NUM_BITS)
        reaches_k = value <= least
        if (value > least) & (value <= rule[0]):
            count = tl.zeros([], tl.int32)
            start = tl.zeros([], tl.int32)
            while (start < num_groups) & (count < rule[4]):
                logits, _ids, _groups = gather(row, start, num_groups, _COUNT_WIDTH)
                count += tl.sum((logits >= value).to(tl.int32))
                start += _COUNT_WIDTH
            reaches_k = count >= rule[4]
        rank = tl.where(reaches_k, trial, rank)
        step += 1
    return float_of_rank(rank, NUM_BITS)


@triton.jit
def draw_from_whole_row(
    row: tl.tuple,
    groups: tl.tensor,  # i32[G]: each group's lowest id
    maxima: tl.tensor,  # f32[G]
    floor: tl.tensor,  # the k-th logit, or -inf
    unfiltered_mass: tl.tensor,
    rule: tl.tuple,
    key: tl.tuple,
) -> tl.tensor:
    min_score, top_p, top_k = rule[2], rule[3], rule[4]
    total_mass = unfiltered_mass
    if (top_p < 1) & ((top_k > 0) | (min_score > MINUS_INF)):
        count, mass = _count_and_mass_before(row, groups, maxima, floor, 0, rule)
        total_mass = kept_mass(count, mass, floor, rule)
    bounds = scores_of(maxima, rule) - tl.log(group_minimum(key, groups))

    # Draw, then check: a winner outside the kept set rules out itself and all that rank after it.
    logit, token_id = floor, tl.full([], NO_ID, tl.int32)
    is_open = tl.full([], True, tl.int1)
    while is_open:
        # No member ranks before its group's largest logit at its group's lowest id.
        bounds = tl.where(ranked_before(maxima, groups, logit, token_id), bounds, MINUS_INF)
        token_id = _best_before(row, groups, bounds, logit, token_id, rule, key)
        logit = tl.load(row[0] + token_id).to(tl.float32)
        is_open = (top_p < 1) | (top_k > 0)
        if is_open:
            count, mass = _count_and_mass_before(row, groups, maxima, logit, token_id, rule)
            is_open = is_outside(count, mass, total_mass, rule)
    return token_id


@triton.jit
def _count_and_mass_before(
    row: tl.tuple, groups: tl.tensor, maxima: tl.tensor, logit: tl.tensor, token_id: tl.tensor, rule: tl.tuple
) -> tl.tuple:
    has_any = ranked_before(maxima, groups, logit, token_id) & (scores_of(maxima, rule) > MINUS_INF)
    num_groups = list_groups(row, groups, has_any)
    count, mass = tl.zeros([], tl.int32), tl.zeros([], tl.int64)
    start = tl.zeros([], tl.int32)
    while start < num_groups:
        logits, ids, _ = gather(row, start, num_groups, _COUNT_WIDTH)
        more_count, more_mass = count_and_mass_before(logits, ids, logit, token_id, rule)
        count += more_count
        mass += more_mass
        start += _COUNT_WIDTH
    return count, mass


@triton.jit
def _best_before(
    row: tl.tuple,
    groups: tl.tensor,
    bounds: tl.tensor,
    logit: tl.tensor,
    token_id: tl.tensor,
    rule: tl.tuple,
    key: tl.tuple,
) -> tl.tensor:
    """Returns the perturbed argmax of the tokens ranked before the given one."""
    best_score, best_id = tl.full([], MINUS_INF, tl.float32), tl.full([], NO_ID, tl.int32)
    highest = tl.max(bounds)
    while highest > best_score:
        is_promising = (bounds >= highest - _ROUND_MARGIN) & (bounds > best_score)
        num_groups = list_groups(row, groups, is_promising)
        start = tl.zeros([], tl.int32)
        while start < num_groups:
            logits, ids, opened = gather(row, start, num_groups, _NOISE_WIDTH)
            perturbed = scores_of(logits, rule) + gumbel(key, ids, opened)
            score, score_id = winner(
                tl.where(ranked_before(logits, ids, logit, token_id), perturbed, MINUS_INF), ids
            )
            best_id = tl.where(score > best_score, score_id, best_id)
            best_score = tl.maximum(score, best_score)
            start += _NOISE_WIDTH
        bounds = tl.where(is_promising, MINUS_INF, bounds)
        highest = tl.max(bounds)
    return best_id
