"""Finds where top-k or top-p ends, in rows that are spread over chips.

Each round cuts a bracket of logits in sixteen and adds up the weight above each cut, until the bracket holds
one value. That takes at most nine rounds, and for bfloat16 five. Logits are compared by `order_keys`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.sampling.row_blocks import map_row_blocks
from tpu_spec.sampling.sharded.shard import Shard, as_words

DROPPED = int(jnp.iinfo(jnp.int32).min)
_HIGHEST = int(jnp.iinfo(jnp.int32).max)
_NUM_CUTS = 16


class _Bracket(NamedTuple):
    """The keys from `low` up to but not including `high` hold the last token that is kept. All are [R]."""

    low: jax.Array
    high: jax.Array
    weight_above: jax.Array  # of the keys from `high` on
    total: jax.Array
    num_earlier: jax.Array  # the bracket's tokens on the chips before this one


def order_keys(logits: jax.Array) -> jax.Array:  # f32 -> i32
    """Returns integers that compare as the logits do, and `DROPPED` for -inf."""
    bits = as_words(logits)
    keys = jnp.where(logits == 0, 0, jnp.where(bits < 0, bits ^ _HIGHEST, bits))
    return jnp.where(logits > -jnp.inf, keys, DROPPED)


def keep_leading(
    shard: Shard,
    keys: jax.Array,  # i32[R, W]
    weights: jax.Array | None,  # f32[R, W]; None counts tokens
    limit_of: Callable[[jax.Array], jax.Array],  # a row's total weight -> its limit
    is_on: jax.Array,  # bool[R]
    is_any_on: jax.Array,  # bool[], for the whole mesh
    span: tuple[jax.Array, jax.Array],  # i32[R] each: no key that counts lies outside
) -> tuple[jax.Array, jax.Array]:
    """Drops each token that has `limit` or more ranked before it. Returns the keys and a bound below them."""

    @jax.named_scope("search_round")
    def narrow(state: tuple[_Bracket, jax.Array]) -> tuple[_Bracket, jax.Array]:
        bracket, _ = state
        cuts = _cuts(bracket)
        reached = shard.add_up(map_row_blocks(_weight_from, keys, weights, cuts[:, :-1]))
        total = jnp.maximum(bracket.total, reached[:, 0])
        lowest, highest, num_earlier, is_any_open = _survey(shard, keys, bracket)
        part = jnp.sum(reached[:, 1:] >= limit_of(total)[:, None], axis=1, keepdims=True)
        low, high = jnp.take_along_axis(cuts, part + jnp.arange(2), axis=1).T
        above = jnp.concatenate([reached[:, 1:], bracket.weight_above[:, None]], axis=1)
        is_open = lowest < highest
        return _Bracket(
            low=jnp.where(is_open, jnp.maximum(low, lowest), bracket.low),
            high=jnp.where(is_open, jnp.minimum(high, highest + 1), bracket.high),
            weight_above=jnp.where(is_open, jnp.take_along_axis(above, part, 1)[:, 0], bracket.weight_above),
            total=total,
            num_earlier=num_earlier,
        ), is_any_open

    nothing = jnp.zeros(len(keys), jnp.float32)
    initial = _Bracket(
        span[0], jnp.where(is_on, span[1] + 1, span[0]), nothing, nothing, jnp.zeros_like(span[0])
    )
    bracket, _ = lax.while_loop(lambda state: state[1], narrow, (initial, is_any_on))

    def drop_the_rest() -> jax.Array:
        low, high, weight_above, total, num_earlier = (field[:, None] for field in bracket)
        is_tied = (keys >= low) & (keys < high)
        ties_before = num_earlier + jnp.cumsum(is_tied, axis=1, dtype=jnp.int32) - 1
        before = weight_above + ties_before * (1.0 if weights is None else weights)
        is_inside = (before < limit_of(total[:, 0])[:, None]) | (before == 0)
        return jnp.where(~is_on[:, None] | (keys >= high) | (is_tied & is_inside), keys, DROPPED)

    return lax.cond(is_on.any(), drop_the_rest, lambda: keys), bracket.low


def _cuts(bracket: _Bracket) -> jax.Array:  # i32[R, 17], from `low` to `high`
    # Unsigned, because a bracket can be wider than the largest int32.
    width = lax.bitcast_convert_type(jnp.maximum(bracket.high, bracket.low) - bracket.low, jnp.uint32)[
        :, None
    ]
    offsets = (width + _NUM_CUTS - 1) // _NUM_CUTS * jnp.arange(_NUM_CUTS + 1, dtype=jnp.uint32)
    return bracket.low[:, None] + as_words(jnp.minimum(offsets, width))


def _weight_from(keys: jax.Array, weights: jax.Array | None, cuts: jax.Array) -> jax.Array:  # -> f32[R, 16]
    is_reached = keys[:, None, :] >= cuts[:, :, None]
    return jnp.where(is_reached, jnp.float32(1) if weights is None else weights[:, None, :], 0).sum(axis=2)


def _survey(shard: Shard, keys: jax.Array, bracket: _Bracket) -> tuple[jax.Array, ...]:
    """Returns the bracket's lowest and highest key, `num_earlier`, and whether the mesh has an open row."""
    is_inside = (keys >= bracket.low[:, None]) & (keys < bracket.high[:, None])
    own = jnp.stack(
        [
            jnp.where(is_inside, keys, _HIGHEST).min(axis=1),
            jnp.where(is_inside, keys, DROPPED).max(axis=1),
            is_inside.sum(axis=1, dtype=jnp.int32),
        ]
    )
    # From the other rows' chips too, so that all agree on going on without a round of its own.
    num_shards = lax.axis_size(shard.vocab_axes)
    mesh = lax.all_gather(own, shard.batch_axes + shard.vocab_axes).reshape(-1, num_shards, *own.shape)
    lowest, highest = mesh[:, :, 0].min(axis=1), mesh[:, :, 1].max(axis=1)
    group = lax.axis_index(shard.batch_axes) if shard.batch_axes else 0
    num_earlier = jnp.where(jnp.arange(num_shards)[:, None] < shard.index, mesh[group, :, 2], 0).sum(axis=0)
    return lowest[group], highest[group], num_earlier, jnp.any(lowest < highest)
