"""Logprobs of rows that are spread over chips: each chip summarises its columns, and the summaries merge."""

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.results import Logprobs
from tpu_spec.sampling.logprobs import RowSummary, logprobs_of, summarise, take_best
from tpu_spec.sampling.sharded.shard import Shard, as_words, in_order_sum

_HEADER_WORDS = 4


def compute_logprobs(
    shard: Shard,
    logits: jax.Array,  # f32[R, W]
    scale: jax.Array,  # f32[R, 1]
    token_ids: jax.Array,  # i32[R]; negative where the row failed
    num_logprobs: jax.Array,  # i32[R]; -1 where none are wanted
    most_wanted: jax.Array,  # i32[]: the largest `num_logprobs` in the mesh
    width: int,
) -> Logprobs:
    num_rows, is_wanted = len(logits), most_wanted >= 0

    def own_words() -> jax.Array:
        own = summarise(logits, scale, token_ids - shard.first_id, most_wanted, width)
        header = [own.best, own.best_id + shard.first_id, own.total, own.chosen]
        pairs = jnp.stack([as_words(own.top_logits), own.top_ids + shard.first_id], axis=2)
        return jnp.concatenate([*map(as_words, header), pairs.reshape(num_rows, -1)], axis=1).T

    words = lax.cond(
        is_wanted, own_words, lambda: jnp.zeros((_HEADER_WORDS + 2 * width, num_rows), jnp.int32)
    )
    gathered = shard.gather_leading(words, jnp.where(is_wanted, _HEADER_WORDS + 2 * most_wanted, 0))
    chosen = lax.bitcast_convert_type(gathered[:, 3], jnp.float32).max(axis=0)[:, None]
    no_rank = jnp.zeros(num_rows, jnp.int32)
    own_rank = lax.cond(is_wanted, lambda: (logits >= chosen).sum(axis=1, dtype=jnp.int32), lambda: no_rank)
    rank = shard.gather_leading(own_rank[None], is_wanted.astype(jnp.int32)).sum(axis=(0, 1))
    return lax.cond(
        is_wanted,
        lambda: logprobs_of(
            _merge(gathered, chosen, scale, most_wanted), rank, scale, token_ids, num_logprobs
        ),
        lambda: Logprobs.empty((num_rows,), width),
    )


def _merge(words: jax.Array, chosen: jax.Array, scale: jax.Array, count: jax.Array) -> RowSummary:
    floats = lax.bitcast_convert_type(words, jnp.float32)  # [shards, words, R]
    bests, best_ids, totals = floats[:, 0], words[:, 1], floats[:, 2]
    best = bests.max(axis=0)
    shares = jnp.where(bests > -jnp.inf, totals * jnp.exp((bests - best) * scale[:, 0]), 0.0)
    top_logits, top_ids = floats[:, _HEADER_WORDS::2], words[:, _HEADER_WORDS + 1 :: 2]
    width = top_ids.shape[1]
    top_logits = jnp.where(jnp.arange(width)[:, None] < count, top_logits, -jnp.inf)
    top_ids = jnp.where(top_logits > -jnp.inf, top_ids, -1)
    by_row = [entries.reshape(-1, len(best)).T for entries in (top_logits, top_ids)]
    top_logits, top_ids = take_best(by_row[0], by_row[1], count, width)
    return RowSummary(
        best=best[:, None],
        best_id=jnp.take_along_axis(best_ids, jnp.argmax(bests, axis=0, keepdims=True), axis=0).T,
        total=jnp.where(best == jnp.inf, 1.0, in_order_sum(shares))[:, None],
        chosen=chosen,
        top_logits=top_logits,
        top_ids=top_ids,
    )
