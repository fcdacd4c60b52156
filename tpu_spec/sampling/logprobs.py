"""The chosen token's logprob and rank, and the most likely tokens, without sorting."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.results import Logprobs
from tpu_spec.sampling import kept_set

_BLOCK = 128


class RowSummary(NamedTuple):
    """What logprobs need to know of each row. The first four are [R, 1], and the others [R, N]."""

    best: jax.Array
    best_id: jax.Array
    total: jax.Array  # the sum of exp((logit - best) * scale)
    chosen: jax.Array  # the drawn token's logit
    top_logits: jax.Array
    top_ids: jax.Array


def only_where(is_wanted: jax.Array, logprobs: Logprobs) -> Logprobs:
    """Empties the other entries."""
    empty = Logprobs.empty(is_wanted.shape, logprobs.top_logprobs.shape[-1])
    masks = (is_wanted, is_wanted, is_wanted[..., None], is_wanted[..., None])
    return Logprobs(*map(jnp.where, masks, logprobs, empty))


def compute_logprobs(
    logits: jax.Array,  # f32[R, V]
    filters: DrawParams | None,  # None: the softmax of the logits as they are
    token_ids: jax.Array,  # i32[R]; negative where the row failed
    num_logprobs: jax.Array,  # i32[R]; -1 where none are wanted
    width: int,
) -> Logprobs:
    scale = jnp.ones((len(logits), 1), jnp.float32)
    if filters is not None:
        # A kernel may have rounded the nucleus's edge the other way, so its token always counts as kept.
        is_chosen = jnp.arange(logits.shape[1]) == token_ids[:, None]
        logits = jnp.where((kept_set.kept_scores(logits, filters) > -jnp.inf) | is_chosen, logits, -jnp.inf)
        scale = jnp.where(filters.scale > 0, filters.scale, 1.0)[:, None]
    summary = summarise(logits, scale, token_ids, num_logprobs.max(), width)
    rank = (logits >= summary.chosen).sum(axis=1, dtype=jnp.int32)
    return logprobs_of(summary, rank, scale, token_ids, num_logprobs)


def summarise(
    logits: jax.Array, scale: jax.Array, token_ids: jax.Array, count: jax.Array, width: int
) -> RowSummary:
    """Lists the first `count` tokens. A token id outside the logits gives a `chosen` of -inf."""
    best, best_id = kept_set.best_token(logits)
    scores = _scores(logits, jnp.arange(logits.shape[1]), best, best_id, scale)
    is_here = ((token_ids >= 0) & (token_ids < logits.shape[1]))[:, None]
    chosen = jnp.where(
        is_here, jnp.take_along_axis(logits, token_ids[:, None], axis=1, mode="clip"), -jnp.inf
    )
    total = jnp.exp(scores).sum(axis=1, keepdims=True)
    return RowSummary(best, best_id, total, chosen, *_top_tokens(logits, count, width))


def logprobs_of(
    summary: RowSummary, rank: jax.Array, scale: jax.Array, token_ids: jax.Array, num_logprobs: jax.Array
) -> Logprobs:
    def logprob(logits: jax.Array, ids: jax.Array) -> jax.Array:
        return _scores(logits, ids, summary.best, summary.best_id, scale) - jnp.log(summary.total)

    is_listed = jnp.arange(summary.top_ids.shape[1]) < num_logprobs[:, None]
    is_listed &= summary.top_logits > -jnp.inf
    logprobs = Logprobs(
        sampled=logprob(summary.chosen, token_ids[:, None])[:, 0],
        rank=rank,
        top_token_ids=jnp.where(is_listed, summary.top_ids, -1),
        top_logprobs=jnp.where(is_listed, logprob(summary.top_logits, summary.top_ids), -jnp.inf),
    )
    return only_where((num_logprobs >= 0) & (token_ids >= 0), logprobs)


def _scores(
    logits: jax.Array, ids: jax.Array, best: jax.Array, best_id: jax.Array, scale: jax.Array
) -> jax.Array:
    return jnp.where(ids == best_id, 0.0, jnp.where(best == jnp.inf, -jnp.inf, (logits - best) * scale))


def _top_tokens(logits: jax.Array, count: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """Returns the first `count` logits in rank and their ids, each [R, width].

    They lie in the `count` blocks with the largest maxima, so only those blocks are searched.
    """
    num_rows, vocab_size = logits.shape
    if vocab_size <= width * _BLOCK:
        return take_best(logits, jnp.arange(vocab_size), count, width)
    padded = jnp.pad(logits, ((0, 0), (0, -vocab_size % _BLOCK)), constant_values=-jnp.inf)
    blocks = padded.reshape(num_rows, -1, _BLOCK)
    maxima, block_ids = take_best(blocks.max(axis=2), jnp.arange(blocks.shape[1]), count, width)
    members = jnp.take_along_axis(blocks, block_ids[:, :, None], axis=1, mode="clip")
    members = jnp.where(maxima[:, :, None] > -jnp.inf, members, -jnp.inf)
    member_ids = block_ids[:, :, None] * _BLOCK + jnp.arange(_BLOCK)
    return take_best(members.reshape(num_rows, -1), member_ids.reshape(num_rows, -1), count, width)


def take_best(values: jax.Array, ids: jax.Array, count: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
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
