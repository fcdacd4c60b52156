"""Folds the grammar, `allowed_token_ids` and `min_tokens` into one bitmask a row, for the TPU kernel."""

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, settings_of, stop_token_ids_of
from tpu_spec.noise import LANES, SPAN
from tpu_spec.sampling import adjust
from tpu_spec.sampling.described_rows import Options, Rows, for_each_row


def is_masked(
    row_meta: TPUSupportedSamplingMetadata, rows: Rows, grammar_bitmask: jax.Array | None
) -> jax.Array:  # bool[R]
    settings = settings_of(row_meta)
    by_request = (settings.has_allowed_ids > 0) | (settings.min_tokens_left > rows.offset)
    if grammar_bitmask is None:
        return by_request
    return by_request | jnp.any(~grammar_bitmask != 0, axis=-1).reshape(-1)


def banned_bits(
    meta: TPUSupportedSamplingMetadata,
    rows: Rows,
    grammar_bitmask: jax.Array | None,
    options: Options,
    *,
    is_needed: jax.Array,  # bool[]: without it the result holds anything
    num_positions: int,
) -> jax.Array | None:  # i32[P, R / P, spans * 128]
    """Returns None if the bits would outgrow their share of the budget for temporaries."""
    num_words = -(-options.vocab_size // SPAN) * LANES
    shape = (num_positions, len(rows.request) // num_positions, num_words)
    if 4 * len(rows.request) * num_words > options.max_chunk_bytes // 4:
        return None

    def build() -> jax.Array:
        per_request = (
            adjust.disallowed_words(meta, None, 0, 32 * num_words),
            stop_token_ids_of(meta),
            settings_of(meta).min_tokens_left,
        )
        if num_positions == 1:
            per_request = for_each_row(per_request, rows.request, options)
        disallowed, stop_ids, min_tokens_left = per_request
        banned = jnp.broadcast_to(disallowed, shape)
        if grammar_bitmask is not None:
            allowed = grammar_bitmask.reshape(shape[1], num_positions, -1).swapaxes(0, 1)
            padding = ((0, 0, 0), (0, 0, 0), (0, num_words - allowed.shape[2], 0))
            banned |= ~lax.pad(lax.bitcast_convert_type(allowed, jnp.int32), jnp.int32(0), padding)
        is_early = min_tokens_left > rows.offset.reshape(-1, num_positions).T
        stop_ids = jnp.where(is_early[:, :, None], stop_ids, -1)

        def add_stop(index: jax.Array, words: jax.Array) -> jax.Array:
            token_id = lax.dynamic_slice_in_dim(stop_ids, index, 1, axis=2)
            return jnp.where(jnp.arange(num_words) == token_id >> 5, words | 1 << (token_id & 31), words)

        return lax.fori_loop(0, (stop_ids >= 0).sum(axis=2).max(), add_stop, banned)

    return lax.cond(is_needed, build, lambda: lax.empty(shape, jnp.int32))
