"""The pieces of a Llama block. Weights are [out, in], as in checkpoints."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from tpu_spec.models.attention import PagedAttention, precision_for
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.interface import PagedBatch
from tpu_spec.models.rope import rotate


class Linear(NamedTuple):
    weight: jax.Array
    bias: jax.Array | None = None

    def __call__(self, x: jax.Array) -> jax.Array:  # [..., in] -> [..., out]
        rows = x.reshape(-1, x.shape[-1])
        if len(rows) == 1 and x.dtype != jnp.float32:
            # XLA's CPU back end is ten times slower on one 16-bit row than on two.
            rows = jax.lax.optimization_barrier(jnp.tile(rows, (2, 1)))
        y = jnp.einsum("ni,oi->no", rows, self.weight, precision=precision_for(x.dtype))
        y = y[: x.size // x.shape[-1]].reshape(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias


class Block(NamedTuple):
    input_norm: jax.Array | None
    qkv: Linear
    query_norm: jax.Array | None
    key_norm: jax.Array | None
    output: Linear
    mlp_norm: jax.Array
    gate_and_up: Linear
    down: Linear


def rms_norm(x: jax.Array, weight: jax.Array | None, eps: float) -> jax.Array:
    """Returns `x` itself where the checkpoint has no such norm."""
    if weight is None:
        return x
    wide = x.astype(jnp.float32)
    return weight * (wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)).astype(
        x.dtype
    )


def run_block(
    block: Block,
    residual: jax.Array,  # [B, Q, H]
    normed: jax.Array,  # [B, Q, in]: what attention reads
    cache: jax.Array,
    batch: PagedBatch,
    rotation: tuple[jax.Array, jax.Array],
    *,
    config: LlamaConfig,
    attention: PagedAttention,
    window: int | None,
) -> tuple[jax.Array, jax.Array]:  # [B, Q, H], and the cache
    heads = block.qkv(normed).reshape(*normed.shape[:2], -1, config.head_dim)
    queries, keys, values = jnp.split(
        heads, [config.num_heads, config.num_heads + config.num_kv_heads], axis=2
    )
    queries = rotate(rms_norm(queries, block.query_norm, config.norm_eps), rotation)
    keys = rotate(rms_norm(keys, block.key_norm, config.norm_eps), rotation)
    mixed, cache = attention(queries, keys, values, cache, batch, window)
    residual += block.output(mixed.reshape(*normed.shape[:2], -1))
    gate, up = jnp.split(block.gate_and_up(rms_norm(residual, block.mlp_norm, config.norm_eps)), 2, axis=-1)
    return residual + block.down(jax.nn.silu(gate) * up), cache
