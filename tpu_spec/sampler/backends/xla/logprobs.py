"""The chosen token's logprob and rank, and the most likely tokens or the asked ones, without sorting."""

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core.results import Logprobs
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, settings_of, tables_of
from tpu_spec.sampler.backends.xla import filters

_BLOCK = 128


def compute_logprobs(
    logits: jax.Array,  # f32[R, V]
    scale: jax.Array,  # f32[R, 1]: the distribution is the softmax of logits * scale
    token_ids: jax.Array,  # i32[R]; negative where the row failed
    meta: TPUSupportedSamplingMetadata,  # R rows
    *,
    as_logits: bool,  # gives logits * scale, and not their logprobs
) -> Logprobs:
    settings, width = settings_of(meta), meta.capacities.max_logprobs
    num_logprobs, has_ids = settings.num_logprobs, settings.has_logprob_token_ids != 0
    count = jnp.maximum(jnp.where(has_ids, 0, num_logprobs).max(), 1)
    top_logits, top_ids = _top_tokens(logits, count, width)
    best, best_id = top_logits[:, :1], top_ids[:, :1]

    def scores(logits: jax.Array, ids: jax.Array) -> jax.Array:
        return jnp.where(ids == best_id, 0.0, jnp.where(best == jnp.inf, -jnp.inf, (logits - best) * scale))

    log_total = jnp.log(jnp.exp(scores(logits, jnp.arange(logits.shape[1]))).sum(axis=1, keepdims=True))

    def values(logits: jax.Array, ids: jax.Array) -> jax.Array:
        return logits * scale if as_logits else scores(logits, ids) - log_total

    is_listed = (jnp.arange(width) < num_logprobs[:, None]) & (has_ids[:, None] | (top_logits > -jnp.inf))
    asked_ids = tables_of(meta).logprob_token_ids

    def with_asked_ids() -> tuple[jax.Array, jax.Array]:
        asked = jnp.take_along_axis(logits, asked_ids, axis=1, mode="fill", fill_value=-jnp.inf)
        return jnp.where(has_ids[:, None], asked, top_logits), jnp.where(has_ids[:, None], asked_ids, top_ids)

    listed_logits, listed_ids = lax.cond(has_ids.any(), with_asked_ids, lambda: (top_logits, top_ids))
    chosen = filters.value_at(logits, token_ids)[:, None]
    logprobs = Logprobs(
        sampled=values(chosen, token_ids[:, None])[:, 0],
        rank=(logits >= chosen).sum(axis=1),
        top_token_ids=jnp.where(is_listed, listed_ids, -1),
        top_logprobs=jnp.where(is_listed, values(listed_logits, listed_ids), -jnp.inf),
    )
    return logprobs.only_where((num_logprobs >= 0) & (token_ids >= 0))


def _top_tokens(logits: jax.Array, count: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """Returns the first `count` logits in rank and their ids, each [R, width].

    The next token is in the first block with the largest maximum, so only that block is read.
    """
    padded = jnp.pad(logits, ((0, 0), (0, -logits.shape[1] % _BLOCK)), constant_values=-jnp.inf)
    blocks = padded.reshape(len(logits), -1, _BLOCK)
    block_ids = jnp.arange(blocks.shape[1])

    def take(place: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        maxima, top_logits, top_ids = state
        logit, block_id = filters.lowest_id_of_largest(maxima, block_ids)
        members = jnp.take_along_axis(blocks, block_id[:, :, None], axis=1, mode="clip")[:, 0]
        ids = block_id * _BLOCK + jnp.arange(_BLOCK)
        last_tie = jnp.where(top_logits == logit, top_ids, -1).max(axis=1, keepdims=True)
        is_left = (members < logit) | ((members == logit) & (ids > last_tie))
        _, token_id = filters.lowest_id_of_largest(jnp.where(is_left, members, -jnp.inf), ids)
        rest = jnp.where(is_left & (ids != token_id), members, -jnp.inf).max(axis=1, keepdims=True)
        is_place = jnp.arange(width) == place
        return (
            jnp.where(block_ids == block_id, rest, maxima),
            jnp.where(is_place, logit, top_logits),
            jnp.where(is_place, token_id, top_ids),
        )

    empty = Logprobs.empty((len(logits),), width)
    initial: tuple[jax.Array, ...] = blocks.max(axis=2), empty.top_logprobs, empty.top_token_ids
    _, top_logits, top_ids = lax.fori_loop(0, count, take, initial)
    return top_logits, top_ids
