"""A block drafter's attention: over its paged context, and over the block itself, which is never stored."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.models import parallel
from tpu_spec.models.attention import PagedAttention, PartialSoftmax, as_rows
from tpu_spec.models.interface import PagedBatch


@dataclasses.dataclass(frozen=True, kw_only=True)
class ContextAttention(PagedAttention):
    """One layer's cache is [blocks, block size, KV heads x 2 x D]: each head's key, then its value.

    The block's own keys stay out of the cache, so a request needs no pages past its last token.

    Attributes:
        is_causal: whether a slot sees only the slots up to itself.
        window_from_anchor: whether a window of W is the W tokens before the anchor, for every slot, as
            `speculators` trains it. Otherwise it is the keys less than W from each slot, as in `dflash`.
    """

    cache_head_axis: ClassVar[int] = 2

    is_causal: bool = False
    window_from_anchor: bool = False

    @property
    def stored_head_dim(self) -> int:
        return self.head_dim

    def cache_shape(self, num_blocks: int, block_size: int) -> Any:
        shape = (num_blocks, block_size, self.num_kv_heads * 2 * self.stored_head_dim)
        return parallel.joined(jax.ShapeDtypeStruct(shape, self.dtype), self.mesh, self.cache_head_axis)

    def write(
        self,
        cache: jax.Array,
        keys: jax.Array,  # [B, Q, KV heads, D]
        values: jax.Array,  # [B, Q, KV heads, D]
        slot_mapping: jax.Array,  # i32[B, Q]
    ) -> jax.Array:
        flat = cache.reshape(-1, cache.shape[2])
        entries = jnp.stack([keys, values], axis=3).astype(cache.dtype)
        entries = jnp.pad(entries, [(0, 0)] * 4 + [(0, self.stored_head_dim - self.head_dim)])
        slots = jnp.where(slot_mapping < 0, len(flat), slot_mapping).reshape(-1)
        return flat.at[slots].set(entries.reshape(len(slots), -1), mode="drop").reshape(cache.shape)

    def __call__(
        self,
        queries: jax.Array,  # [B, slots, KV heads, heads per KV head, D]
        keys: jax.Array,  # [B, slots, KV heads, D]
        values: jax.Array,  # [B, slots, KV heads, D]
        cache: Any,
        batch: PagedBatch,
        window: int | None,
    ) -> tuple[jax.Array, Any]:
        rows, width, group = as_rows(queries), queries.shape[1], queries.shape[3]
        anchors, row_positions = batch.positions[:, :1], jnp.repeat(batch.positions, group, axis=1)
        distances = row_positions[:, :, None] - batch.positions[:, None]
        is_visible = distances >= (0 if self.is_causal else -width)
        if window is None:
            first_keys = jnp.zeros_like(row_positions)
        elif self.window_from_anchor:
            first_keys = jnp.broadcast_to(anchors - window, row_positions.shape)
        else:
            first_keys, is_visible = row_positions - window + 1, is_visible & (abs(distances) < window)
        context = self.read_context(
            rows, cache, batch.block_tables, jnp.maximum(first_keys, 0), anchors[:, 0]
        )
        return context.extended(rows, keys, values, is_visible).result(queries), cache

    def read_context(
        self,
        rows: jax.Array,  # [B, KV heads, rows, D]
        cache: Any,
        block_tables: jax.Array,  # i32[B, P]
        first_keys: jax.Array,  # i32[B, rows]: the first position that each row sees, ascending
        lengths: jax.Array,  # i32[B]
    ) -> PartialSoftmax:
        """Reads a few pages at a time, as far as the longest context reaches."""
        pages_per_step = min(max(self.keys_per_step // cache.shape[1], 1), block_tables.shape[1])
        tokens_per_step = pages_per_step * cache.shape[1]

        def add_pages(step: jax.Array, softmax: PartialSoftmax) -> PartialSoftmax:
            columns = step * pages_per_step + jnp.arange(pages_per_step)
            pages = jnp.take(cache, jnp.take(block_tables, columns, axis=1, mode="clip"), axis=0, mode="clip")
            keys, values = jnp.unstack(
                pages.reshape(len(rows), tokens_per_step, -1, 2, self.head_dim), axis=3
            )
            positions = step * tokens_per_step + jnp.arange(tokens_per_step)[None]
            exists = positions < lengths[:, None]
            # Past a context's end lies what earlier requests left, and a weight of 0 would not cancel a NaN.
            values = jnp.where(exists[:, :, None, None], values, 0)
            is_visible = exists[:, None] & (positions[:, None] >= first_keys[:, :, None])
            return softmax.extended(rows, keys, values, is_visible)

        end = lengths.max()
        start = jnp.where(lengths > 0, first_keys[:, 0], end).min()
        steps = start // tokens_per_step, -(-end // tokens_per_step)
        return lax.fori_loop(*steps, add_pages, PartialSoftmax.empty(rows))
