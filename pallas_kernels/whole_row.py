"""The path for every row: greedy, any k and any nucleus, from passes over the row in VMEM.

Each lane of each span is one noise group. The first pass keeps the groups' maxima, which bound their
perturbed scores, so that noise is made only for each lane's most promising group.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from tpu_spec import noise
from tpu_spec.float_order import largest_float
from tpu_spec.metadata.draw_params import DrawParams, Status
from tpu_spec.noise import SPAN
from tpu_spec.pallas_kernels import tiles
from tpu_spec.pallas_kernels.candidates import Candidates
from tpu_spec.pallas_kernels.logits import RUNS_PER_SPAN, Logits, ids_of_run, run_of
from tpu_spec.pallas_kernels.tiles import NO_ID, Tiles, Token, filled, ones_where


class Scratch(NamedTuple):
    """One value per group, f32[spans, 8, 128] each."""

    maxima: Any
    bounds: Any

    @classmethod
    def shapes(cls, width: int) -> Self:
        return cls(*[pltpu.VMEM((width // SPAN, *tiles.TILE), jnp.float32)] * 2)


class Survey(NamedTuple):
    """What is known of a row before its draw."""

    candidates: Candidates
    kept_mass: jax.Array  # what min-p and top-k leave; only for a row with top-p
    lane_best: jax.Array
    is_random: jax.Array  # bool


def keep_group_maxima(row: Logits, maxima_ref: Any, copy_to: Logits | None = None) -> None:
    def run_maxima(index: Any) -> jax.Array:
        run = row.run(index)
        if copy_to is not None:
            copy_to.store(index, run)
        return jnp.max(run, axis=0)

    def keep_span(span: Any, _: None) -> None:
        runs = [run_maxima(span * RUNS_PER_SPAN + index) for index in range(RUNS_PER_SPAN)]
        maxima_ref[span] = functools.reduce(jnp.maximum, runs)

    row.loop(row.num_tokens // SPAN, keep_span, None, unroll=4)
    if row.num_tokens % SPAN:
        keep_span(row.num_tokens // SPAN, None)


def survey(
    row: Logits,
    scratch: Scratch,  # with the row's maxima
    params: DrawParams,
    is_wanted: jax.Array,
    known_mass: jax.Array,  # the kept mass, or 0 where it is not known yet
    num_bits: int | jax.Array,  # how many leading bits of a logit can be set
) -> Survey:
    lane_best = jnp.max(scratch.maxima[...], axis=0)
    best = jnp.where(tiles.row_has(jnp.isnan(lane_best)), jnp.nan, tiles.row_max(lane_best))
    is_random = is_wanted & (params.scale > 0) & (jnp.abs(best) < jnp.inf)
    has_k, has_p = is_random & (params.top_k > 0), is_random & (params.top_p < 1)
    any_has_k, any_needs_mass = tiles.any_row(has_k), tiles.any_row(has_p & (known_mass == 0))
    floor, count = lax.cond(any_has_k, lambda: _kth_logit(row, params.top_k, num_bits), lambda: (best, best))
    candidates = Candidates(params, best, jnp.where(has_k, floor, -jnp.inf))

    def kept_mass() -> jax.Array:
        mass = row.sum(lambda _, run: jnp.where(run > candidates.floor, candidates.masses(run), 0.0))
        return candidates.kept_mass(jnp.where(has_k, count, 0.0), mass)

    total = jnp.where(known_mass > 0, known_mass, lax.cond(any_needs_mass, kept_mass, lambda: best))
    return Survey(candidates, total, lane_best, is_random)


def draw(row: Logits, scratch: Scratch, surveyed: Survey, is_wanted: jax.Array) -> jax.Array:
    """Returns each row's id, or minus its status."""
    best, is_random = surveyed.candidates.best, surveyed.is_random

    def first_best() -> jax.Array:
        def lowest_id(members: Token, lowest: jax.Array) -> jax.Array:
            return jnp.minimum(lowest, jnp.min(jnp.where(members.logit == best, members.id, NO_ID), axis=0))

        spans = _first_span_with(scratch.maxima[...], surveyed.lane_best)
        return tiles.row_min(_fold_members(row, spans, lowest_id, filled(NO_ID)))

    any_random, any_greedy = tiles.any_row(is_random), tiles.any_row(is_wanted & ~is_random)
    token_id = jnp.where(
        is_random,
        lax.cond(any_random, lambda: _draw_random(row, scratch, surveyed), lambda: best),
        lax.cond(any_greedy, first_best, lambda: best),
    )
    token_id = jnp.where(best == -jnp.inf, -float(Status.NO_TOKEN_LEFT), token_id)
    return jnp.where(jnp.isnan(best), -float(Status.NAN_LOGITS), token_id)


