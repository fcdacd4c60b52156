"""A block drafter's attention: over its paged context, and over the block itself, which is never stored."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from tpu_spec.models.attention import PagedAttention, as_rows
from tpu_spec.models.interface import PagedBatch


@dataclasses.dataclass(frozen=True, kw_only=True)
class ContextAttention(PagedAttention):
    """The block's own keys stay out of the cache, so a request needs no pages past its last token.

    Attributes:
        is_causal: whether a slot sees only the slots up to itself.
        window_from_anchor: whether a window of W is the W tokens before the anchor, for every slot, as
            `speculators` trains it. Otherwise it is the keys less than W from each slot, as in `dflash`.
    """

    is_causal: bool = False
    window_from_anchor: bool = False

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
