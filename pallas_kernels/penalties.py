"""Bias and penalties: on the shortlist alone where that is enough, and else on the copy of the row."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from tpu_spec.metadata.layout import Settings
from tpu_spec.noise import LANES
from tpu_spec.pallas_kernels import bitmasks, masks, tiles
from tpu_spec.pallas_kernels.logits import Logits, tile_at
from tpu_spec.pallas_kernels.requests import Plan, Requests
from tpu_spec.pallas_kernels.shortlist import DEPTH, Shortlist
from tpu_spec.pallas_kernels.tiles import filled

_BIASES, _OUTPUTS = ("bias_ids", "bias_values"), ("output_ids", "output_counts")

# An entry's index in the table of biases, and its token -> a tile with the token's logit in the token's lane.
BiasedLogit = Callable[[jax.Array, jax.Array], jax.Array]


def fit_shortlist(requests: Requests, plan: Plan) -> jax.Array:
    """Says whether the penalties only lower logits, so that no token of the tail can join the shortlist."""
    settings = requests.settings
    only_lower = (settings.repetition_penalty >= 1) & (
        jnp.minimum(settings.frequency_penalty, settings.presence_penalty) >= 0
    )
    history_fits = settings.num_distinct_outputs + requests.work.offset <= plan.max_distinct_outputs
    return (settings.has_penalties == 0) | (only_lower & history_fits)


def adjust_shortlist(
    listed: Shortlist, requests: Requests, is_wanted: jax.Array, logit_of: BiasedLogit
) -> Shortlist:
    """A token that its bias lifts out of the tail is looked up, and joins the list."""
    settings = requests.settings
    logits, ids, bound = _add_bias(listed, requests, jnp.where(is_wanted, settings.num_biases, 0), logit_of)
    has_penalties = is_wanted & (settings.has_penalties != 0)

    def in_prompt() -> jax.Array:
        def read_place(place: jax.Array, bits: jax.Array) -> jax.Array:
            is_place = tiles.tile_indices(DEPTH) == place
            token_ids = jnp.sum(jnp.where(is_place, ids, 0), axis=0)
            return jnp.where(
                is_place, bitmasks.bit_of(requests.table("in_prompt"), token_ids, requests.loop), bits
            )

        return requests.loop(DEPTH, read_place, 0 * ids, unroll=1)

    def penalised() -> jax.Array:
        counts = requests.fold_entries(
            jnp.where(has_penalties, settings.num_distinct_outputs, 0),
            _OUTPUTS,
            lambda counts, _, token_id, count: jnp.where(ids == token_id, count, counts),
            0 * ids,
            per_trip=32,
            unroll=16,
        )
        for draft in requests.earlier_drafts:
            counts = jnp.where(ids == draft, counts + 1, counts)
        is_prompt = tiles.if_any(settings.repetition_penalty != 1, in_prompt, 0 * ids) != 0
        repeated = jnp.where(is_prompt | (counts > 0), _repeated(logits, settings), logits)
        return jnp.where(counts > 0, _generated(repeated, counts, settings), repeated)

    return Shortlist.above(bound, tiles.if_any(has_penalties, penalised, logits), ids)


def adjust_row(row: Logits, requests: Requests, is_wanted: jax.Array, words_ref: Any) -> jax.Array:
    """Returns how many distinct outputs each row has, its earlier drafts included."""
    settings = requests.settings
    has_penalties = is_wanted & (settings.has_penalties != 0)

    def add_biases(_: None, token_ids: jax.Array, biases: jax.Array) -> None:
        def biased(logit: jax.Array, bias: jax.Array) -> jax.Array:
            return jnp.where(bias == -jnp.inf, masks.banned(logit), logit + bias)

        row.edit(requests.columns_of(token_ids), biases, biased, per_trip=8)

    requests.fold_tiles(jnp.where(is_wanted, settings.num_biases, 0), _BIASES, add_biases, None)

    @pl.when(tiles.any_row(has_penalties & (settings.repetition_penalty != 1)))
    def _penalise_prompt() -> None:
        bitmasks.rewrite_marked(
            row,
            lambda span: jnp.where(has_penalties, tile_at(requests.table("in_prompt"), span), 0),
            lambda run, is_prompt: jnp.where(is_prompt, _repeated(run, settings), run),
            words_ref,
        )

    def penalise(token_ids: jax.Array, counts: jax.Array, per_trip: int) -> None:
        def generated(logit: jax.Array, entry: jax.Array) -> jax.Array:
            return _generated(
                jnp.where(entry & 1 != 0, logit, _repeated(logit, settings)), entry >> 1, settings
            )

        columns = requests.columns_of(token_ids)
        is_prompt = bitmasks.bit_of(requests.table("in_prompt"), columns, requests.loop)
        row.edit(columns, 2 * counts + is_prompt, generated, per_trip)

    drafts = [jnp.where(has_penalties, draft, -1) for draft in requests.earlier_drafts]

    def penalise_outputs(
        matches: list[jax.Array], token_ids: jax.Array, counts: jax.Array
    ) -> list[jax.Array]:
        now = [(token_ids == draft).astype(jnp.int32) for draft in drafts]
        penalise(token_ids, sum(now, counts), per_trip=16)
        return [earlier | match for earlier, match in zip(matches, now, strict=True)]

    num_distinct = jnp.where(has_penalties, settings.num_distinct_outputs, 0)
    matches = requests.fold_tiles(num_distinct, _OUTPUTS, penalise_outputs, [0 * draft for draft in drafts])
    for first in range(0, len(drafts), LANES):
        new_ids = jnp.full(tiles.TILE, -1)
        for index in range(first, min(first + LANES, len(drafts))):
            is_known = tiles.row_has((matches[index] != 0) | (new_ids == drafts[index]))
            for earlier in drafts[:first]:
                is_known |= earlier == drafts[index]
            new_ids = jnp.where((tiles.lanes() == index - first) & ~is_known, drafts[index], new_ids)
        penalise(
            new_ids, sum(((new_ids == draft).astype(jnp.int32) for draft in drafts), 0 * new_ids), per_trip=2
        )
        num_distinct += tiles.row_count(new_ids >= 0).astype(jnp.int32)
    return num_distinct


def _repeated(logits: jax.Array, settings: Settings) -> jax.Array:
    penalty = settings.repetition_penalty
    # A chip's division is not exact, so a row without the penalty must not go through it.
    return jnp.where(logits > jnp.where(penalty == 1, jnp.inf, 0.0), logits / penalty, logits * penalty)


def _generated(logits: jax.Array, counts: jax.Array, settings: Settings) -> jax.Array:
    return logits - settings.frequency_penalty * counts.astype(jnp.float32) - settings.presence_penalty


def _add_bias(
    listed: Shortlist, requests: Requests, num_biases: jax.Array, logit_of: BiasedLogit
) -> Shortlist:
    def add(
        state: tuple[jax.Array, ...], index: jax.Array, token_id: jax.Array, bias: jax.Array
    ) -> tuple[jax.Array, ...]:
        logits, lifted, lifted_ids, num_lifted = state
        tile = logit_of(index, token_id)
        is_token = (tiles.lanes() == token_id & (LANES - 1)) & (token_id >= 0)
        is_lifted = is_token & (tile <= listed.bound) & (tile + bias > listed.bound)
        return (
            jnp.where(listed.ids == token_id, logits + bias, logits),
            *tiles.select(is_lifted, (tile + bias, token_id), (lifted, lifted_ids)),
            num_lifted + tiles.ones_where(is_lifted),
        )

    initial: tuple[jax.Array, ...] = (listed.logits, filled(-jnp.inf), tiles.lanes(), filled(0))
    logits, lifted, lifted_ids, num_lifted = requests.fold_entries(
        num_biases, _BIASES, add, initial, per_trip=4, unroll=4
    )
    is_last = tiles.tile_indices(DEPTH) == DEPTH - 1
    logits, ids = tiles.select(is_last, (lifted, lifted_ids), (logits, listed.ids))
    # A lane has one free place. If two tokens need it, the list proves nothing.
    return Shortlist(logits, ids, jnp.where(tiles.row_has(num_lifted > 1), jnp.inf, listed.bound))
