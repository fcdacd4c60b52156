"""The pieces of a Llama block."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tpu_spec.models import attention_probe, parallel
from tpu_spec.models.attention import PagedAttention, precision_for
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.interface import PagedBatch
from tpu_spec.models.rope import rotate

# A CPU pays for every key that it reads past a sequence's end, and a GPU for every iteration of a loop.
_KEYS_PER_STEP = {"cpu": 64, "gpu": 2048, "tpu": 512}


class Linear(NamedTuple):
    weight: jax.Array  # [in, out]: on a CPU this order is up to twice as fast as a checkpoint's
    bias: jax.Array | None = None

    def __call__(self, x: jax.Array, sum_over: Any = None) -> jax.Array:  # [..., in] -> [..., out]
        """`sum_over` names the axes of a `shard_map` whose chips each hold a part of the input."""
        rows = x.reshape(-1, x.shape[-1])
        num_rows = len(rows)
        # On a single 16-bit row XLA is ten times slower on a CPU, and a fifth slower on a GPU. A CPU is slow
        # with a 16-bit result too.
        if num_rows == 1 and x.dtype != jnp.float32:
            rows = jax.lax.optimization_barrier(jnp.tile(rows, (2, 1)))
        y = jnp.dot(rows, self.weight, precision=precision_for(x.dtype), preferred_element_type=jnp.float32)
        y = y[:num_rows].reshape(*x.shape[:-1], -1)
        y = y if sum_over is None else jax.lax.psum(y, sum_over)
        return (y if self.bias is None else y + self.bias).astype(x.dtype)


class Block(NamedTuple):
    input_norm: jax.Array | None
    qkv: Linear
    query_norm: jax.Array | None
    key_norm: jax.Array | None
    output: Linear
    mlp_norm: jax.Array
    gate_and_up: Linear
    down: Linear


def lm_head_of(weights: Any) -> Linear:
    """Returns `weights.lm_head`, or where that is None the embedding in its place."""
    return weights.lm_head or Linear(weights.embedding.T)


def indexed_dtype(dtype: Any, platform: str) -> Any:
    """For a cache or a table: to touch one entry of a 16-bit array, a CPU widens all of it."""
    return jnp.float32 if platform == "cpu" else dtype


def attention_for(
    config: LlamaConfig,
    dtype: Any,
    platform: str,
    mesh: jax.sharding.Mesh | None,
    *,
    kind: type[PagedAttention] = PagedAttention,
    width: int = 4,  # a request's queries in a usual step
) -> Any:
    """Returns a `kind` of this model's sizes: on an accelerator its kernel, if that passes a trial."""
    queries, keys = parallel.split_heads(config, mesh)
    xla = kind(
        num_kv_heads=keys.width // config.head_dim,
        head_dim=config.head_dim,
        dtype=indexed_dtype(dtype, platform),
        keys_per_step=_KEYS_PER_STEP[platform],
        mesh=mesh,
    )
    if platform == "cpu":
        return xla
    group = queries.width // keys.width
    return attention_probe.kernel_if_sound(xla, platform, group, frozenset(config.windows), width)


def rms_norm(x: jax.Array, weight: jax.Array | None, eps: float) -> jax.Array:
    """Returns `x` itself where the checkpoint has no such norm."""
    if weight is None:
        return x
    wide = x.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return weight * normed.astype(x.dtype)


# Jitted so that a block is traced once, not once per layer.
@functools.partial(jax.jit, static_argnames=("config", "attention", "window"))
def run_block(
    block: Block,
    residual: jax.Array,  # [B, Q, H]
    normed: jax.Array,  # [B, Q, in]: what attention reads
    cache: Any,
    batch: PagedBatch,
    rotation: tuple[jax.Array, jax.Array],
    *,
    config: LlamaConfig,
    attention: PagedAttention,
    window: int | None,
) -> tuple[jax.Array, Any]:  # [B, Q, H], and the cache
    def run(block: Block, residual: Any, normed: Any, cache: Any, batch: PagedBatch, rotation: Any) -> Any:
        """One chip's heads and its share of the MLP. The chips meet twice, to add up their outputs."""
        chips, num_kv_heads = parallel.axes_of(attention.mesh), attention.num_kv_heads
        heads = block.qkv(normed).reshape(*normed.shape[:2], -1, config.head_dim)
        num_heads = heads.shape[2] - 2 * num_kv_heads
        queries, keys, values = jnp.split(heads, [num_heads, num_heads + num_kv_heads], axis=2)
        queries = rotate(rms_norm(queries, block.query_norm, config.norm_eps), rotation)
        keys = rotate(rms_norm(keys, block.key_norm, config.norm_eps), rotation)
        queries = queries.reshape(*queries.shape[:2], num_kv_heads, -1, config.head_dim)
        mixed, cache = attention(queries, keys, values, cache, batch, window)
        residual += block.output(mixed.reshape(*normed.shape[:2], -1), chips)
        mlp_input = rms_norm(residual, block.mlp_norm, config.norm_eps)
        gate, up = jnp.split(block.gate_and_up(mlp_input), 2, axis=-1)
        return residual + block.down(jax.nn.silu(gate) * up, chips), cache

    if attention.mesh is not None:
        along = functools.partial(parallel.along, mesh=attention.mesh)
        whole, heads = along(None), along(attention.cache_head_axis)
        by_output: Any = Linear(along(1), along(0))  # type: ignore[arg-type]
        by_input: Any = Linear(along(0), whole)  # type: ignore[arg-type]
        layers = {"qkv": by_output, "output": by_input, "gate_and_up": by_output, "down": by_input}
        parts = Block._make(layers.get(name, whole) for name in Block._fields)
        run = jax.shard_map(
            run,
            mesh=attention.mesh,
            in_specs=(parts, whole, whole, heads, whole, whole),
            out_specs=(whole, heads),
            check_vma=False,
        )
    return run(block, residual, normed, cache, batch, rotation)