def _first_span_with(per_span: jax.Array, value: jax.Array) -> jax.Array:  # i32[8, 128]
    spans = tiles.tile_indices(len(per_span)).astype(jnp.float32)
    return jnp.min(jnp.where(per_span == value, spans, len(per_span) - 1.0), axis=0).astype(jnp.int32)


def _fold_members(
    row: Logits, spans: jax.Array, step: Callable[[Token, Tiles], Tiles], initial: Tiles
) -> Tiles:
    """Folds `step` over the members of one group per row and lane, a run at a time. This is a pass."""

    def visit(index: jax.Array, carry: Tiles) -> Tiles:
        runs = spans * RUNS_PER_SPAN + index
        logits = row.gather_runs(runs, first=index)
        return step(Token(logits, ids_of_run(runs).astype(jnp.float32)), carry)

    return row.loop(RUNS_PER_SPAN, visit, initial, unroll=1)


def _draw_random(row: Logits, scratch: Scratch, surveyed: Survey) -> jax.Array:
    candidates, total, _, is_wanted = surveyed
    (_, best, floor), params = candidates, candidates.params
    has_k, has_p = params.top_k > 0, params.top_p < 1

    def attempt(state: tuple[Token, jax.Array]) -> tuple[Token, jax.Array]:
        refused, is_drawing = state[0], state[1] > 0
        bounds = _group_bounds(scratch.maxima[...], candidates, refused)
        scratch.bounds[...] = jnp.where(is_drawing, bounds, -jnp.inf)
        token = _best_in_groups(row, scratch.bounds, candidates, refused)

        def sum_before(is_needed: jax.Array, term: Callable[[jax.Array], jax.Array]) -> jax.Array:
            summed = tiles.if_any(is_needed, lambda: _sum_before(row, token, term), best)
            return jnp.where(is_needed, summed, 0.0)

        # Top-k cuts no candidate but one that ties with the k-th.
        count = sum_before(is_drawing & has_k & (token.logit == floor), jnp.ones_like)
        mass = sum_before(is_drawing & has_p, candidates.masses_without_min_p)
        return token, ones_where(candidates.is_cut(count, mass, total))

    initial = (Token.after_all(), ones_where(is_wanted))
    return tiles.while_any(lambda state: state[1] > 0, attempt, initial)[0].id


