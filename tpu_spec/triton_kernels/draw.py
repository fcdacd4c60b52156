"""A random draw from one row, by way of a short ranked list or by drawing and checking."""

import triton
import triton.language as tl

from tpu_spec.triton_kernels.measure import (
    MASS_SLACK,
    bound_mass_before,
    bound_top_mass,
    find_edge,
    last_logit,
    mass_from,
    measure,
)
from tpu_spec.triton_kernels.noise import group_of, gumbel
from tpu_spec.triton_kernels.perturbed import best_before
from tpu_spec.triton_kernels.ranking import (
    MINUS_INF,
    NO_ID,
    Cut,
    Rule,
    fixed,
    floating,
    is_outside,
    masses_of,
    passes_min_p,
    scores_of,
    winner,
)
from tpu_spec.triton_kernels.row import Row, load_tokens
from tpu_spec.triton_kernels.shortlist import (
    GROUPS_FOR_A_PASS,
    GROUPS_FOR_A_SEARCH,
    SMALL_K,
    collect,
    load_entries,
    logit_below_top,
    logit_reaching,
    put_in_order,
)
from tpu_spec.triton_kernels.span_winners import noted_winner

_MAX_RANKED = tl.constexpr(256)
_KEPT, _OUTSIDE, _UNSURE = map(tl.constexpr, range(3))


@triton.jit
def note_edge(row: Row, edge: Cut, kept_mass: tl.tensor) -> None:
    tl.store(row.scratch.notes.edge_logit, edge.logit)
    tl.store(row.scratch.notes.edge_id, edge.id)
    tl.store(row.scratch.notes.kept_mass, kept_mass)


@triton.jit
def noted_edge(row: Row) -> Cut:
    return Cut(tl.load(row.scratch.notes.edge_logit), tl.load(row.scratch.notes.edge_id))


@triton.jit
def tries_bounds(rule: Rule, needs_edge: tl.tensor) -> tl.tensor:
    """A large top k is dear to list, and bounds on its mass settle nearly every draw."""
    return (rule.top_k > SMALL_K) & (rule.min_score == MINUS_INF) & ~needs_edge


@triton.jit
def draw(
    row: Row,
    rule: Rule,
    key: tl.tuple,
    whole_mass: tl.tensor,
    needs_edge: tl.tensor,
    MAY_NEED_EDGE: tl.constexpr,
    PADDED_SPANS: tl.constexpr,
) -> tl.tensor:
    """Returns the token. `whole_mass` is the row's, where neither top-k nor min-p takes from it."""
    least = tl.full([], MINUS_INF, tl.float32)
    if rule.top_k > 0:
        least = logit_below_top(row, rule.top_k, rule.best)
    elif MAY_NEED_EDGE and needs_edge & (rule.top_p < 1) & (rule.min_score == MINUS_INF):
        least = logit_reaching(row, rule.top_p * whole_mass * (1 + MASS_SLACK), rule)
    token_id, is_bounded = tl.full([], NO_ID, tl.int32), tries_bounds(rule, needs_edge)
    attempts_left = 1 + is_bounded.to(tl.int32)
    while (token_id == NO_ID) & (attempts_left > 0):  # a loop, so that the code is compiled once
        token_id = _attempt(
            row, rule, key, least, whole_mass, attempts_left == 2, needs_edge, MAY_NEED_EDGE, PADDED_SPANS
        )
        attempts_left -= 1
    return token_id


@triton.jit
def _attempt(
    row: Row,
    rule: Rule,
    key: tl.tuple,
    least: tl.tensor,
    whole_mass: tl.tensor,
    is_bounded: tl.tensor,
    needs_edge: tl.tensor,
    MAY_NEED_EDGE: tl.constexpr,
    PADDED_SPANS: tl.constexpr,
) -> tl.tensor:
    """Returns the token, or if it `is_bounded` perhaps `NO_ID`. Every kept token reaches `least`."""
    has_k, has_p, has_min_p = rule.top_k > 0, rule.top_p < 1, rule.min_score > MINUS_INF
    num_listed = tl.full([], -1, tl.int32)
    if (has_k & ~is_bounded) | (has_min_p & (has_p | needs_edge)) | (has_p & needs_edge):
        # Safely below the last logit that min-p keeps, however its score was rounded.
        below_min_p = (
            rule.best + rule.min_score / rule.scale * (1 + MASS_SLACK) - tl.abs(rule.best) * MASS_SLACK
        )
        num_listed = collect(
            row, tl.where(has_min_p, tl.maximum(least, below_min_p), least), GROUPS_FOR_A_SEARCH
        )
    if MAY_NEED_EDGE:
        tl.store(row.scratch.notes.num_listed, num_listed)

    if (num_listed >= 0) & (num_listed <= _MAX_RANKED):
        token_id = _draw_from_ranked(row, num_listed, rule, key, whole_mass, MAY_NEED_EDGE)
    else:
        floor, total_mass = tl.full([], MINUS_INF, tl.float32), whole_mass
        if has_k & ~is_bounded:
            floor = last_logit(
                row, num_listed, least, 0.0, Rule(rule.best, rule.scale, rule.min_score, 1.0, rule.top_k)
            )
        if (has_k | has_min_p) & (has_p | needs_edge) & ~is_bounded:
            # Ties at the k-th logit fill up to exactly k.
            count, mass = measure(row, num_listed, Cut(floor, 0), rule)
            total_mass = mass + (rule.top_k - count) * masses_of(floor, rule)
        most_total = total_mass
        if is_bounded:
            floor = least
            total_mass, most_total = bound_top_mass(row, least, rule)
        token_id = _draw_and_check(
            row, num_listed, floor, (total_mass, most_total), is_bounded, rule, key, PADDED_SPANS
        )
        if MAY_NEED_EDGE and needs_edge:
            logit, edge_id, kept_mass = floor, tl.zeros([], tl.int32), total_mass
            if has_k | has_p:
                logit, edge_id, kept_mass = find_edge(
                    row, num_listed, tl.maximum(least, floor), total_mass, rule
                )
            note_edge(row, Cut(logit, edge_id), kept_mass)
    return token_id


