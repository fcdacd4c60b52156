"""Causal attention over a paged KV cache, which it updates in place.

One layer's cache is [blocks, block size, 2 x KV heads, head size], with each key head next to its value head.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.models import tpu_attention
from tpu_spec.models.interface import PagedBatch

_TOKENS_PER_STEP = 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class PagedAttention:
    num_kv_heads: int
    head_dim: int
    dtype: Any
    platform: str  # "tpu" uses JAX's ragged paged attention kernel, and pads the cache to suit it

    def cache_shape(self, num_blocks: int, block_size: int) -> jax.ShapeDtypeStruct:
        heads, head_dim = self.num_kv_heads, self.head_dim
        if self.platform == "tpu":
            heads, head_dim = tpu_attention.padded_heads(heads, head_dim, self.dtype)
        return jax.ShapeDtypeStruct((num_blocks, block_size, 2 * heads, head_dim), self.dtype)

    def __call__(
        self,
        queries: jax.Array,  # [B, Q, heads, D]
        keys: jax.Array,  # [B, Q, KV heads, D]
        values: jax.Array,  # [B, Q, KV heads, D]
        cache: jax.Array,
        batch: PagedBatch,
        window: int | None,
    ) -> tuple[jax.Array, jax.Array]:  # [B, Q, heads, D], and the cache
        cache = _write(cache, keys, values, batch.slot_mapping)
        attend = tpu_attention.attend if self.platform == "tpu" else _attend
        grouped = queries.reshape(*queries.shape[:2], self.num_kv_heads, -1, self.head_dim)
        return attend(grouped, cache, batch, window).reshape(queries.shape), cache


def _write(cache: jax.Array, keys: jax.Array, values: jax.Array, slot_mapping: jax.Array) -> jax.Array:
    num_blocks, block_size, num_heads, head_dim = cache.shape
    entries = jnp.stack([keys, values], axis=3).reshape(slot_mapping.size, -1, keys.shape[-1])
    entries = jnp.pad(entries, ((0, 0), (0, num_heads - entries.shape[1]), (0, head_dim - entries.shape[2])))
    slots = jnp.where(slot_mapping < 0, num_blocks * block_size, slot_mapping).reshape(-1)
    return cache.reshape(-1, num_heads, head_dim).at[slots].set(entries, mode="drop").reshape(cache.shape)


def _attend(
    queries: jax.Array,  # [B, Q, KV heads, heads per KV head, D]
    cache: jax.Array,
    batch: PagedBatch,
    window: int | None,
) -> jax.Array:
    """An online softmax over a few blocks at a time, as far as the longest sequence reaches."""
    num_reqs, width, num_kv_heads, group, head_dim = queries.shape
    blocks_per_step = min(max(_TOKENS_PER_STEP // cache.shape[1], 1), batch.block_tables.shape[1])
    tokens_per_step = blocks_per_step * cache.shape[1]
    lengths = batch.sequence_lengths
    rows = queries.transpose(0, 2, 1, 3, 4).reshape(num_reqs, num_kv_heads, width * group, head_dim)
    row_positions = jnp.repeat(batch.positions, group, axis=1)[:, None, :, None]

    def product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.einsum(
            subscripts, a, b, precision=precision_for(cache.dtype), preferred_element_type=jnp.float32
        )

    def add_blocks(step: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        best, total, mixed = state
        blocks = jnp.take(
            batch.block_tables, step * blocks_per_step + jnp.arange(blocks_per_step), axis=1, mode="clip"
        )
        entries = jnp.take(cache, blocks, axis=0, mode="clip").reshape(
            num_reqs, tokens_per_step, num_kv_heads, 2, -1
        )
        positions = step * tokens_per_step + jnp.arange(tokens_per_step)
        # Past a sequence's end lies what earlier requests left, and a weight of 0 would not cancel a NaN.
        entries = jnp.where((positions < lengths[:, None])[:, :, None, None, None], entries, 0)
        is_visible = positions <= row_positions
        if window is not None:
            is_visible &= positions > row_positions - window
        scores = product("bhrd,bthd->bhrt", rows, entries[:, :, :, 0]) * head_dim**-0.5
        scores = jnp.where(is_visible, scores, -jnp.inf)
        new_best = jnp.maximum(best, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_best), jnp.exp(best - new_best)
        update = product("bhrt,bthd->bhrd", weights.astype(cache.dtype), entries[:, :, :, 1])
        return new_best, total * decay + weights.sum(axis=-1, keepdims=True), mixed * decay + update

    zeros = jnp.zeros((*rows.shape[:3], 1), jnp.float32)
    initial = (zeros + jnp.finfo(jnp.float32).min, zeros, jnp.zeros(rows.shape, jnp.float32))
    _, total, mixed = lax.fori_loop(0, -(-lengths.max() // tokens_per_step), add_blocks, initial)
    mixed = (mixed / jnp.where(total == 0, 1, total)).astype(queries.dtype)
    return mixed.reshape(num_reqs, num_kv_heads, width, group, head_dim).transpose(0, 2, 1, 3, 4)


def precision_for(dtype: Any) -> lax.Precision:
    """Accelerators round float32 products to fewer bits unless told not to."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT
