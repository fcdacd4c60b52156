"""Logprobs. The most likely tokens come from the shortlist, or where it is too short from the row."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from tpu_spec.noise import GROUP_SIZE, LANES, SPAN
from tpu_spec.pallas_kernels import tiles, whole_row
from tpu_spec.pallas_kernels.logits import Logits
from tpu_spec.pallas_kernels.requests import Plan
from tpu_spec.pallas_kernels.tiles import NO_ID, Token, filled


class Distribution(NamedTuple):
    """A row's softmax, as far as logprobs need it."""

    top: Token  # stacks, with place i in lane i % 128 of tile i // 128; the first is always there
    log_total: jax.Array  # of exp((logit - best) * scale)
    scale: jax.Array

    @classmethod
    def empty(cls, plan: Plan) -> Self:
        return cls(no_top(plan), filled(0), filled(1))

    def logprob(self, tokens: Token) -> jax.Array:
        best = best_of(self.top)
        if_infinite = jnp.where(tokens.id == best.id, 0.0, -jnp.inf)
        return jnp.where(
            best.logit == jnp.inf, if_infinite, (tokens.logit - best.logit) * self.scale - self.log_total
        )

    def top_logprobs(self, count: jax.Array) -> tuple[jax.Array, jax.Array]:  # their ids, then their logprobs
        is_asked = (_places(self.top) < count) & (self.top.logit > -jnp.inf)
        return jnp.where(is_asked, self.top.id, -1.0), jnp.where(is_asked, self.logprob(self.top), -jnp.inf)


def no_top(plan: Plan) -> Token:
    return Token(filled(-jnp.inf, plan.num_logprob_tiles), filled(-1, plan.num_logprob_tiles))


def best_of(top: Token) -> Token:
    return Token(tiles.lane(top.logit[0], 0), tiles.lane(top.id[0], 0))


def top_of_shortlist(listed: Token, count: jax.Array, plan: Plan) -> Token:
    def next_after(last: Token) -> Token:
        return Token(
            *tiles.argmax(jnp.where(tiles.ranked_before(last, listed), listed.logit, -jnp.inf), listed.id)
        )

    return _take_in_turn(next_after, count, plan)


def top_of_row(row: Logits, maxima_ref: Any, count: jax.Array, plan: Plan) -> Token:
    """Each token is sought in the first span that has the best logit left. It uses up the groups' maxima."""
    whole_row.keep_group_maxima(row, maxima_ref)

    def next_after(last: Token) -> Token:
        maxima = maxima_ref[...]
        spans = tiles.tile_indices(len(maxima)).astype(jnp.float32)
        best, span = tiles.argmax(maxima, spans)
        first_id = jnp.minimum(span, len(maxima) - 1.0).astype(jnp.int32) * SPAN
        ids = first_id + tiles.tile_indices(GROUP_SIZE) * LANES + tiles.lanes()
        members = Token(row.tiles_at(first_id, SPAN), ids.astype(jnp.float32))
        is_next = (members.logit == best) & ((best < last.logit) | (members.id > last.id))
        token = Token(best, tiles.row_min(jnp.where(is_next, members.id, NO_ID)))
        left = jnp.max(jnp.where(tiles.ranked_before(token, members), members.logit, -jnp.inf), axis=0)
        maxima_ref[...] = jnp.where(spans == span, left, maxima)
        return token

    return _take_in_turn(next_after, count, plan)


def _take_in_turn(next_after: Callable[[Token], Token], count: jax.Array, plan: Plan) -> Token:
    def take(state: tuple[jax.Array, Token, Token]) -> tuple[jax.Array, Token, Token]:
        place, last, top = state
        token = next_after(last)
        return place + 1, token, tiles.select(_places(top) == place, token, top)

    before_all = Token(filled(jnp.inf), filled(-1))
    return tiles.while_any(lambda state: state[0] < count, take, (jnp.int32(0), before_all, no_top(plan)))[2]


def _places(top: Token) -> jax.Array:
    return tiles.tile_indices(len(top.id)) * LANES + tiles.lanes()