@triton.jit
def _draw_from_ranked(
    row: Row, length: tl.tensor, rule: Rule, key: tl.tuple, whole_mass: tl.tensor, NOTES_EDGE: tl.constexpr
) -> tl.tensor:
    put_in_order(row, length)
    places = tl.arange(0, _MAX_RANKED)
    logits, ids = load_entries(
        row.scratch.ranked, places, tl.where(rule.top_k > 0, tl.minimum(length, rule.top_k), length)
    )
    masses = fixed(masses_of(logits, rule))
    running = tl.cumsum(masses, axis=0)
    total_mass = tl.where(
        (rule.top_k > 0) | (rule.min_score > MINUS_INF), floating(tl.max(running)), whole_mass
    )
    is_kept = (
        (ids < NO_ID)
        & passes_min_p(logits, rule)
        & ~is_outside(places, floating(running - masses), total_mass, rule)
    )
    if NOTES_EDGE:
        last = load_entries(row.scratch.ranked, tl.sum(is_kept.to(tl.int32)) - 1, length)
        note_edge(row, Cut(last[0], last[1] + 1), floating(tl.max(tl.where(is_kept, running, 0))))
    perturbed = scores_of(logits, rule) + gumbel(key, ids, group_of(ids))
    return winner(tl.where(is_kept, perturbed, MINUS_INF), ids)[1]


@triton.jit
def _draw_and_check(
    row: Row,
    num_listed: tl.tensor,
    floor: tl.tensor,
    totals: tl.tuple,
    is_bounded: tl.tensor,
    rule: Rule,
    key: tl.tuple,
    PADDED_SPANS: tl.constexpr,
) -> tl.tensor:
    """A winner outside the kept set rules out itself and all that rank after it.

    `floor` is the k-th logit, and `totals` twice the mass that top-p takes its share of. If the draw
    `is_bounded`, they are a lower logit and the least and most mass, which may leave it open: `NO_ID`.
    """
    logit, token_id = floor, tl.full([], NO_ID, tl.int32)
    verdict = tl.full([], _OUTSIDE, tl.int32)
    while verdict == _OUTSIDE:
        cut = Cut(logit, token_id)
        token_id = noted_winner(row, cut, rule, PADDED_SPANS)
        if token_id == NO_ID:
            token_id = best_before(row, cut, rule, key, None)
        logit = load_tokens(row, token_id)
        # Above the k-th logit a token is within the top k. And one that outweighs all that top-p cuts off
        # cannot be a part of it.
        is_light = masses_of(logit, rule) <= (1 - rule.top_p + MASS_SLACK) * totals[1]
        is_unsure = ((rule.top_p < 1) & is_light) | (logit == floor) | is_bounded
        verdict = tl.where(is_unsure, _UNSURE, _KEPT)
        listed_here = num_listed
        if is_unsure & (is_bounded | (rule.top_k == 0)) & (rule.min_score == MINUS_INF):
            verdict = _check_by_summaries(row, Cut(logit, token_id), totals, rule)
            if (verdict == _UNSURE) & (num_listed < 0):
                listed_here = collect(row, logit, GROUPS_FOR_A_PASS)
            if (verdict == _UNSURE) & (listed_here < 0) & ~is_bounded:
                verdict = _check_by_tail(row, Cut(logit, token_id), totals[0], rule)
        if (verdict == _UNSURE) & ((listed_here >= 0) | ~is_bounded):
            count, mass = measure(row, listed_here, Cut(logit, token_id), rule)
            verdict = _verdict(
                ~is_outside(count, mass, totals[0], rule), is_outside(count, mass, totals[1], rule)
            )
    return tl.where(verdict == _KEPT, token_id, NO_ID)


@triton.jit
def _verdict(is_kept: tl.tensor, is_cut_off: tl.tensor) -> tl.tensor:
    return tl.where(is_kept, _KEPT, tl.where(is_cut_off, _OUTSIDE, _UNSURE))


@triton.jit
def _check_by_summaries(row: Row, token: Cut, totals: tl.tuple, rule: Rule) -> tl.tensor:
    least_mass, most_mass = bound_mass_before(row, token, rule)
    # Each token before this one has at least its mass.
    is_in_k = (rule.top_k == 0) | (most_mass < rule.top_k * masses_of(token.logit, rule))
    is_in_p = (rule.top_p >= 1) | (most_mass < rule.top_p * totals[0])
    return _verdict(is_in_k & is_in_p, (rule.top_p < 1) & (least_mass > rule.top_p * totals[1]))


@triton.jit
def _check_by_tail(row: Row, token: Cut, total_mass: tl.tensor, rule: Rule) -> tl.tensor:
    """For top-p alone on a flat row. A small part of the row mostly shows that the tail is heavy enough."""
    enough = (1 - rule.top_p + MASS_SLACK) * total_mass
    tail_mass = mass_from(row, token, rule, enough)
    return _verdict(tail_mass > enough, tail_mass < (1 - rule.top_p - MASS_SLACK) * total_mass)
