"""Finds the last token that top-k and top-p keep. A draw does without it; q, p and processed logprobs do not."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.float_order import largest_float
from tpu_spec.pallas_kernels import tiles
from tpu_spec.pallas_kernels.logits import Logits, ids_of_run
from tpu_spec.pallas_kernels.shortlist import Shortlist
from tpu_spec.pallas_kernels.shortlist_draw import ShortlistDraw, count_and_mass_above
from tpu_spec.pallas_kernels.tiles import NO_ID, Token, filled, ones_where, row_sum
from tpu_spec.pallas_kernels.whole_row import Survey


def in_shortlist(
    listed: Shortlist, drawn: ShortlistDraw, is_wanted: jax.Array, num_bits: int | jax.Array
) -> Token:
    """Takes the kept mass to be the least that it can be. The logit is -inf if no listed token is cut."""
    candidates, (logits, ids) = drawn.candidates, listed.tokens
    masses = candidates.masses(logits)

    def is_cut(count: jax.Array, mass: jax.Array) -> jax.Array:
        return candidates.is_cut(count, mass, drawn.least_kept_mass)

    def cuts_the_rest(value: jax.Array) -> jax.Array:
        return is_cut(tiles.row_count(logits >= value), row_sum(jnp.where(logits >= value, masses, 0.0)))

    last_logit = largest_float(cuts_the_rest, listed.bound, num_bits=num_bits)
    count, mass = count_and_mass_above(last_logit, logits, masses)

    def keep_next_tie(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        last_id, num_ties, goes_on = state
        next_id = tiles.row_min(jnp.where((logits == last_logit) & (ids > last_id), ids, NO_ID))
        num_ties += 1
        is_last = is_cut(count + num_ties, mass + num_ties * candidates.masses(last_logit))
        return (
            jnp.where(goes_on > 0, next_id, last_id),
            num_ties,
            jnp.where(is_last | (next_id == NO_ID), 0.0, goes_on),
        )

    initial: tuple[jax.Array, ...] = (filled(-1), filled(0), ones_where(is_wanted & (last_logit > -jnp.inf)))
    return Token(last_logit, tiles.while_any(lambda state: state[2] > 0, keep_next_tie, initial)[0])


def in_row(row: Logits, surveyed: Survey, is_wanted: jax.Array, num_bits: int | jax.Array) -> Token:
    candidates, total, params = surveyed.candidates, surveyed.kept_mass, surveyed.candidates.params

    def mass_from(value: jax.Array) -> jax.Array:
        return row.sum(lambda _, run: jnp.where(run >= value, candidates.masses(run), 0.0))

    def by_top_p() -> jax.Array:
        return largest_float(lambda value: mass_from(value) >= params.top_p * total, total, num_bits=num_bits)

    has_p = is_wanted & (params.top_p < 1)
    logit = jnp.maximum(candidates.floor, jnp.where(has_p, tiles.if_any(has_p, by_top_p, total), -jnp.inf))
    count = row.count(lambda _, run: run > logit)
    mass = row.sum(lambda _, run: jnp.where(run > logit, candidates.masses(run), 0.0))

    def num_ties_before(token_id: jax.Array) -> jax.Array:
        return row.count(lambda index, run: (run == logit) & (ids_of_run(index) < token_id))

    def is_kept(token_id: jax.Array) -> jax.Array:
        ties = num_ties_before(token_id)
        return ~candidates.is_cut(count + ties, mass + ties * candidates.masses(logit), total)

    def search_ties() -> jax.Array:
        num_bits = row.num_tokens.bit_length()

        def narrow(step: Any, last_id: jax.Array) -> jax.Array:
            trial = last_id | 1 << (num_bits - 1 - step)
            return jnp.where(is_kept(trial), trial, last_id)

        return lax.fori_loop(0, num_bits, narrow, 0 * tiles.lanes()).astype(jnp.float32)

    last_tie = row.count(lambda _, run: run == logit) - 1
    cuts_a_tie = is_wanted & (logit > -jnp.inf)
    cuts_a_tie &= candidates.is_cut(count + last_tie, mass + last_tie * candidates.masses(logit), total)
    return Token(logit, jnp.where(cuts_a_tie, tiles.if_any(cuts_a_tie, search_ties, total), NO_ID))
