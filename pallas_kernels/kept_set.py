"""Finds the kept set's edge, size and mass. Ratio tests and processed logprobs need them; a draw does not."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core.float_order import largest_float
from tpu_spec.core.noise import SPAN
from tpu_spec.metadata.params import FLOAT32_TINY
from tpu_spec.pallas_kernels import block, one_row
from tpu_spec.pallas_kernels.block import NO_ID, Token, filled, ones_where, row_count, row_sum
from tpu_spec.pallas_kernels.candidates import Candidates, mass
from tpu_spec.pallas_kernels.logits import RUNS_PER_SPAN, Logits
from tpu_spec.pallas_kernels.shortlist import Shortlist

_LARGEST_FLOAT32 = float(jnp.finfo(jnp.float32).max)


class KeptSet(NamedTuple):
    """The tokens that rank before `end`."""

    best: jax.Array  # the largest logit
    end: Token
    size: jax.Array  # NO_ID where nothing is cut, since nothing is counted then
    mass: jax.Array  # the best token's being 1

    @classmethod
    def unknown(cls) -> Self:
        """Holds every token above -inf."""
        return cls(filled(0), Token(filled(-jnp.inf), filled(0)), filled(NO_ID), filled(1))

    def includes(self, tokens: Token) -> jax.Array:
        return block.ranked_before(tokens, self.end)

    def probabilities(self, tokens: Token, scale: jax.Array) -> jax.Array:
        logits, best = (jnp.minimum(x, _LARGEST_FLOAT32) for x in (tokens.logit, self.best))  # +inf has 1
        return jnp.where(self.includes(tokens), mass(logits, best, scale) * (1 / self.mass), 0.0)


def count_and_mass_above(
    logit: jax.Array, logits: jax.Array, masses: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return row_count(logits > logit), row_sum(jnp.where(logits > logit, masses, 0.0))


def _nucleus_mass(candidates: Candidates, total: jax.Array) -> jax.Array:
    return jnp.maximum(candidates.params.top_p * total, FLOAT32_TINY)  # so that the best token is kept


def in_list(
    listed: Shortlist,
    candidates: Candidates,
    total: jax.Array,  # the mass that min-p and top-k leave
    is_wanted: jax.Array,
    num_bits: int | jax.Array,
) -> KeptSet:
    """Returns the part of the kept set that is listed."""
    logits, ids = listed.tokens
    logits = jnp.where(candidates.include(logits), logits, -jnp.inf)
    masses = candidates.masses_without_min_p(logits)

    def reaches_top_p(value: jax.Array) -> jax.Array:
        return row_sum(jnp.where(logits >= value, masses, 0.0)) >= _nucleus_mass(candidates, total)

    has_p, nothing = is_wanted & (candidates.params.top_p < 1), filled(-jnp.inf)
    by_top_p = block.if_any(has_p, lambda: largest_float(reaches_top_p, total, num_bits=num_bits), nothing)
    least = block.row_min(jnp.where(logits > -jnp.inf, logits, jnp.inf))
    last_logit = jnp.maximum(least, jnp.where(has_p, by_top_p, -jnp.inf))
    size, mass_above = count_and_mass_above(last_logit, logits, masses)
    tie_mass = candidates.masses_without_min_p(last_logit)

    def keep_next_tie(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        last_id, num_ties, is_open = state
        next_id = block.row_min(jnp.where((logits == last_logit) & (ids > last_id), ids, NO_ID))
        is_found = (is_open > 0) & (next_id < NO_ID)
        num_ties += ones_where(is_found)
        is_last = candidates.is_cut(size + num_ties, mass_above + num_ties * tie_mass, total)
        return jnp.where(is_found, next_id, last_id), num_ties, ones_where(is_found & ~is_last)

    initial: tuple[jax.Array, ...] = (filled(-1), filled(0), ones_where(is_wanted))
    last_id, num_ties, _ = block.while_any(lambda state: state[2] > 0, keep_next_tie, initial)
    end = Token(last_logit, last_id + 1)
    return KeptSet(candidates.best, end, size + num_ties, mass_above + num_ties * tie_mass)


def in_row(
    row: Logits,
    spread_ref: Any,  # of `one_row.scratch_shape`
    candidates: Candidates,
    total: jax.Array,  # the mass that min-p and top-k leave, where top-p needs it
    is_wanted: jax.Array,
    num_bits: int | jax.Array,
) -> KeptSet:
    params, masses = candidates.params, candidates.masses_without_min_p
    has_filter = (params.top_k > 0) | (params.top_p < 1) | (params.min_score > -jnp.inf)
    row_mass = block.if_any(is_wanted & ~has_filter, lambda: row.mass(candidates.best, params.scale), total)
    whole = KeptSet.unknown()._replace(best=candidates.best, mass=row_mass)
    is_wanted &= has_filter

    def last_of_nucleus(whole_sum: one_row.RowSum, own: tuple[jax.Array, ...]) -> jax.Array:
        best, scale, nucleus_mass = own

        def reaches_top_p(value: jax.Array) -> jax.Array:
            return whole_sum(lambda x: jnp.where(x >= value, mass(x, best, scale), 0.0)) >= nucleus_mass

        return largest_float(reaches_top_p, best, num_bits=num_bits)

    def filtered() -> KeptSet:
        per_row: tuple[jax.Array, ...] = candidates.best, params.scale, _nucleus_mass(candidates, total)
        by_top_p = one_row.map_rows(last_of_nucleus, row, spread_ref, per_row, is_wanted & (params.top_p < 1))
        # The largest logit that min-p removes.
        by_min_p = largest_float(lambda value: candidates.scores(value) < params.min_score, total)
        last_logit = jnp.maximum(jnp.maximum(candidates.floor, by_min_p), by_top_p)
        size = row.sum(lambda _, run: ones_where(run > last_logit))
        mass_above = row.sum(lambda _, run: jnp.where(run > last_logit, masses(run), 0.0))

        def keeps(num_ties: jax.Array) -> jax.Array:
            before = num_ties - 1
            is_cut = candidates.is_cut(size + before, mass_above + before * masses(last_logit), total)
            return (before < 0) | ~is_cut

        has_ties, no_ties = is_wanted & (last_logit > by_min_p), (filled(0), filled(0))
        ties = block.if_any(has_ties, lambda: _leading_ties(row, last_logit, keeps), no_ties)
        end_id, num_ties = block.select(has_ties, ties, no_ties)
        end = Token(last_logit, end_id)
        return KeptSet(candidates.best, end, size + num_ties, mass_above + num_ties * masses(last_logit))

    return block.select(has_filter, block.if_any(is_wanted, filtered, whole), whole)


def _leading_ties(
    row: Logits, logit: jax.Array, keeps: Callable[[jax.Array], jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Takes as many tokens with this logit as `keeps` allows, by id. Returns the next id, and how many."""

    def count_span(span: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        def add_run(index: jax.Array, counts: jax.Array) -> jax.Array:
            return counts + jnp.sum(ones_where(row.run(span * RUNS_PER_SPAN + index) == logit), axis=0)

        num_before, *last = state
        last = block.select(keeps(num_before), [jnp.full(block.TILE, span), num_before], last)
        return num_before + row_sum(row.loop(RUNS_PER_SPAN, add_run, filled(0), RUNS_PER_SPAN)), *last

    initial: tuple[jax.Array, ...] = (filled(0), 0 * block.lanes(), filled(0))
    _, span, num_before = row.loop(row.width // SPAN, count_span, initial, unroll=2)
    tie_ids = [jnp.where(run.logit == logit, run.id, NO_ID) for run in row.runs_of_span(span)]

    def narrow(step: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        end_id = state[0] + jnp.full(block.TILE, SPAN >> step).astype(jnp.float32)
        counts = functools.reduce(operator.add, (ones_where(ids < end_id) for ids in tie_ids))
        num_ties = num_before + row_sum(counts)
        return block.select(keeps(num_ties), (end_id, num_ties), state)

    return lax.fori_loop(0, SPAN.bit_length(), narrow, ((span * SPAN).astype(jnp.float32), num_before))
