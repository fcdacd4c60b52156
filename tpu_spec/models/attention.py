"""Causal attention over a paged KV cache, in plain XLA. `tpu_attention` is its twin for TPUs."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.models import parallel
from tpu_spec.models.interface import PagedBatch


def precision_for(dtype: Any) -> lax.Precision:
    """Accelerators round float32 products to fewer bits unless told not to."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT


@dataclasses.dataclass(frozen=True, kw_only=True)
class PagedAttention:
    """One layer's cache is a pair of arrays, keys and values, each [KV heads, blocks, block size, D]."""

    cache_head_axis: ClassVar[int] = 0

    num_kv_heads: int  # on each chip
    head_dim: int
    dtype: Any  # of the cache
    keys_per_step: int = 64
    mesh: jax.sharding.Mesh | None = None  # which the cache is spread over. A call takes one chip's heads.

    def cache_shape(self, num_blocks: int, block_size: int) -> Any:
        part = jax.ShapeDtypeStruct((self.num_kv_heads, num_blocks, block_size, self.head_dim), self.dtype)
        return (parallel.joined(part, self.mesh, self.cache_head_axis),) * 2

    def __call__(
        self,
        queries: jax.Array,  # [B, Q, KV heads, heads per KV head, D]
        keys: jax.Array,  # [B, Q, KV heads, D]
        values: jax.Array,  # [B, Q, KV heads, D]
        cache: Any,
        batch: PagedBatch,
        window: int | None,
    ) -> tuple[jax.Array, Any]:  # like `queries`, and the cache with these keys and values written in place
        cache = _write(cache[0], keys, batch.slot_mapping), _write(cache[1], values, batch.slot_mapping)
        return _attend(queries, cache[0], cache[1], batch, window, self.keys_per_step), cache


def _write(cache: jax.Array, entries: jax.Array, slot_mapping: jax.Array) -> jax.Array:
    num_heads, num_blocks, block_size, head_dim = cache.shape
    head_starts = jnp.arange(num_heads) * num_blocks * block_size
    flat = cache.reshape(-1, head_dim)
    rows = jnp.where(slot_mapping[:, :, None] < 0, len(flat), slot_mapping[:, :, None] + head_starts)
    return flat.at[rows].set(entries.astype(cache.dtype), mode="drop").reshape(cache.shape)


def _attend(
    queries: jax.Array,
    key_cache: jax.Array,
    value_cache: jax.Array,
    batch: PagedBatch,
    window: int | None,
    keys_per_step: int,
) -> jax.Array:
    """An online softmax over a few blocks at a time, as far as the longest sequence reaches."""
    num_reqs, width, num_heads, group, head_dim = queries.shape
    _, num_blocks, block_size, _ = key_cache.shape
    blocks_per_step = min(max(keys_per_step // block_size, 1), batch.block_tables.shape[1])
    tokens_per_step = blocks_per_step * block_size
    lengths, dtype = batch.sequence_lengths, key_cache.dtype
    rows = (
        queries.transpose(0, 2, 1, 3, 4).reshape(num_reqs, num_heads, width * group, head_dim).astype(dtype)
    )
    row_positions = jnp.repeat(batch.positions, group, axis=1)[:, None, :, None]

    def product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.einsum(
            subscripts, a, b, precision=precision_for(dtype), preferred_element_type=jnp.float32
        )

    def add_blocks(step: Any, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        best, total, mixed = state
        blocks = jnp.take(
            batch.block_tables, step * blocks_per_step + jnp.arange(blocks_per_step), axis=1, mode="clip"
        )
        pages = blocks[:, None] + jnp.arange(num_heads)[:, None] * num_blocks
        keys, values = (
            jnp.take(cache.reshape(-1, block_size, head_dim), pages, axis=0, mode="clip").reshape(
                num_reqs, num_heads, -1, head_dim
            )
            for cache in (key_cache, value_cache)
        )
        positions = step * tokens_per_step + jnp.arange(tokens_per_step)
        # Past a sequence's end lies what earlier requests left, and a weight of 0 would not cancel a NaN.
        values = jnp.where((positions < lengths[:, None])[:, None, :, None], values, 0)
        is_visible = positions <= row_positions
        if window is not None:
            is_visible &= positions > row_positions - window
        scores = jnp.where(is_visible, product("bhrd,bhtd->bhrt", rows, keys) * head_dim**-0.5, -jnp.inf)
        new_best = jnp.maximum(best, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_best), jnp.exp(best - new_best)
        update = product("bhrt,bhtd->bhrd", weights.astype(dtype), values)
        return new_best, total * decay + weights.sum(axis=-1, keepdims=True), mixed * decay + update

    zeros = jnp.zeros((*rows.shape[:3], 1), jnp.float32)
    initial = (zeros + jnp.finfo(jnp.float32).min, zeros, jnp.zeros(rows.shape, jnp.float32))
    state = (
        add_blocks(0, initial)
        if blocks_per_step == batch.block_tables.shape[1]
        else lax.fori_loop(0, -(-lengths.max() // tokens_per_step), add_blocks, initial)
    )
    _, total, mixed = state
    mixed = (mixed / jnp.where(total == 0, 1, total)).astype(queries.dtype)
    return mixed.reshape(num_reqs, num_heads, width, group, head_dim).transpose(0, 2, 1, 3, 4)
