"""Appends tokens to the history that penalties, bad words, length limits and noise read, on the device."""

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core.jax_settings import in_32_bits
from tpu_spec.metadata.layout import NO_LIMIT, Tables, unpack_settings, with_settings

_History = tuple[jax.Array, jax.Array, jax.Array, jax.Array]  # ids, counts, how many, recent


@jax.jit
@in_32_bits
def append_tokens(
    packed: jax.Array,  # i32[B, columns]
    tables: Tables,
    token_ids: jax.Array,  # i32[B] or i32[B, n]; negative ids are skipped
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Returns the new settings, and the fields of `tables` that change."""
    settings = unpack_settings(packed)
    token_ids = token_ids.astype(jnp.int32)
    token_ids = token_ids[:, None] if token_ids.ndim == 1 else token_ids
    is_counted, is_remembered = settings.has_penalties != 0, settings.num_bad_word_tokens > 0

    def append(history: _History, token: jax.Array) -> tuple[_History, None]:
        ids, counts, num_distinct, recent = history
        counted = is_counted & (token >= 0)
        is_match = (ids == token[:, None]) & (counts > 0) & counted[:, None]
        is_new = counted & ~is_match.any(axis=1)
        # A full table has no entry at `num_distinct`. That still grows, so the overflow shows.
        is_next_free = (jnp.arange(ids.shape[1]) == num_distinct[:, None]) & is_new[:, None]
        shifted = jnp.concatenate([token[:, None] + 1, recent[:, :-1]], axis=1)
        return (
            jnp.where(is_next_free, token[:, None], ids),
            counts + (is_match | is_next_free),
            num_distinct + is_new,
            jnp.where((is_remembered & (token >= 0))[:, None], shifted, recent),
        ), None

    ids, counts, num_distinct, recent = lax.cond(
        jnp.any(is_counted | is_remembered),
        lambda history: lax.scan(append, history, token_ids.T)[0],
        lambda history: history,
        (tables.output_ids, tables.output_counts, settings.num_distinct_outputs, tables.recent_outputs),
    )
    num_added = (token_ids >= 0).sum(axis=1, dtype=jnp.int32)
    max_left = settings.max_tokens_left
    packed = with_settings(
        packed,
        num_distinct_outputs=num_distinct,
        min_tokens_left=jnp.maximum(settings.min_tokens_left - num_added, 0),
        max_tokens_left=jnp.where(max_left == NO_LIMIT, NO_LIMIT, jnp.maximum(max_left - num_added, 0)),
        position=settings.position + num_added,
    )
    return packed, {"output_ids": ids, "output_counts": counts, "recent_outputs": recent}
