"""Causal attention over a paged KV cache, in plain XLA. `tpu_attention` is its twin for TPUs."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.models import parallel
from tpu_spec.models.interface import PagedBatch

LOWEST_SCORE = float(jnp.finfo(jnp.float32).min)


def precision_for(dtype: Any) -> lax.Precision:
    """Accelerators round float32 products to fewer bits unless told not to."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT


class PartialSoftmax(NamedTuple):
    """Attention over some of the keys, before it is normalised."""

    best: jax.Array  # f32[B, KV heads, rows, 1]: the largest score
    total: jax.Array  # f32[B, KV heads, rows, 1]: the sum of exp(score - best)
    mixed: jax.Array  # f32[B, KV heads, rows, D]: the values, with those weights

    @classmethod
    def empty(cls, rows: jax.Array) -> "PartialSoftmax":
        zeros = jnp.zeros((*rows.shape[:-1], 1), jnp.float32)
        return cls(zeros + LOWEST_SCORE, zeros, jnp.zeros(rows.shape, jnp.float32))

    def extended(
        self,
        rows: jax.Array,  # [B, KV heads, rows, D]
        keys: jax.Array,  # [B, T, KV heads, D]
        values: jax.Array,  # [B, T, KV heads, D]
        is_visible: jax.Array,  # bool[B, rows, T]
        layout: str = "bthd",  # of the keys and values
    ) -> "PartialSoftmax":
        def product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
            options: Any = {"precision": precision_for(b.dtype), "preferred_element_type": jnp.float32}
            return jnp.einsum(subscripts, a.astype(b.dtype), b, **options)

        scores = product(f"bhrd,{layout}->bhrt", rows, keys) * rows.shape[-1] ** -0.5
        scores = jnp.where(is_visible[:, None], scores, -jnp.inf)
        best = jnp.maximum(self.best, lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
        weights, decay = jnp.exp(scores - best), jnp.exp(self.best - best)
        mixed = self.mixed * decay + product(f"bhrt,{layout}->bhrd", weights, values)
        return PartialSoftmax(best, self.total * decay + weights.sum(axis=-1, keepdims=True), mixed)

    def result(self, queries: jax.Array) -> jax.Array:
        """Normalises, and undoes `as_rows`."""
        num_reqs, width, num_heads, group, head_dim = queries.shape
        mixed = (self.mixed / jnp.where(self.total == 0, 1, self.total)).astype(queries.dtype)
        return mixed.reshape(num_reqs, num_heads, width, group, head_dim).swapaxes(1, 2)


def as_rows(queries: jax.Array) -> jax.Array:  # [B, Q, KV heads, group, D] -> [B, KV heads, Q x group, D]
    return queries.swapaxes(1, 2).reshape(len(queries), queries.shape[2], -1, queries.shape[4])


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
    num_reqs, _, num_heads, group, head_dim = queries.shape
    _, num_blocks, block_size, _ = key_cache.shape
    blocks_per_step = min(max(keys_per_step // block_size, 1), batch.block_tables.shape[1])
    tokens_per_step = blocks_per_step * block_size
    lengths, rows = batch.sequence_lengths, as_rows(queries).astype(key_cache.dtype)
    row_positions = jnp.repeat(batch.positions, group, axis=1)[:, :, None]

    def add_blocks(step: Any, softmax: PartialSoftmax) -> PartialSoftmax:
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
        return softmax.extended(rows, keys, values, is_visible, layout="bhtd")

    empty = PartialSoftmax.empty(rows)
    if blocks_per_step == batch.block_tables.shape[1]:
        return add_blocks(0, empty).result(queries)
    return lax.fori_loop(0, -(-lengths.max() // tokens_per_step), add_blocks, empty).result(queries)
