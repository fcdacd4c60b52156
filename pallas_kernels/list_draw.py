"""A draw from the shortlist alone, with a proof that the tail could not have changed it.

Top-p needs the mass that min-p and top-k leave. Where some of that lies in the tail, it may be known only to
lie between two values. A draw stands if both give the same token.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from tpu_spec.core import noise
from tpu_spec.core.float_order import largest_float
from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.pallas_kernels import block, kept_set
from tpu_spec.pallas_kernels.adjustments import Adjustments
from tpu_spec.pallas_kernels.block import Token, filled, ones_where, row_count
from tpu_spec.pallas_kernels.candidates import Candidates
from tpu_spec.pallas_kernels.kept_set import KeptSet, count_and_mass_above
from tpu_spec.pallas_kernels.logits import Logits
from tpu_spec.pallas_kernels.shortlist import Shortlist

# Noise spans less than 30, so a token this far down never wins, and 2^23 of them add nothing in float32.
_NEGLIGIBLE_SCORE = -40.0


class Needs(NamedTuple):
    """What the list must prove beside the token."""

    kept_set: jax.Array  # bool
    every_token: jax.Array  # bool: the set's tokens are reported, even those too unlikely ever to be drawn


class ListDraw(NamedTuple):
    token_id: jax.Array  # f32; -1 where the list proves nothing
    kept: KeptSet  # of the rows that need it
    gumbel: jax.Array  # f32[8, 8, 128]
    known_mass: jax.Array  # the kept mass where the tail's pass gave it exactly, and 0 elsewhere


def draw(
    row: Logits,
    listed: Shortlist,
    params: DrawParams,
    is_wanted: jax.Array,
    needs: Needs | None,
    num_bits: int | jax.Array,  # how many leading bits of a listed logit can be set
    adjustments: Adjustments | None = None,  # those that the list has had, but not the row in VMEM
) -> ListDraw:
    is_greedy = params.scale == 0
    params = params._replace(
        scale=jnp.where(is_greedy, 1.0, params.scale), top_k=jnp.where(is_greedy, 1.0, params.top_k)
    )
    logits, count = listed.logits, listed.size()
    is_wanted = is_wanted & (count > 0)
    lists_top_k = (params.top_k > 0) & (count >= params.top_k)
    floor = block.if_any(
        is_wanted & lists_top_k,
        lambda: largest_float(
            lambda value: row_count(logits >= value) >= params.top_k, count, num_bits=num_bits
        ),
        count,
    )
    candidates = Candidates(params, block.row_max(logits), jnp.where(lists_top_k, floor, -jnp.inf))
    masses = candidates.masses(logits)
    least = most = listed_mass = candidates.kept_mass(*count_and_mass_above(candidates.floor, logits, masses))

    needs_set, needs_every_token = needs or (block.lanes() < 0,) * 2
    negligible = jnp.where(needs_every_token & (params.top_p == 1), -jnp.inf, _NEGLIGIBLE_SCORE)
    lists_all = lists_top_k | (candidates.scores(listed.bound) < jnp.maximum(params.min_score, negligible))
    needs_tail = is_wanted & ~lists_all & (params.top_p < 1)
    # The pass counts each listed token as if it lay at the bound, which is cheaper than leaving it out.
    clipped_mass = block.if_any(
        needs_tail,
        lambda: row.sum(lambda _, run: candidates.masses_without_min_p(jnp.minimum(run, listed.bound))),
        count,
    )
    keeps_tail = (params.top_k == 0) & (params.min_score == -jnp.inf)
    if adjustments is not None:  # a biased token of the tail may be higher than in VMEM, and any may be lower
        keeps_tail &= ~adjustments.are_on()
        count -= adjustments.num_biases.astype(jnp.float32)
    tail_mass = jnp.maximum(clipped_mass - count * candidates.masses_without_min_p(listed.bound), 0.0)
    most += jnp.where(needs_tail, tail_mass, 0.0)
    least = jnp.where(keeps_tail, most, least)
    lists_kept_set = is_wanted & (lists_all | (needs_tail & (listed_mass >= params.top_p * most)))

    needs_set, kept = needs_set & lists_kept_set, KeptSet.unknown()
    if needs:
        kept = block.if_any(
            needs_set, lambda: kept_set.in_list(listed, candidates, least, needs_set, num_bits), kept
        )
    # The first token left out has the set's mass before it, so it is cut whatever the mass really is.
    is_set_in_doubt = (least != most) & (kept.mass < params.top_p * most)

    tokens = listed.tokens
    gumbel = noise.gumbel((params.key_left, params.key_right), listed.ids.astype(jnp.uint32))
    perturbed = jnp.where(candidates.include(logits), candidates.scores(logits) + gumbel, -jnp.inf)

    def attempt(state: tuple[Token, jax.Array, jax.Array]) -> tuple[Token, jax.Array, jax.Array]:
        refused, is_open = state[0], state[1] > 0
        _, drawn = block.winner(jnp.where(block.ranked_before(tokens, refused), perturbed, -jnp.inf), tokens)
        token = block.select(is_open, drawn, refused)
        # Ties are counted, not summed, because their order in the list depends on the dtype.
        num_ties = row_count((logits == token.logit) & (tokens.id < token.id))
        count, mass = count_and_mass_above(token.logit, logits, masses)
        before = count + num_ties, mass + num_ties * candidates.masses(token.logit)
        is_cut, may_be_cut = candidates.is_cut(*before, most), candidates.is_cut(*before, least)
        is_in_doubt = (needs_set & is_set_in_doubt) | (~needs_set & may_be_cut)
        return token, ones_where(is_open & is_cut & ~needs_set), ones_where(is_in_doubt)

    end = block.select(needs_set, kept.end, KeptSet.unknown().end)
    initial = (end, ones_where(lists_kept_set), filled(0))
    token, _, is_in_doubt = block.while_any(lambda state: state[1] > 0, attempt, initial)
    token_id = jnp.where(lists_kept_set & (is_in_doubt == 0), token.id, -1.0)
    return ListDraw(token_id, kept, gumbel, jnp.where(needs_tail & keeps_tail, most, 0.0))