def _sum_before(row: Logits, token: Token, term: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Returns the sum of `term(logit)` over the tokens that rank before `token`."""
    token_id = token.id.astype(jnp.int32)
    own_run = run_of(token_id)
    is_lower_id = ids_of_run(own_run) < token_id

    def terms(index: jax.Array, run: jax.Array) -> jax.Array:
        wins_ties = (index < own_run) | ((index == own_run) & is_lower_id)
        return jnp.where((run > token.logit) | ((run == token.logit) & wins_ties), term(run), 0.0)

    return row.sum(terms)


def _kth_logit(row: Logits, top_k: jax.Array, num_bits: int | jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns it, and how many logits are larger."""

    def reaches_k(value: jax.Array) -> jax.Array:
        return row.count(lambda _, run: run >= value) >= top_k

    floor = largest_float(reaches_k, top_k, num_bits=num_bits)
    return floor, row.count(lambda _, run: run > floor)


def _group_bounds(maxima: jax.Array, candidates: Candidates, refused: Token) -> jax.Array:
    """Returns the most that any candidate of each group, ranked before `refused`, can score."""
    key = (candidates.params.key_left, candidates.params.key_right)
    groups = tiles.tile_indices(len(maxima)) * SPAN + tiles.lanes()
    # No member ranks before the group's largest logit at the group's lowest id.
    is_before = tiles.ranked_before(Token(maxima, groups.astype(jnp.float32)), refused)
    largest_gumbel = -jnp.log(noise.group_minimum(key, groups.astype(jnp.uint32)))
    return jnp.where(
        candidates.include(maxima) & is_before, candidates.scores(maxima) + largest_gumbel, -jnp.inf
    )


def _best_in_groups(row: Logits, bounds_ref: Any, candidates: Candidates, refused: Token) -> Token:
    """Opens each lane's most promising group, again and again until no bound beats the winner."""
    key = (candidates.params.key_left, candidates.params.key_right)

    def open_groups(state: tuple[jax.Array, Token, jax.Array]) -> tuple[jax.Array, Token, jax.Array]:
        score, token, lane_bound = state
        bounds = bounds_ref[...]
        spans = _first_span_with(bounds, lane_bound)
        bounds_ref[...] = bounds = jnp.where(tiles.tile_indices(len(bounds)) == spans, -jnp.inf, bounds)
        groups = (spans * SPAN + tiles.lanes()).astype(jnp.uint32)
        minimum, holder = noise.group_minimum(key, groups), noise.holder_of(key, groups)

        def challenge(members: Token, leader: tuple[jax.Array, Token]) -> tuple[jax.Array, Token]:
            ids, logits = members.id.astype(jnp.int32).astype(jnp.uint32), members.logit
            perturbed = candidates.scores(logits) + noise.member_gumbel(key, ids, minimum, holder)
            competes = (
                (lane_bound > score) & candidates.include(logits) & tiles.ranked_before(members, refused)
            )
            challenger = tiles.winner(jnp.where(competes, perturbed, -jnp.inf), members)
            return tiles.select(challenger[0] > leader[0], challenger, leader)

        return *_fold_members(row, spans, challenge, (score, token)), jnp.max(bounds, axis=0)

    initial = (filled(-jnp.inf), refused, jnp.max(bounds_ref[...], axis=0))
    return tiles.while_any(lambda state: state[2] > state[0], open_groups, initial)[1]


def perturbed_argmax(
    row: Logits,
    scores_of: Callable[[Any, jax.Array], jax.Array],  # of a run, and its index
    params: DrawParams,
    first_id: jax.Array | None = None,  # i32: the id of the row's first column, if that is not 0
) -> jax.Array:
    """Returns the column of the best score with its noise, for scores that no group's maximum bounds."""
    key = (params.key_left, params.key_right)

    def noise_of(columns: jax.Array) -> jax.Array:
        ids = (columns if first_id is None else columns + first_id).astype(jnp.uint32)
        groups = noise.group_of(ids)

        def shared(tile: int) -> tuple[jax.Array, jax.Array]:
            return noise.group_minimum(key, groups[tile]), noise.holder_of(key, groups[tile])

        # In one run a lane meets two groups at most, and one if the run starts where a tile of ids does.
        of_group = shared(0) if first_id is None else tiles.select(groups == groups[0], shared(0), shared(-1))
        return jnp.where(params.scale > 0, noise.member_gumbel(key, ids, *of_group), 0.0)

    def challenge(index: Any, run: jax.Array, leader: tuple[jax.Array, jax.Array]) -> Any:
        columns = ids_of_run(index)
        for challenger in zip(scores_of(index, run) + noise_of(columns), columns, strict=True):
            leader = tiles.select(challenger[0] > leader[0], challenger, leader)
        return leader

    scores, columns = row.fold(challenge, (filled(-jnp.inf), tiles.lanes()), unroll=2)
    return tiles.argmax(scores, columns.astype(jnp.float32))[1]
