"""The path for every row: greedy, any k and any nucleus, from passes over the row in VMEM.

Each lane of each span is one noise group. The first pass keeps the groups' maxima, which bound their
perturbed scores, so that noise is made only for each lane's most promising group.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

from tpu_spec import noise
from tpu_spec.float_order import largest_float
from tpu_spec.metadata.draw_params import DrawParams, Status
from tpu_spec.noise import SPAN
from tpu_spec.pallas_kernels import block
from tpu_spec.pallas_kernels.block import NO_ID, Tiles, Token, filled, ones_where
from tpu_spec.pallas_kernels.candidates import Candidates
from tpu_spec.pallas_kernels.logits import RUNS_PER_SPAN, Logits, ids_of_run, run_of


class Scratch(NamedTuple):
    """One value per group, f32[spans, 8, 128] each."""

    maxima: Any
    bounds: Any

    @classmethod
    def shapes(cls, width: int) -> Self:
        return cls(*[pltpu.VMEM((width // SPAN, *block.TILE), jnp.float32)] * 2)


def draw(
    row: Logits, scratch: Scratch, params: DrawParams, is_wanted: jax.Array, kept_mass: jax.Array
) -> jax.Array:
    """Returns each row's id, or minus its status. `kept_mass` is 0 where it is not known yet."""
    lane_best = _keep_group_maxima(row, scratch.maxima)
    best, has_nan = block.row_max(lane_best), block.row_has(jnp.isnan(lane_best))
    is_random = (params.scale > 0) & (jnp.abs(best) < jnp.inf) & ~has_nan

    def first_best() -> jax.Array:
        def lowest_id(members: Token, lowest: jax.Array) -> jax.Array:
            return jnp.minimum(lowest, jnp.min(jnp.where(members.logit == best, members.id, NO_ID), axis=0))

        spans = _first_span_with(scratch.maxima[...], lane_best)
        return block.row_min(_fold_members(row, spans, lowest_id, filled(NO_ID)))

    def drawn() -> jax.Array:
        return _draw_random(row, scratch, params, best, is_wanted & is_random, kept_mass)

    token_id = jnp.where(
        is_random,
        block.if_any(is_wanted & is_random, drawn, best),
        block.if_any(is_wanted & ~is_random, first_best, best),
    )
    token_id = jnp.where(best == -jnp.inf, -float(Status.NO_TOKEN_LEFT), token_id)
    return jnp.where(has_nan, -float(Status.NAN_LOGITS), token_id)


