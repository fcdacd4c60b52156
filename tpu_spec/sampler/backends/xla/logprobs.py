"""The chosen token's logprob and rank, and the most likely tokens, without sorting."""

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core.results import Logprobs
from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.sampler.backends.xla import filters

_BLOCK = 128


def compute_logprobs(
    logits: jax.Array,  # f32[R, V]
    params: DrawParams | None,  # None: the softmax of the logits as they are
    token_ids: jax.Array,  # i32[R]; negative where the row failed
    num_logprobs: jax.Array,  # i32[R]; -1 where none are wanted
    width: int,
) -> Logprobs:
    scale, ids = jnp.ones((len(logits), 1), jnp.float32), jnp.arange(logits.shape[1])
    if params is not None:
        # The draw may have rounded the nucleus's edge the other way, so its token always counts as kept.
        is_kept = (filters.kept_scores(logits, params) > -jnp.inf) | (ids == token_ids[:, None])
        logits = jnp.where(is_kept, logits, -jnp.inf)
        scale = jnp.where(params.scale > 0, params.scale, 1.0)[:, None]
    top_logits, top_ids = _top_tokens(logits, jnp.maximum(num_logprobs.max(), 1), width)
    best, best_id = top_logits[:, :1], top_ids[:, :1]

    def scores(logits: jax.Array, ids: jax.Array) -> jax.Array:
        return jnp.where(ids == best_id, 0.0, jnp.where(best == jnp.inf, -jnp.inf, (logits - best) * scale))

    log_total = jnp.log(jnp.exp(scores(logits, ids)).sum(axis=1, keepdims=True))
    chosen = filters.value_at(logits, token_ids)[:, None]
    is_listed = (jnp.arange(width) < num_logprobs[:, None]) & (top_logits > -jnp.inf)
    logprobs = Logprobs(
        sampled=(scores(chosen, token_ids[:, None]) - log_total)[:, 0],
        rank=(logits >= chosen).sum(axis=1),
        top_token_ids=jnp.where(is_listed, top_ids, -1),
        top_logprobs=jnp.where(is_listed, scores(top_logits, top_ids) - log_total, -jnp.inf),
    )
    return logprobs.only_where((num_logprobs >= 0) & (token_ids >= 0))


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
        best, best_id = filters.lowest_id_of_largest(values, ids)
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
