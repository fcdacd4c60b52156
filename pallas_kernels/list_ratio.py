"""The ratio tests of `reference.verified_tokens`, for rows whose kept set lies in the shortlist.

The residual max(w p - q, 0) is zero outside the kept set, so q is needed only there and at the draft.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from tpu_spec import noise
from tpu_spec.float_order import largest_float
from tpu_spec.pallas_kernels import block
from tpu_spec.pallas_kernels.block import NO_ID, filled, ones_where, row_sum
from tpu_spec.pallas_kernels.candidates import mass
from tpu_spec.pallas_kernels.list_draw import ListDraw, count_and_mass_above
from tpu_spec.pallas_kernels.logits import Logits
from tpu_spec.pallas_kernels.shortlist import Shortlist

# The weight of a row that follows one with no usable q, or for `rejection` one whose draft fell.
NO_WEIGHT = -1.0


class Tested(NamedTuple):
    token_id: jax.Array  # f32; -1 where the list proves nothing
    # For `block`: the residual's mass, or without a usable q the row's own weight.
    residual_mass: jax.Array
    next_weight: jax.Array


def test_draft(
    drafter: Logits,
    listed: Shortlist,
    drawn: ListDraw,
    draft: jax.Array,  # i32
    weight: jax.Array,
    is_wanted: jax.Array,
    *,
    num_bits: int | jax.Array,
    is_block: bool,
) -> Tested:
    """For `rejection` the token is the draft where it stands. For `block` a later row decides that."""
    candidates, params = drawn.candidates, drawn.candidates.params
    is_wanted &= drawn.token_id >= 0
    masses = jnp.where(_kept_set(listed, drawn, is_wanted, num_bits), candidates.masses(listed.logits), 0.0)
    total = row_sum(masses)
    # The first token left out has `total` before it, so it is cut whatever the kept mass really is.
    is_proven = (drawn.least_kept_mass == drawn.most_kept_mass) | (
        total >= params.top_p * drawn.most_kept_mass
    )
    p = masses / total

    best = drafter.max()
    q_total = drafter.sum(lambda _, run: mass(run, best, params.scale), unroll=16)
    q_draft = mass(drafter.at(draft), best, params.scale) / q_total
    # A NaN, from a failed row of the drafter, makes its comparison false.
    has_q = is_wanted & (q_draft > 0)
    ratio = row_sum(jnp.where(listed.ids == draft, p, 0.0)) / q_draft
    if is_block:
        needs_residual, token_id = has_q, drawn.token_id
        next_weight = jnp.where(has_q, jnp.minimum(weight * ratio, 1.0), NO_WEIGHT)
    else:
        is_accepted = has_q & (noise.row_uniform((params.key_left, params.key_right)) < ratio)
        needs_residual = has_q & ~is_accepted
        token_id = jnp.where(is_accepted, draft.astype(jnp.float32), drawn.token_id)

    q = mass(_gather(drafter, listed.ids, needs_residual & (p > 0)), best, params.scale) / q_total
    residual = jnp.maximum(weight * p - q, 0.0)
    residual_mass = row_sum(residual)
    _, redrawn = block.argmax(jnp.log(residual) + drawn.gumbel, listed.ids.astype(jnp.float32))
    # Where rounding leaves no residual, p and q are equal and a draw from p is right.
    token_id = jnp.where(needs_residual & (residual_mass > 0), redrawn, token_id)
    if not is_block:
        next_weight = jnp.where(token_id == draft.astype(jnp.float32), 1.0, NO_WEIGHT)
    return Tested(jnp.where(is_proven, token_id, -1.0), jnp.where(has_q, residual_mass, weight), next_weight)


def _kept_set(
    listed: Shortlist, drawn: ListDraw, is_wanted: jax.Array, num_bits: int | jax.Array
) -> jax.Array:
    """Marks the listed tokens that are kept if the kept mass is the least that it can be."""
    candidates, logits, ids = drawn.candidates, listed.logits, listed.ids.astype(jnp.float32)
    masses = candidates.masses(logits)

    def is_cut(count: jax.Array, mass: jax.Array) -> jax.Array:
        return candidates.is_cut(count, mass, drawn.least_kept_mass)

    def cuts_the_rest(value: jax.Array) -> jax.Array:
        return is_cut(block.row_count(logits >= value), row_sum(jnp.where(logits >= value, masses, 0.0)))

    last_logit = largest_float(cuts_the_rest, listed.bound, num_bits=num_bits)
    count, mass = count_and_mass_above(last_logit, logits, masses)

    def keep_next_tie(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        last_id, num_ties, is_open = state
        next_id = block.row_min(jnp.where((logits == last_logit) & (ids > last_id), ids, NO_ID))
        num_ties += 1
        is_last = is_cut(count + num_ties, mass + num_ties * candidates.masses(last_logit))
        return (
            jnp.where(is_open > 0, next_id, last_id),
            num_ties,
            jnp.where(is_last | (next_id == NO_ID), 0.0, is_open),
        )

    initial: tuple[jax.Array, ...] = (filled(-1), filled(0), ones_where(is_wanted & (last_logit > -jnp.inf)))
    last_id = block.while_any(lambda state: state[2] > 0, keep_next_tie, initial)[0]
    return (logits > last_logit) | ((logits == last_logit) & (ids <= last_id))


def _gather(drafter: Logits, ids: jax.Array, is_needed: jax.Array) -> jax.Array:  # f32[8, 8, 128]
    """Returns the drafter's logits of the marked tokens. Each pass fetches one for every row and lane."""

    def fetch(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        pending = state[0]
        asked = jnp.min(pending, axis=0)
        fetched = filled(NO_ID), drafter.gather(asked.astype(jnp.int32))
        return block.select((pending == asked) & (asked < NO_ID), fetched, state)

    initial = (jnp.where(is_needed, ids.astype(jnp.float32), NO_ID), filled(-jnp.inf, len(ids)))
    return block.while_any(lambda state: jnp.min(state[0], axis=0) < NO_ID, fetch, initial)[1]
