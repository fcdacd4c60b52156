"""Calls JAX's ragged paged attention kernel, with heads padded to the shapes that it accepts."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp

# Never import Pallas later than this: from jax 0.11.2, that empties the cache of every jitted function.
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

from tpu_spec.models import parallel
from tpu_spec.models.attention import PagedAttention
from tpu_spec.models.interface import PagedBatch
from tpu_spec.models.linear import precision_for

_LANES = 128
_QUERIES_PER_BLOCK = 16
# The kernel keeps the block tables in a TPU core's 1 MiB of scalar memory, beside a few scalars of its own.
_SCALAR_WORDS = (1 << 20) // 4 - 1024


def block_tables_fit(num_reqs: int, blocks_per_sequence: int) -> bool:
    """Counts as the compiler does: the table in whole tiles, and two lengths for each request."""
    rows = num_reqs if num_reqs <= 2 else 4 if num_reqs <= 4 else -(-num_reqs // 8) * 8
    return rows * (-(-blocks_per_sequence // _LANES) * _LANES + 2) <= _SCALAR_WORDS


class RaggedPagedAttention(PagedAttention):
    """One layer's cache is [blocks, block size, 2 x KV heads, D], each key head beside its value head."""

    cache_head_axis = 2

    def cache_shape(self, num_blocks: int, block_size: int) -> Any:
        def fills_tiles(num_kv_heads: int) -> bool:
            words = 2 * num_kv_heads * jnp.dtype(self.dtype).itemsize // 4
            return words in (1, 2, 4) or words % 8 == 0

        num_kv_heads = next(filter(fills_tiles, itertools.count(self.num_kv_heads)))
        head_dim = -(-self.head_dim // _LANES) * _LANES
        part = jax.ShapeDtypeStruct((num_blocks, block_size, 2 * num_kv_heads, head_dim), self.dtype)
        return parallel.joined(part, self.mesh, self.cache_head_axis)

    def __call__(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        cache: Any,
        batch: PagedBatch,
        window: int | None,
    ) -> tuple[jax.Array, Any]:
        flat = cache.reshape(-1, *cache.shape[2:])
        entries = jnp.stack([keys, values], axis=3).reshape(batch.slot_mapping.size, -1, self.head_dim)
        entries = jnp.pad(
            entries, ((0, 0), (0, flat.shape[1] - entries.shape[1]), (0, flat.shape[2] - self.head_dim))
        )
        slots = jnp.where(batch.slot_mapping < 0, len(flat), batch.slot_mapping).reshape(-1)
        cache = flat.at[slots].set(entries, mode="drop").reshape(cache.shape)
        return _attend(queries, cache, batch, window, self.keys_per_step), cache


def _attend(
    queries: jax.Array,  # [B, Q, KV heads, heads per KV head, D]
    cache: jax.Array,
    batch: PagedBatch,
    window: int | None,
    keys_per_step: int,
) -> jax.Array:
    num_reqs, width, num_kv_heads, _, head_dim = queries.shape
    padding = (0, 0, cache.shape[2] // 2 - num_kv_heads, 0, cache.shape[3] - head_dim)
    padded = jnp.pad(queries, [(0, size) for size in padding])

    # The kernel takes the real tokens end to end, and sequences that each have at least one. With every
    # row idle, the first stands in for a sequence of one token.
    num_tokens = batch.num_tokens.at[0].max(jnp.all(batch.num_tokens == 0).astype(jnp.int32))
    is_token = (jnp.arange(width) < num_tokens[:, None]).reshape(-1)
    (token_rows,) = jnp.nonzero(is_token, size=num_reqs * width)
    (requests,) = jnp.nonzero(num_tokens, size=num_reqs)
    # The kernel names no precision, and by default a TPU rounds float32 factors to bfloat16.
    with jax.default_matmul_precision(precision_for(cache.dtype).name.lower()):
        packed = ragged_paged_attention(
            padded.reshape(num_reqs * width, -1, cache.shape[3])[token_rows],
            cache,
            kv_lens=(batch.positions[:, 0] + num_tokens)[requests],
            page_indices=batch.block_tables[requests],
            cu_q_lens=jnp.pad(jnp.cumsum(num_tokens[requests]), (1, 0)),
            num_seqs=jnp.count_nonzero(num_tokens).astype(jnp.int32)[None],
            sm_scale=head_dim**-0.5,
            sliding_window=window,
            num_kv_pages_per_block=min(max(keys_per_step // cache.shape[1], 1), batch.block_tables.shape[1]),
            num_queries_per_block=min(_QUERIES_PER_BLOCK, num_reqs * width),
        )
    mixed = jnp.where(is_token[:, None, None], packed[jnp.cumsum(is_token) - 1], 0)
    return mixed.reshape(padded.shape)[:, :, :num_kv_heads, :, :head_dim]
