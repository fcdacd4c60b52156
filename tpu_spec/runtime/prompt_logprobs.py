"""The logprobs of tokens that are given, for `prompt_logprobs`."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core.results import Logprobs

# The logits of this many positions exist at a time, whatever the prompt's or the chunk's length.
_ROWS_PER_PASS = 64


def score_tokens(
    logits_of: Callable[[jax.Array], jax.Array],  # [R, H] -> [R, V]
    hidden: jax.Array,  # [B, Q, H]
    token_ids: jax.Array,  # i32[B, Q]: what each position is to predict
    num_top: jax.Array,  # i32[B, Q]; -1 where nothing is wanted
    max_top: int,
    *,
    normalises: bool = True,  # otherwise the scores are the logits themselves
) -> Logprobs:  # [B, Q]
    """Stops after the last position that is wanted, so it costs nothing when none is."""
    shape, size = token_ids.shape, token_ids.size
    rows = min(_ROWS_PER_PASS, size)
    inputs = hidden.reshape(size, -1), token_ids.reshape(size), num_top.reshape(size)

    def add_pass(index: jax.Array, scores: Logprobs) -> Logprobs:
        start = jnp.minimum(index * rows, size - rows)
        states, ids, counts = (lax.dynamic_slice_in_dim(x, start, rows) for x in inputs)
        new = _score(logits_of(states).astype(jnp.float32), ids, counts, max_top, normalises)
        return jax.tree.map(lambda x, part: lax.dynamic_update_slice_in_dim(x, part, start, 0), scores, new)

    end = jnp.where(inputs[2] >= 0, jnp.arange(size) + 1, 0).max()
    scores = lax.fori_loop(0, -(-end // rows), add_pass, Logprobs.empty((size,), max_top))
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), scores)


def _score(
    logits: jax.Array, token_ids: jax.Array, num_top: jax.Array, max_top: int, normalises: bool
) -> Logprobs:
    """Only reduces along the vocabulary, so logits that are split over chips are never gathered."""
    ids = jnp.arange(logits.shape[1])
    log_total = jax.nn.logsumexp(logits, axis=1, keepdims=True) if normalises else 0.0
    chosen = jnp.where(ids == token_ids[:, None], logits, -jnp.inf).max(axis=1, keepdims=True)

    def add_best(place: jax.Array, carry: tuple[jax.Array, Logprobs]) -> tuple[jax.Array, Logprobs]:
        rest, scores = carry
        best, best_id = rest.max(axis=1, keepdims=True), rest.argmax(axis=1, keepdims=True)
        is_entry = (jnp.arange(max_top) == place) & (place < num_top[:, None]) & (best > -jnp.inf)
        return jnp.where(ids == best_id, -jnp.inf, rest), dataclasses.replace(
            scores,
            top_token_ids=jnp.where(is_entry, best_id, scores.top_token_ids),
            top_logprobs=jnp.where(is_entry, best - log_total, scores.top_logprobs),
        )

    scores = dataclasses.replace(
        Logprobs.empty(token_ids.shape, max_top),
        sampled=(chosen - log_total)[:, 0],
        rank=(logits >= chosen).sum(axis=1, dtype=jnp.int32),
    )
    return lax.fori_loop(0, num_top.max(), add_best, (logits, scores))[1]
