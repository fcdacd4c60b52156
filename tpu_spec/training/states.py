"""Computes the target's states for a batch of rows. Nothing is stored."""

from typing import Any

import jax
import jax.numpy as jnp

from tpu_spec.models.attention import PagedAttention, PartialSoftmax, as_rows
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.interface import PagedBatch
from tpu_spec.models.layers import indexed_dtype
from tpu_spec.models.llama import build_llama
from tpu_spec.models.weights import LlamaWeights
from tpu_spec.training.rows import WIDTH_MULTIPLE, PackedBatch


class _PackedAttention(PagedAttention):
    """Causal attention within each conversation of a row, a few queries at a time. It has no cache."""

    def __call__(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        cache: Any,
        batch: PagedBatch,
        window: int | None,
    ) -> tuple[jax.Array, Any]:
        width = queries.shape[1]
        reach = batch.positions if window is None else jnp.minimum(batch.positions, window - 1)
        keys, values = (x.swapaxes(1, 2).astype(self.dtype) for x in (keys, values))

        def attend(start: jax.Array) -> jax.Array:
            own, own_reach = (
                jax.lax.dynamic_slice_in_dim(x, start, WIDTH_MULTIPLE, 1) for x in (queries, reach)
            )
            distances = start + jnp.arange(WIDTH_MULTIPLE)[None, :, None] - jnp.arange(width)[None, None]
            is_visible = (distances >= 0) & (distances <= own_reach[:, :, None])
            is_visible, rows = jnp.repeat(is_visible, own.shape[3], axis=1), as_rows(own)
            return PartialSoftmax.empty(rows).extended(rows, keys, values, is_visible, "bhtd").result(own)

        mixed = jax.lax.map(attend, jnp.arange(0, width, WIDTH_MULTIPLE))
        return mixed.swapaxes(0, 1).reshape(queries.shape), cache


def target_states(
    config: LlamaConfig, weights: LlamaWeights, aux_layers: tuple[int, ...], rows: PackedBatch
) -> jax.Array:  # [B, T, aux + 1, H]: the inputs of `aux_layers`, then the state after the final norm
    platform, unused = jax.default_backend(), jnp.zeros(0, jnp.int32)
    attention = _PackedAttention(
        num_kv_heads=config.num_kv_heads,
        head_dim=config.head_dim,
        dtype=indexed_dtype(weights.final_norm.dtype, platform),
    )
    model = build_llama(config, weights, platform=platform, aux_layers=aux_layers)
    batch = PagedBatch(rows.places, unused, unused, unused)
    output, _ = model.forward(
        weights, [None] * len(weights.blocks), rows.token_ids, batch, attention=attention
    )
    return jnp.stack([*output.aux, output.hidden], axis=2)
