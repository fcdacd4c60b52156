"""The path for every row: greedy, any k and any nucleus, from passes over the row in VMEM.

Each lane of each span is one noise group. The groups' maxima bound their perturbed scores, so
that noise is made only for each lane's most promising group.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from tpu_spec.core import noise
from tpu_spec.core.float_order import largest_float, next_float
from tpu_spec.core.noise import SPAN
from tpu_spec.metadata.draw_params import DrawParams, Status
from tpu_spec.pallas_kernels import block, kept_set, one_row
from tpu_spec.pallas_kernels.block import NO_ID, Tiles, Token, filled, ones_where
from tpu_spec.pallas_kernels.candidates import Candidates
from tpu_spec.pallas_kernels.kept_set import KeptSet
from tpu_spec.pallas_kernels.logits import RUN, RUNS_PER_SPAN, Logits, ids_of_run, run_of


class Scratch(NamedTuple):
    maxima: Any  # f32[spans, 8, 128]: one value for each group
    bounds: Any  # likewise
    spread: Any  # for finding kept sets, or None

    @classmethod
    def shapes(cls, width: int, *, finds_sets: bool) -> Self:
        per_group = pltpu.VMEM((width // SPAN, *block.TILE), jnp.float32)
        return cls(per_group, per_group, one_row.scratch_shape(width) if finds_sets else None)


def draw(
    row: Logits,
    scratch: Scratch,
    params: DrawParams,
    is_wanted: jax.Array,
    needs_set: jax.Array,
    known_mass: jax.Array,  # what min-p and top-k leave, or 0 where that is not known yet
    num_bits: int | jax.Array,  # how many leading bits of a logit can be set
) -> tuple[jax.Array, KeptSet]:
    """Returns each row's id or minus its status, and its kept set if needed. `scratch` has the maxima."""
    maxima = scratch.maxima[...]
    lane_best = jnp.max(maxima, axis=0)
    has_nan = block.row_has(jnp.isnan(maxima))  # a CPU's max may drop a NaN
    best = block.row_max(lane_best)
    is_random = (params.scale > 0) & (jnp.abs(best) < jnp.inf) & ~has_nan

    def first_best() -> jax.Array:
        def lowest_id(members: Token, lowest: jax.Array) -> jax.Array:
            return jnp.minimum(lowest, jnp.min(jnp.where(members.logit == best, members.id, NO_ID), axis=0))

        spans = first_span_with(scratch.maxima[...], lane_best)
        return block.row_min(_fold_members(row, spans, lowest_id, filled(NO_ID)))

    def drawn() -> tuple[jax.Array, KeptSet]:
        is_drawn = is_wanted & is_random
        return _draw_random(row, scratch, params, best, is_drawn, is_drawn & needs_set, known_mass, num_bits)

    best_id = block.if_any(is_wanted & ~is_random, first_best, best)
    only_best = best_id, KeptSet(best, Token(best, best_id + 1), size=filled(1), mass=filled(1))
    token_id, kept = block.select(is_random, block.if_any(is_wanted & is_random, drawn, only_best), only_best)
    token_id = jnp.where(best == -jnp.inf, -float(Status.NO_TOKEN_LEFT), token_id)
    return jnp.where(has_nan, -float(Status.NAN_LOGITS), token_id), kept


def draw_unfiltered(row: Logits, scratch: Scratch, params: DrawParams, is_wanted: jax.Array) -> jax.Array:
    """Draws from the softmax of the row as it is. A row of -inf gives -1."""
    row.keep_maxima(scratch.maxima)
    best = block.row_max(scratch.maxima[...])
    candidates = Candidates(params.unfiltered(), best, filled(-jnp.inf))
    is_wanted &= best > -jnp.inf
    token = _best_before(row, scratch, candidates, KeptSet.unknown().end, is_wanted)
    return jnp.where(is_wanted, token.id, -1.0)


