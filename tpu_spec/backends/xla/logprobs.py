"""The chosen token's logprob and rank, and the most likely tokens, without sorting."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.backends.xla import filters
from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.results import Logprobs

_BLOCK = 128


class Top(NamedTuple):
    """A row's best tokens, best first."""

    logits: jax.Array  # f32[R, N]
    ids: jax.Array  # i32[R, N]
    total: jax.Array  # f32[R]: the whole row's sum of exp((logit - best) * scale)


def compute_logprobs(
    logits: jax.Array,  # f32[R, V]
    params: DrawParams | None,  # None: the softmax of the logits as they are
    token_ids: jax.Array,  # i32[R]; negative where the row failed
    num_logprobs: jax.Array,  # i32[R]; -1 where none are wanted
    width: int,
) -> Logprobs:
    scale, ids = jnp.ones((len(logits), 1), jnp.float32), jnp.arange(logits.shape[1])
    if params is not None:
        # A kernel may have rounded the nucleus's edge the other way, so its token always counts as kept.
        is_kept = (filters.kept_scores(logits, params) > -jnp.inf) | (ids == token_ids[:, None])
        logits = jnp.where(is_kept, logits, -jnp.inf)
        scale = jnp.where(params.scale > 0, params.scale, 1.0)[:, None]
    top_logits, top_ids = _top_tokens(logits, jnp.maximum(num_logprobs.max(), 1), width)
    total = jnp.exp(_scores(logits, ids, top_logits, top_ids, scale)).sum(axis=1)
    chosen = filters.value_at(logits, token_ids)
    rank = (logits >= chosen[:, None]).sum(axis=1)
    return logprobs_of(Top(top_logits, top_ids, total), scale, token_ids, chosen, rank, num_logprobs)


def logprobs_of(
    top: Top,
    scale: jax.Array,  # f32[R, 1]
    token_ids: jax.Array,  # i32[R]
    chosen: jax.Array,  # f32[R]: their logits
    rank: jax.Array,  # i32[R]
    num_logprobs: jax.Array,  # i32[R]
) -> Logprobs:
    def logprob(logits: jax.Array, ids: jax.Array) -> jax.Array:
        return _scores(logits, ids, top.logits, top.ids, scale) - jnp.log(top.total)[:, None]

    is_listed = (jnp.arange(top.ids.shape[1]) < num_logprobs[:, None]) & (top.logits > -jnp.inf)
    logprobs = Logprobs(
        sampled=logprob(chosen[:, None], token_ids[:, None])[:, 0],
        rank=rank,
        top_token_ids=jnp.where(is_listed, top.ids, -1),
        top_logprobs=jnp.where(is_listed, logprob(top.logits, top.ids), -jnp.inf),
    )
    return logprobs.only_where((num_logprobs >= 0) & (token_ids >= 0))


def _scores(
    logits: jax.Array, ids: jax.Array, top_logits: jax.Array, top_ids: jax.Array, scale: jax.Array
) -> jax.Array:
    best = top_logits[:, :1]
    return jnp.where(
        ids == top_ids[:, :1], 0.0, jnp.where(best == jnp.inf, -jnp.inf, (logits - best) * scale)
    )


def _top_tokens(logits: jax.Array, count: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """Returns the first `count` logits in rank and their ids, each [R, width].

    They lie in the `count` blocks with the largest maxima, so only those blocks are searched.
    """
    num_rows, vocab_size = logits.shape
    if vocab_size <= width * _BLOCK:
        return _take_best(logits, jnp.arange(vocab_size), count, width)
    padded = jnp.pad(logits, ((0, 0), (0, -vocab_size % _BLOCK)), constant_values=-jnp.inf)
    blocks = padded.reshape(num_rows, -1, _BLOCK)
    maxima, block_ids = _take_best(blocks.max(axis=2), jnp.arange(blocks.shape[1]), count, width)
    members = jnp.take_along_axis(blocks, block_ids[:, :, None], axis=1, mode="clip")
    members = jnp.where(maxima[:, :, None] > -jnp.inf, members, -jnp.inf)
    member_ids = block_ids[:, :, None] * _BLOCK + jnp.arange(_BLOCK)
    return _take_best(members.reshape(num_rows, -1), member_ids.reshape(num_rows, -1), count, width)


def _take_best(
    values: jax.Array, ids: jax.Array, count: jax.Array, width: int
) -> tuple[jax.Array, jax.Array]:
    def take(place: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        values, best_values, best_ids = state
        best = values.max(axis=1, keepdims=True)
        best_id = jnp.where(values == best, ids, jnp.iinfo(jnp.int32).max).min(axis=1, keepdims=True)
        is_place = jnp.arange(width) == place
        return (
            jnp.where(ids == best_id, -jnp.inf, values),
            jnp.where(is_place, best, best_values),
            jnp.where(is_place, best_id, best_ids),
        )

    empty = Logprobs.empty((len(values),), width)
    _, best_values, best_ids = lax.fori_loop(
        0, count, take, (values, empty.top_logprobs, empty.top_token_ids)
    )
    return best_values, best_ids
