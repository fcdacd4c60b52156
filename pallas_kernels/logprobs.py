"""Logprobs, raw or processed. The shortlist answers what it can, and passes over the row give the rest."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core.noise import LANES
from tpu_spec.pallas_kernels import block
from tpu_spec.pallas_kernels.block import NO_ID, Token, filled
from tpu_spec.pallas_kernels.kept_set import KeptSet
from tpu_spec.pallas_kernels.logits import Logits
from tpu_spec.pallas_kernels.shortlist import Shortlist
from tpu_spec.pallas_kernels.whole_row import first_span_with


class RowLogprobs(NamedTuple):
    """The fields of `results.Logprobs`."""

    sampled: tuple[jax.Array, ...]  # for each token that was asked about
    rank: tuple[jax.Array, ...]
    top_token_ids: jax.Array  # one entry in each lane
    top_logprobs: jax.Array

    @classmethod
    def empty(cls, num_tokens: int) -> Self:
        return cls((filled(-jnp.inf),) * num_tokens, (filled(0),) * num_tokens, filled(-1), filled(-jnp.inf))


class Asked(NamedTuple):
    token_ids: tuple[jax.Array, ...]  # f32 each: the tokens that may be emitted
    num_logprobs: jax.Array  # i32; -1 for none
    has_ids: jax.Array  # bool: these ids take the place of the best tokens:
    ids_ref: Any  # i32[8, >=128]
    as_logits: bool  # the values are logit * scale


def every_token(row: Logits, maxima_ref: Any, listed: Shortlist, num_logprobs: jax.Array) -> KeptSet:
    """Returns the set that no filter has cut, at a temperature of 1. The row's list may be empty."""
    is_listed = listed.size().astype(jnp.int32) >= jnp.maximum(num_logprobs, 1)

    def best_of_row() -> jax.Array:
        row.keep_maxima(maxima_ref)
        return block.row_max(maxima_ref[...])

    best = block.if_any((num_logprobs >= 0) & ~is_listed, best_of_row, block.row_max(listed.logits))
    return KeptSet.unknown()._replace(best=best, mass=row.mass(best, filled(1)))


def find(
    row: Logits,
    maxima_ref: Any,  # the row's group maxima, wherever the list is too short. This overwrites them.
    listed: Shortlist,
    kept: KeptSet,
    scale: jax.Array,
    asked: Asked,
) -> RowLogprobs:
    """A list that holds the whole kept set may have been adjusted without its row, but not with `has_ids`."""
    token_ids, num_logprobs, has_ids = asked.token_ids, asked.num_logprobs, asked.has_ids
    is_wanted, is_infinite = num_logprobs >= 0, kept.best == jnp.inf
    # Among several +inf the first has all the mass, so that one must be found.
    num_best = jnp.where(has_ids, 0, num_logprobs).astype(jnp.float32)
    count = jnp.maximum(num_best, block.ones_where(is_wanted & is_infinite))
    count = jnp.minimum(count, kept.size)
    is_listed, none = listed.size() >= count, Token(filled(-jnp.inf), filled(-1))
    top = _best_in_list(listed, jnp.where(is_listed, count, 0.0), none)
    top = _best_in_row(row, maxima_ref, jnp.where(is_listed, 0.0, count), top)
    first_id, log_total = block.take_lanes(top.id, 0 * block.lanes()), jnp.log(kept.mass)
    top = block.if_any(has_ids, lambda: block.select(has_ids, _asked_tokens(row, kept, asked), top), top)

    def logprob(tokens: Token) -> jax.Array:
        if asked.as_logits:
            return tokens.logit * scale
        finite = (tokens.logit - kept.best) * scale - log_total
        return jnp.where(is_infinite, jnp.where(tokens.id == first_id, 0.0, -jnp.inf), finite)

    def logprob_and_rank(token_id: jax.Array) -> tuple[jax.Array, jax.Array]:
        logit = block.row_max(jnp.where(listed.tokens.id == token_id, listed.logits, -jnp.inf))
        logit = jnp.where(logit > -jnp.inf, logit, row.at(token_id.astype(jnp.int32)))
        is_last, is_above = logit <= kept.end.logit, logit > listed.bound
        in_row = block.if_any(is_wanted & ~is_above & ~is_last, lambda: row.count_from(logit), filled(0))
        rank = jnp.where(is_above, block.row_count(listed.logits >= logit), in_row)
        return logprob(Token(logit, token_id)), jnp.where(is_last, kept.size, rank)

    sampled, rank = zip(*map(logprob_and_rank, token_ids), strict=True)
    is_given = (block.lanes() < num_logprobs) & (has_ids | (top.logit > -jnp.inf))
    found = RowLogprobs(sampled, rank, *block.select(is_given, (top.id, logprob(top)), (none.id, none.logit)))
    return block.select(is_wanted, found, RowLogprobs.empty(len(token_ids)))


