"""The path for every row: greedy, any k and any nucleus, from passes over the row in VMEM.

Each lane of each span is one noise group. The first pass keeps the groups' maxima, which bound their
perturbed scores, so that noise is made only for each lane's most promising group.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec import noise
from tpu_spec.float_order import largest_float
from tpu_spec.metadata.draw_params import DrawParams, Status
from tpu_spec.noise import GROUP_SIZE, LANES, SPAN
from tpu_spec.pallas_kernels import block
from tpu_spec.pallas_kernels.block import NO_ID, Token, any_row, filled, ones_where, row_max, row_sum
from tpu_spec.pallas_kernels.draw_and_check import Candidates, draw_and_check

_Pair = tuple[jax.Array, jax.Array]


def draw(
    logits_ref: Any,
    maxima_ref: Any,  # scratch, f32[spans, 8, 128]
    bounds_ref: Any,  # scratch, f32[spans, 8, 128]
    params: DrawParams,
    is_wanted: jax.Array,
) -> jax.Array:
    """Returns each row's id, or minus its status."""

    def keep_maxima(span: jax.Array, logits: jax.Array, lane_best: jax.Array) -> jax.Array:
        maxima_ref[span] = maxima = jnp.max(logits, axis=0)
        return jnp.maximum(lane_best, maxima)

    lane_best = block.fold_spans(logits_ref, keep_maxima, filled(-jnp.inf))
    best, has_nan = row_max(lane_best), block.row_has(jnp.isnan(lane_best))
    is_random = (params.scale > 0) & (jnp.abs(best) < jnp.inf) & ~has_nan

    def first_best() -> jax.Array:
        logits, ids = _gather_groups(logits_ref, _first_span_with(maxima_ref[...], lane_best))
        return block.row_min(jnp.where(logits == best, ids.astype(jnp.float32), NO_ID))

    def drawn() -> jax.Array:
        return _draw_random(logits_ref, maxima_ref, bounds_ref, params, best, is_wanted & is_random)

    token_id = jnp.where(
        is_random, _if_any(is_wanted & is_random, drawn), _if_any(is_wanted & ~is_random, first_best)
    )
    token_id = jnp.where(best == -jnp.inf, -float(Status.NO_TOKEN_LEFT), token_id)
    return jnp.where(has_nan, -float(Status.NAN_LOGITS), token_id)


def _if_any(is_needed: jax.Array, compute: Callable[[], Any], *, num_results: int = 1) -> Any:
    unused = filled(0.0) if num_results == 1 else (filled(0.0),) * num_results
    return lax.cond(any_row(is_needed), compute, lambda: unused)


def _first_span_with(per_span: jax.Array, value: jax.Array) -> jax.Array:  # i32[8, 128]
    spans = block.tile_indices(len(per_span)).astype(jnp.float32)
    return jnp.min(jnp.where(per_span == value, spans, len(per_span) - 1.0), axis=0).astype(jnp.int32)


def _gather_groups(logits_ref: Any, spans: jax.Array) -> _Pair:  # f32 and i32 [32, 8, 128]
    """Returns the logits and ids of one group per row and lane. A TPU cannot gather, so this is a pass."""
    logits = block.fold_spans(
        logits_ref,
        lambda span, logits, gathered: jnp.where(spans == span, logits, gathered),
        jnp.zeros((GROUP_SIZE, *block.TILE), jnp.float32),
    )
    return logits, spans * SPAN + block.lanes() + block.tile_indices(GROUP_SIZE) * LANES