def _keep_group_maxima(row: Logits, maxima_ref: Any) -> jax.Array:
    """Returns each lane's largest logit."""

    def keep_span(span: jax.Array, lane_best: jax.Array) -> jax.Array:
        def add_run(index: jax.Array, maxima: jax.Array) -> jax.Array:
            return jnp.maximum(maxima, jnp.max(row.run(span * RUNS_PER_SPAN + index), axis=0))

        maxima_ref[span] = maxima = row.loop(RUNS_PER_SPAN, add_run, filled(-jnp.inf), unroll=RUNS_PER_SPAN)
        return jnp.maximum(lane_best, maxima)

    return row.loop(row.width // SPAN, keep_span, filled(-jnp.inf), unroll=2)


def _first_span_with(per_span: jax.Array, value: jax.Array) -> jax.Array:  # i32[8, 128]
    spans = block.tile_indices(len(per_span)).astype(jnp.float32)
    return jnp.min(jnp.where(per_span == value, spans, len(per_span) - 1.0), axis=0).astype(jnp.int32)


def _fold_members(
    row: Logits, spans: jax.Array, step: Callable[[Token, Tiles], Tiles], initial: Tiles
) -> Tiles:
    """Folds `step` over the members of one group per row and lane, a run at a time. This is a pass."""

    def visit(index: jax.Array, carry: Tiles) -> Tiles:
        runs = spans * RUNS_PER_SPAN + index
        logits = row.gather_runs(runs, first=index, stride=RUNS_PER_SPAN)
        return step(Token(logits, ids_of_run(runs).astype(jnp.float32)), carry)

    return row.loop(RUNS_PER_SPAN, visit, initial, unroll=1)


def _draw_random(
    row: Logits,
    scratch: Scratch,
    params: DrawParams,
    best: jax.Array,
    is_wanted: jax.Array,
    known_mass: jax.Array,
) -> jax.Array:
    has_k, has_p = is_wanted & (params.top_k > 0), is_wanted & (params.top_p < 1)
    floor, count_above = block.if_any(has_k, lambda: _kth_logit(row, params.top_k), (best, best))
    candidates = Candidates(params, best, jnp.where(has_k, floor, -jnp.inf))

    def kept_mass() -> jax.Array:
        mass = row.sum(lambda _, run: jnp.where(run > candidates.floor, candidates.masses(run), 0.0))
        return candidates.kept_mass(jnp.where(has_k, count_above, 0.0), mass)

    total = jnp.where(known_mass > 0, known_mass, block.if_any(has_p & (known_mass == 0), kept_mass, best))

    def attempt(state: tuple[Token, jax.Array]) -> tuple[Token, jax.Array]:
        refused, is_open = state[0], state[1] > 0
        bounds = _group_bounds(scratch.maxima[...], candidates, refused)
        scratch.bounds[...] = jnp.where(is_open, bounds, -jnp.inf)
        token = _best_in_groups(row, scratch.bounds, candidates, refused)

        def sum_before(is_needed: jax.Array, term: Callable[[jax.Array], jax.Array]) -> jax.Array:
            summed = block.if_any(is_needed, lambda: _sum_before(row, token, term), best)
            return jnp.where(is_needed, summed, 0.0)

        # Top-k cuts no candidate but one that ties with the k-th.
        count = sum_before(is_open & has_k & (token.logit == floor), jnp.ones_like)
        mass = sum_before(is_open & has_p, candidates.masses_without_min_p)
        return token, ones_where(candidates.is_cut(count, mass, total))

    after_all = Token(filled(-jnp.inf), filled(NO_ID))
    return block.while_any(lambda state: state[1] > 0, attempt, (after_all, ones_where(is_wanted)))[0].id


def _sum_before(row: Logits, token: Token, term: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Returns the sum of `term(logit)` over the tokens that rank before `token`."""
    token_id = token.id.astype(jnp.int32)
    own_run = run_of(token_id)
    is_lower_id = ids_of_run(own_run) < token_id

    def terms(index: jax.Array, run: jax.Array) -> jax.Array:
        wins_ties = (index < own_run) | ((index == own_run) & is_lower_id)
        return jnp.where((run > token.logit) | ((run == token.logit) & wins_ties), term(run), 0.0)

    return row.sum(terms)


def _kth_logit(row: Logits, top_k: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns it, and how many logits are larger."""

    def reaches_k(value: jax.Array) -> jax.Array:
        return row.sum(lambda _, run: ones_where(run >= value)) >= top_k

    floor = largest_float(reaches_k, top_k, num_bits=row.num_bits)
    return floor, row.sum(lambda _, run: ones_where(run > floor))


def _group_bounds(maxima: jax.Array, candidates: Candidates, refused: Token) -> jax.Array:
    """Returns the most that any candidate of each group, ranked before `refused`, can score."""
    key = (candidates.params.key_left, candidates.params.key_right)
    groups = block.tile_indices(len(maxima)) * SPAN + block.lanes()
    # No member ranks before the group's largest logit at the group's lowest id.
    is_before = block.ranked_before(Token(maxima, groups.astype(jnp.float32)), refused)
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
        bounds_ref[...] = bounds = jnp.where(block.tile_indices(len(bounds)) == spans, -jnp.inf, bounds)
        groups = (spans * SPAN + block.lanes()).astype(jnp.uint32)
        minimum, holder = noise.group_minimum(key, groups), noise.holder_of(key, groups)

        def challenge(members: Token, leader: tuple[jax.Array, Token]) -> tuple[jax.Array, Token]:
            ids, logits = members.id.astype(jnp.int32).astype(jnp.uint32), members.logit
            perturbed = candidates.scores(logits) + noise.member_gumbel(key, ids, minimum, holder)
            competes = (
                (lane_bound > score) & candidates.include(logits) & block.ranked_before(members, refused)
            )
            challenger = block.winner(jnp.where(competes, perturbed, -jnp.inf), members)
            return block.select(challenger[0] > leader[0], challenger, leader)

        return *_fold_members(row, spans, challenge, (score, token)), jnp.max(bounds, axis=0)

    initial = (filled(-jnp.inf), refused, jnp.max(bounds_ref[...], axis=0))
    return block.while_any(lambda state: state[2] > state[0], open_groups, initial)[1]