def _asked_tokens(row: Logits, kept: KeptSet, asked: Asked) -> Token:
    """Returns one in each lane, with a logit of -inf outside the kept set."""
    ids = asked.ids_ref[:, :LANES]

    def read(place: jax.Array, logits: jax.Array) -> jax.Array:
        logit = row.at(block.take_lanes(ids, jnp.full(block.TILE, place)))
        return jnp.where(block.lanes() == place, logit, logits)

    count = block.most(jnp.where(asked.has_ids, asked.num_logprobs, 0))
    tokens = Token(lax.fori_loop(0, count, read, filled(-jnp.inf)), ids.astype(jnp.float32))
    return Token(jnp.where(kept.includes(tokens) & (ids < row.vocab_size), tokens.logit, -jnp.inf), tokens.id)


def _best_in_list(listed: Shortlist, count: jax.Array, top: Token) -> Token:
    """Puts each row's `count` best tokens into the first lanes of `top`."""
    ids, count = listed.tokens.id, count.astype(jnp.int32)

    def take_best(place: jax.Array, state: tuple[jax.Array, Token]) -> tuple[jax.Array, Token]:
        left, top = state
        token = Token(*block.argmax(left, ids))
        return jnp.where(ids == token.id, -jnp.inf, left), _placed(token, place, count, top)

    return lax.fori_loop(0, block.most(count), take_best, (listed.logits, top))[1]


def _best_in_row(row: Logits, maxima_ref: Any, count: jax.Array, top: Token) -> Token:
    """Likewise. The next token is in the first span with the largest maximum, so only that span is read."""
    count = count.astype(jnp.int32)

    def take_best(place: jax.Array, state: tuple[Token, Token]) -> tuple[Token, Token]:
        last, top = state
        maxima = maxima_ref[...]
        logit = block.row_max(maxima)
        span = block.row_min(first_span_with(maxima, logit).astype(jnp.float32)).astype(jnp.int32)
        runs = row.runs_of_span(span)
        after_id = jnp.where(logit == last.logit, last.id, -1.0)
        token_id, rest = filled(NO_ID), filled(-jnp.inf)
        for run in runs:
            is_next = (run.logit == logit) & (run.id > after_id)
            token_id = jnp.minimum(token_id, jnp.min(jnp.where(is_next, run.id, NO_ID), axis=0))
        token = Token(logit, block.row_min(token_id))
        for run in runs:
            is_left = block.ranked_before(token, run)
            rest = jnp.maximum(rest, jnp.max(jnp.where(is_left, run.logit, -jnp.inf), axis=0))
        maxima_ref[...] = jnp.where(block.tile_indices(len(maxima)) == span, rest, maxima)
        return token, _placed(token, place, count, top)

    return lax.fori_loop(0, block.most(count), take_best, (Token(filled(jnp.inf), filled(-1)), top))[1]


def _placed(token: Token, place: jax.Array, count: jax.Array, top: Token) -> Token:
    return block.select((block.lanes() == place) & (place < count), token, top)