def _draw_random(
    logits_ref: Any,
    maxima_ref: Any,
    bounds_ref: Any,
    params: DrawParams,
    best: jax.Array,
    is_wanted: jax.Array,
) -> jax.Array:
    has_k = is_wanted & (params.top_k > 0)
    floor = jnp.where(has_k, _if_any(has_k, lambda: _kth_logit(logits_ref, params.top_k)), -jnp.inf)
    candidates = Candidates(params, best, floor)

    def count_and_mass(marks: Callable[[jax.Array, jax.Array], jax.Array]) -> _Pair:
        def add_span(span: jax.Array, logits: jax.Array, totals: _Pair) -> _Pair:
            is_marked = marks(span, logits)
            masses = jnp.where(is_marked, candidates.masses(logits), 0.0)
            return totals[0] + jnp.sum(ones_where(is_marked), axis=0), totals[1] + jnp.sum(masses, axis=0)

        count, mass = block.fold_spans(logits_ref, add_span, (filled(0.0), filled(0.0)))
        return row_sum(count), row_sum(mass)

    def count_and_mass_before(token: Token, is_needed: jax.Array) -> _Pair:
        def is_before(span: jax.Array, logits: jax.Array) -> jax.Array:
            offset = token.id.astype(jnp.int32) - span * SPAN - block.lanes()
            is_lower_id = block.tile_indices(GROUP_SIZE) * LANES < offset
            return (logits > token.logit) | ((logits == token.logit) & is_lower_id)

        return _if_any(is_needed, lambda: count_and_mass(is_before), num_results=2)

    kept_mass = _if_any(
        is_wanted & (params.top_p < 1),
        lambda: candidates.kept_mass(*count_and_mass(lambda _, logits: logits > floor)),
    )

    def draw_before(refused: Token, is_open: jax.Array) -> Token:
        bounds_ref[...] = jnp.where(is_open, _group_bounds(maxima_ref[...], candidates, refused), -jnp.inf)
        return _best_in_groups(logits_ref, bounds_ref, candidates, refused)

    return draw_and_check(params, is_wanted, kept_mass, draw_before, count_and_mass_before)


def _kth_logit(logits_ref: Any, top_k: jax.Array) -> jax.Array:
    def reaches_k(value: jax.Array) -> jax.Array:
        counts = block.fold_spans(
            logits_ref,
            lambda _, logits, count: count + jnp.sum(ones_where(logits >= value), axis=0),
            filled(0.0),
        )
        return row_sum(counts) >= top_k

    return largest_float(reaches_k, top_k, num_bits=8 * logits_ref.dtype.itemsize)


def _group_bounds(maxima: jax.Array, candidates: Candidates, refused: Token) -> jax.Array:
    """Returns the most that any candidate of each group, ranked before `refused`, can score."""
    params = candidates.params
    groups = block.tile_indices(len(maxima)) * SPAN + block.lanes()
    # No member ranks before the group's largest logit at the group's lowest id.
    can_win = candidates.include(maxima) & block.ranked_before(
        Token(maxima, groups.astype(jnp.float32)), refused
    )
    largest_gumbel = -jnp.log(
        noise.group_minimum((params.key_left, params.key_right), groups.astype(jnp.uint32))
    )
    return jnp.where(can_win, candidates.scores(maxima) + largest_gumbel, -jnp.inf)


def _best_in_groups(logits_ref: Any, bounds_ref: Any, candidates: Candidates, refused: Token) -> Token:
    """Opens each lane's most promising group, again and again until no bound beats the winner."""
    key = (candidates.params.key_left, candidates.params.key_right)

    def open_groups(state: tuple[jax.Array, Token, jax.Array]) -> tuple[jax.Array, Token, jax.Array]:
        score, token, lane_bound = state
        bounds = bounds_ref[...]
        spans = _first_span_with(bounds, lane_bound)
        bounds_ref[...] = bounds = jnp.where(block.tile_indices(len(bounds)) == spans, -jnp.inf, bounds)
        logits, ids = _gather_groups(logits_ref, spans)
        members, groups = Token(logits, ids.astype(jnp.float32)), ids[0].astype(jnp.uint32)
        gumbel = noise.member_gumbel(
            key, ids.astype(jnp.uint32), noise.group_minimum(key, groups), noise.holder_of(key, groups)
        )
        competes = (lane_bound > score) & candidates.include(logits) & block.ranked_before(members, refused)
        challenger = block.winner(jnp.where(competes, candidates.scores(logits) + gumbel, -jnp.inf), members)
        return *block.select(challenger[0] > score, challenger, (score, token)), jnp.max(bounds, axis=0)

    initial = (filled(-jnp.inf), refused, jnp.max(bounds_ref[...], axis=0))
    return lax.while_loop(lambda state: any_row(state[2] > state[0]), open_groups, initial)[1]
