"""Causal attention over a paged KV cache, in plain XLA. TPUs and GPUs have kernels for it."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.models import parallel
from tpu_spec.models.interface import PagedBatch
from tpu_spec.models.linear import Norm, precision_for, project, rms_norm
from tpu_spec.models.rope import rotate

LOWEST_SCORE = float(jnp.finfo(jnp.float32).min)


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


def visible_keys(batch: PagedBatch, group: int, window: int | None) -> tuple[jax.Array, jax.Array]:
    """Returns the first and the last position that each row of `as_rows` sees, i32[B, Q x group] each."""
    positions = jnp.repeat(batch.positions, group, axis=1)
    return jnp.zeros_like(positions) if window is None else jnp.maximum(positions - window + 1, 0), positions


@dataclasses.dataclass(frozen=True, kw_only=True)
class PagedAttention:
    """One layer's cache is a pair of arrays, keys and values, each [KV heads, blocks, block size, D]."""

    cache_head_axis: ClassVar[int] = 0
    project = staticmethod(project)  # a block's linear layers, which a GPU has a kernel for too

    num_kv_heads: int  # on each chip
    head_dim: int
    dtype: Any  # of the cache
    keys_per_step: int = 64
    mesh: jax.sharding.Mesh | None = None  # which the cache is spread over. A call takes one chip's heads.

    def cache_shape(self, num_blocks: int, block_size: int) -> Any:
        part = jax.ShapeDtypeStruct((self.num_kv_heads, num_blocks, block_size, self.head_dim), self.dtype)
        return (parallel.joined(part, self.mesh, self.cache_head_axis),) * 2

    def attend(
        self,
        heads: jax.Array,  # [B, Q, heads, D]: the queries, the keys and the values, as they were projected
        norms: tuple[Norm, Norm],  # of a query and of a key
        rotation: tuple[jax.Array, jax.Array],
        cache: Any,
        batch: PagedBatch,
        window: int | None,
    ) -> tuple[jax.Array, Any]:  # as `__call__`
        num_heads = heads.shape[2] - 2 * self.num_kv_heads
        queries, keys, values = jnp.split(heads, [num_heads, num_heads + self.num_kv_heads], axis=2)
        queries, keys = (
            rotate(rms_norm(queries, *norms[0]), rotation),
            rotate(rms_norm(keys, *norms[1]), rotation),
        )
        queries = queries.reshape(*queries.shape[:2], self.num_kv_heads, -1, self.head_dim)
        return self(queries, keys, values, cache, batch, window)

    def __call__(
        self,
        queries: jax.Array,  # [B, Q, KV heads, heads per KV head, D]
        keys: jax.Array,  # [B, Q, KV heads, D]
        values: jax.Array,  # [B, Q, KV heads, D]
        cache: Any,
        batch: PagedBatch,
        window: int | None,
    ) -> tuple[jax.Array, Any]:  # like `queries`, and the cache with these keys and values written in place
        cache = self.write(cache, keys, values, batch.slot_mapping)
        first_keys, last_keys = visible_keys(batch, queries.shape[3], window)
        softmax = self.read_context(
            as_rows(queries), cache, batch.block_tables, first_keys, batch.sequence_lengths, last_keys
        )
        return softmax.result(queries), cache

    def write(
        self,
        cache: Any,
        keys: jax.Array,  # [B, Q, KV heads, D]
        values: jax.Array,  # [B, Q, KV heads, D]
        slot_mapping: jax.Array,  # i32[B, Q]
    ) -> Any:
        num_heads, num_blocks, block_size, head_dim = cache[0].shape
        num_slots, slots = num_blocks * block_size, slot_mapping[:, :, None]
        rows = jnp.where(slots < 0, num_heads * num_slots, slots + jnp.arange(num_heads) * num_slots)
        return tuple(
            x.reshape(-1, head_dim).at[rows].set(entries.astype(x.dtype), mode="drop").reshape(x.shape)
            for x, entries in zip(cache, (keys, values), strict=True)
        )

    def read_context(
        self,
        rows: jax.Array,  # [B, KV heads, rows, D]
        cache: Any,
        block_tables: jax.Array,  # i32[B, P]
        first_keys: jax.Array,  # i32[B, rows]: the first position that each row sees, ascending
        lengths: jax.Array,  # i32[B]
        last_keys: jax.Array | None = None,  # i32[B, rows]; by default every row sees to the end
    ) -> PartialSoftmax:
        """An online softmax over a few blocks at a time, as far as the longest sequence reaches."""
        num_heads, num_blocks, block_size, head_dim = cache[0].shape
        blocks_per_step = min(max(self.keys_per_step // block_size, 1), block_tables.shape[1])
        tokens_per_step = blocks_per_step * block_size
        last = lengths[:, None] - 1 if last_keys is None else last_keys

        def add_blocks(step: Any, softmax: PartialSoftmax) -> PartialSoftmax:
            columns = step * blocks_per_step + jnp.arange(blocks_per_step)
            blocks = jnp.take(block_tables, columns, axis=1, mode="clip")
            pages = blocks[:, None] + jnp.arange(num_heads)[None, :, None] * num_blocks
            keys, values = (
                jnp.take(x.reshape(-1, block_size, head_dim), pages, axis=0, mode="clip").reshape(
                    len(rows), num_heads, -1, head_dim
                )
                for x in cache
            )
            positions = step * tokens_per_step + jnp.arange(tokens_per_step)[None, None]
            # Past a sequence's end lies what earlier requests left, and a weight of 0 would not cancel a NaN.
            values = jnp.where((positions < lengths[:, None, None])[..., None], values, 0)
            is_visible = (positions >= first_keys[:, :, None]) & (positions <= last[:, :, None])
            return softmax.extended(rows, keys, values, is_visible, layout="bhtd")

        empty, end = PartialSoftmax.empty(rows), lengths.max()
        if blocks_per_step == block_tables.shape[1]:
            return add_blocks(0, empty)
        start = jnp.where(lengths > 0, first_keys[:, 0], end).min()
        return lax.fori_loop(start // tokens_per_step, -(-end // tokens_per_step), add_blocks, empty)