def first_span_with(per_span: jax.Array, value: jax.Array) -> jax.Array:  # i32[8, 128]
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
    needs_set: jax.Array,
    known_mass: jax.Array,
    num_bits: int | jax.Array,
) -> tuple[jax.Array, KeptSet]:
    has_k, has_p = is_wanted & (params.top_k > 0), is_wanted & (params.top_p < 1)
    floor, count_above = block.if_any(has_k, lambda: _kth_logit(row, params.top_k, num_bits), (best, best))
    candidates = Candidates(params, best, jnp.where(has_k, floor, -jnp.inf))

    def filtered_mass() -> jax.Array:
        mass = row.sum(lambda _, run: jnp.where(run > candidates.floor, candidates.masses(run), 0.0))
        return candidates.kept_mass(jnp.where(has_k, count_above, 0.0), mass)

    def mass_left() -> jax.Array:  # both ways add the same terms in the same order
        is_filtered = lacks_mass & (has_k | (params.min_score > -jnp.inf))
        return lax.cond(block.any_row(is_filtered), filtered_mass, lambda: row.mass(best, params.scale))

    lacks_mass, kept = has_p & (known_mass == 0), KeptSet.unknown()
    total = jnp.where(known_mass > 0, known_mass, block.if_any(lacks_mass, mass_left, best))
    if scratch.spread is not None:
        kept = block.if_any(
            needs_set,
            lambda: kept_set.in_row(row, scratch.spread, candidates, total, needs_set, num_bits),
            kept,
        )

    def attempt(state: tuple[Token, jax.Array]) -> tuple[Token, jax.Array]:
        refused, is_open = state[0], state[1] > 0
        token = _best_before(row, scratch, candidates, refused, is_open)
        is_open &= ~needs_set  # a draw from the kept set itself needs no check

        def sum_before(is_needed: jax.Array, term: Callable[[jax.Array], jax.Array]) -> jax.Array:
            summed = block.if_any(is_needed, lambda: _sum_before(row, token, term), best)
            return jnp.where(is_needed, summed, 0.0)

        # Top-k cuts no candidate but one that ties with the k-th.
        count = sum_before(is_open & has_k & (token.logit == floor), jnp.ones_like)
        mass = sum_before(is_open & has_p, candidates.masses_without_min_p)
        return token, ones_where(candidates.is_cut(count, mass, total))

    end = block.select(needs_set, kept.end, KeptSet.unknown().end)
    return block.while_any(lambda state: state[1] > 0, attempt, (end, ones_where(is_wanted)))[0].id, kept


def _sum_before(row: Logits, token: Token, term: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Returns the sum of `term(logit)` over the tokens that rank before `token`."""
    own_run, above = run_of(token.id.astype(jnp.int32)), next_float(token.logit)

    def terms(index: jax.Array, run: jax.Array) -> jax.Array:  # a tie in an earlier run ranks before it
        return jnp.where(run >= jnp.where(index < own_run, token.logit, above), term(run), 0.0)

    own = row.run_of_each_row(jnp.minimum(own_run, row.width // RUN - 1))
    num_ties = block.row_count((own.logit == token.logit) & (own.id < token.id))
    return row.sum(terms) + num_ties * term(token.logit)


def _kth_logit(row: Logits, top_k: jax.Array, num_bits: int | jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns it, and how many logits are larger."""

    def reaches_k(value: jax.Array) -> jax.Array:
        return row.count_from(value) >= top_k

    floor = largest_float(reaches_k, top_k, num_bits=num_bits)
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


def _best_before(
    row: Logits, scratch: Scratch, candidates: Candidates, refused: Token, is_wanted: jax.Array
) -> Token:
    """Opens each lane's most promising group, again and again until no bound beats the winner."""
    key, bounds_ref = (candidates.params.key_left, candidates.params.key_right), scratch.bounds
    bounds_ref[...] = jnp.where(is_wanted, _group_bounds(scratch.maxima[...], candidates, refused), -jnp.inf)

    def open_groups(state: tuple[jax.Array, Token, jax.Array]) -> tuple[jax.Array, Token, jax.Array]:
        score, token, lane_bound = state
        bounds = bounds_ref[...]
        spans = first_span_with(bounds, lane_bound)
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
