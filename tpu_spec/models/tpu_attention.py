"""Calls JAX's ragged paged attention kernel, with heads padded to the shapes that it accepts."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp

from tpu_spec.models.interface import PagedBatch

_LANES = 128
_KEYS_PER_BLOCK = 512
_QUERIES_PER_BLOCK = 16


def padded_heads(num_kv_heads: int, head_dim: int, dtype: Any) -> tuple[int, int]:
    """Returns the smallest count and size of KV heads that fill whole TPU tiles."""

    def tiles(count: int) -> bool:
        words = 2 * count * jnp.dtype(dtype).itemsize // 4
        return words in (1, 2, 4) or words % 8 == 0

    return next(filter(tiles, itertools.count(num_kv_heads))), -(-head_dim // _LANES) * _LANES


def attend(
    queries: jax.Array,  # [B, Q, KV heads, heads per KV head, D]
    cache: jax.Array,
    batch: PagedBatch,
    window: int | None,
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import (
        ragged_paged_attention,
    )  # slow to import

    num_reqs, width, num_kv_heads, group, head_dim = queries.shape
    padding = (0, 0, cache.shape[2] // 2 - num_kv_heads, 0, cache.shape[3] - head_dim)
    padded = jnp.pad(queries, [(0, size) for size in padding])

    # The kernel takes the real tokens end to end, and sequences that each have at least one. With every
    # row idle, the first stands in for a sequence of one token.
    num_tokens = batch.num_tokens.at[0].max(jnp.all(batch.num_tokens == 0).astype(jnp.int32))
    is_token = (jnp.arange(width) < num_tokens[:, None]).reshape(-1)
    (token_rows,) = jnp.nonzero(is_token, size=num_reqs * width)
    (requests,) = jnp.nonzero(num_tokens, size=num_reqs)
    packed = ragged_paged_attention(
        padded.reshape(num_reqs * width, -1, cache.shape[3])[token_rows],
        cache,
        kv_lens=(batch.positions[:, 0] + num_tokens)[requests],
        page_indices=batch.block_tables[requests],
        cu_q_lens=jnp.pad(jnp.cumsum(num_tokens[requests]), (1, 0)),
        num_seqs=jnp.count_nonzero(num_tokens).astype(jnp.int32)[None],
        sm_scale=head_dim**-0.5,
        sliding_window=window,
        num_kv_pages_per_block=min(max(_KEYS_PER_BLOCK // cache.shape[1], 1), batch.block_tables.shape[1]),
        num_queries_per_block=min(_QUERIES_PER_BLOCK, num_reqs * width),
    )
    mixed = jnp.where(is_token[:, None, None], packed[jnp.cumsum(is_token) - 1], 0)
    return mixed.reshape(padded.shape)[:, :, :num_kv_heads, :, :head_dim]
