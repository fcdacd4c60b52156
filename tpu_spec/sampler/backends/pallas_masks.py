"""Folds the grammar, `allowed_token_ids`, bad words and `min_tokens` into one bitmask a row, for a TPU."""

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core.noise import LANES, SPAN
from tpu_spec.metadata.sampling_metadata import (
    settings_of,
    stop_token_ids_of,
    tables_of,
)
from tpu_spec.sampler.backends.batch import Batch
from tpu_spec.sampler.backends.xla import adjust


def is_masked(batch: Batch, bans_stops: jax.Array) -> jax.Array:  # bool[R] -> bool[R]
    settings = settings_of(batch.meta)
    has_lists = batch.for_each_row((settings.has_allowed_ids > 0) | (settings.num_bad_word_tokens > 0))
    if batch.grammar_bitmask is None:
        return has_lists | bans_stops
    return has_lists | bans_stops | jnp.any(~batch.grammar_bitmask != 0, axis=-1).reshape(-1)


def words_per_row(vocab_size: int) -> int:
    return -(-vocab_size // SPAN) * LANES


def banned_bits(
    batch: Batch,
    bans_stops: jax.Array,  # bool[R]
    vocab_size: int,
    *,
    is_needed: jax.Array,  # bool[]: without it the result holds anything
    num_positions: int,
) -> jax.Array:  # i32[P, R / P, spans * 128]
    meta, rows, grammar_bitmask = batch.meta, batch.rows, batch.grammar_bitmask
    num_words = words_per_row(vocab_size)
    shape = (num_positions, len(batch) // num_positions, num_words)

    def build() -> jax.Array:
        per_request = adjust.disallowed_words(meta, None, 32 * num_words), stop_token_ids_of(meta)
        if num_positions == 1:
            per_request = batch.for_each_row(per_request)
        disallowed, stop_ids = per_request
        banned = jnp.broadcast_to(disallowed, shape)
        if grammar_bitmask is not None:
            allowed = grammar_bitmask.reshape(shape[1], num_positions, -1).swapaxes(0, 1)
            padding = ((0, 0, 0), (0, 0, 0), (0, num_words - allowed.shape[2], 0))
            banned |= ~lax.pad(lax.bitcast_convert_type(allowed, jnp.int32), jnp.int32(0), padding)
        is_early = bans_stops.reshape(-1, num_positions).T
        banned = _with_bits(banned, jnp.where(is_early[:, :, None], stop_ids, -1))
        return lax.cond(jnp.any(settings_of(meta).num_bad_word_tokens), ban_bad_words, lambda x: x, banned)

    def ban_bad_words(banned: jax.Array) -> jax.Array:
        token_ids = adjust.completing_bad_words(tables_of(batch.history(rows)))
        return _with_bits(banned, token_ids.reshape(shape[1], num_positions, -1).swapaxes(0, 1))

    return lax.cond(is_needed, build, lambda: lax.empty(shape, jnp.int32))


def _with_bits(words: jax.Array, token_ids: jax.Array) -> jax.Array:  # i32[P, B, W], i32[P, B, N] or -1
    """Sets the tokens' bits, one for each row in a pass. A TPU scatters slowly, and rows ban few tokens."""

    def largest_below(limit: jax.Array | int) -> jax.Array:  # i32[P, B, 1]
        return jnp.where(token_ids < limit, token_ids, -1).max(axis=2, keepdims=True)

    def set_next(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        words, token_id = state
        is_its_word = jnp.arange(words.shape[2]) == token_id >> 5
        return jnp.where(is_its_word, words | 1 << (token_id & 31), words), largest_below(token_id)

    initial = (words, largest_below(32 * words.shape[2]))
    return lax.while_loop(lambda state: jnp.any(state[1] >= 0), set_next, initial)[0]
