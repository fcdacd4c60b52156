"""Computes the target's states for a batch of rows. Nothing is stored."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from tpu_spec.models.attention import PagedAttention, as_rows
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.interface import PagedBatch
from tpu_spec.models.layers import attention_for, indexed_dtype
from tpu_spec.models.llama import build_llama
from tpu_spec.models.weights import LlamaWeights
from tpu_spec.training.rows import WIDTH_MULTIPLE, PackedBatch


@dataclasses.dataclass(frozen=True, kw_only=True)
class _PackedAttention(PagedAttention):
    """Causal attention within each conversation of a row. The row's own keys and values are the cache."""

    reader: PagedAttention

    def __call__(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        cache: Any,
        batch: PagedBatch,
        window: int | None,
    ) -> tuple[jax.Array, Any]:
        num_rows, width, num_heads, group, head_dim = queries.shape
        pages = tuple(
            jnp.moveaxis(x, 2, 0).reshape(num_heads, -1, WIDTH_MULTIPLE, head_dim).astype(self.dtype)
            for x in (keys, values)
        )
        tables = jnp.arange(pages[0].shape[1]).reshape(num_rows, -1)
        reach = batch.positions if window is None else jnp.minimum(batch.positions, window - 1)
        last_keys = jnp.broadcast_to(jnp.arange(width * group) // group, (num_rows, width * group))
        first_keys, lengths = last_keys - jnp.repeat(reach, group, axis=1), jnp.full(num_rows, width)
        softmax = self.reader.read_context(as_rows(queries), pages, tables, first_keys, lengths, last_keys)
        return softmax.result(queries), cache


def target_states(
    config: LlamaConfig, weights: LlamaWeights, aux_layers: tuple[int, ...], rows: PackedBatch
) -> jax.Array:  # [B, T, aux + 1, H]: the inputs of `aux_layers`, then the state after the final norm
    platform, unused = jax.default_backend(), jnp.zeros(0, jnp.int32)
    dtype = indexed_dtype(weights.final_norm.dtype, platform)
    sizes: Any = {"num_kv_heads": config.num_kv_heads, "head_dim": config.head_dim, "dtype": dtype}
    # A TPU's kernel has a cache of another shape, and no way to leave out the earlier conversations.
    reader = attention_for(config, dtype, platform, None) if platform == "gpu" else PagedAttention(**sizes)
    attention = _PackedAttention(**sizes, reader=reader)
    model = build_llama(config, weights, platform=platform, aux_layers=aux_layers)
    batch = PagedBatch(rows.places, unused, unused, unused)
    output, _ = model.forward(
        weights, [None] * len(weights.blocks), rows.token_ids, batch, attention=attention
    )
    return jnp.stack([*output.aux, output.hidden], axis=2)
