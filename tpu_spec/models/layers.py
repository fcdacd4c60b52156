"""The pieces of a Llama block."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tpu_spec.models import attention_probe, parallel
from tpu_spec.models.attention import PagedAttention
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.interface import PagedBatch
from tpu_spec.models.linear import Linear, Norm, rms_norm

# A CPU pays for every key that it reads past a sequence's end, and a GPU for every iteration of a loop.
_KEYS_PER_STEP = {"cpu": 64, "gpu": 2048, "tpu": 512}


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


# Jitted so that a block is traced once, not once per layer.
@functools.partial(jax.jit, static_argnames=("config", "attention", "window"))
def run_block(
    block: Block,
    residual: jax.Array,  # [B, Q, H]
    normed: jax.Array | None,  # [B, Q, in]: what attention reads, unless that is the normed residual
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
        chips, eps = parallel.axes_of(attention.mesh), config.norm_eps
        heads = attention.project(block.qkv, normed).reshape(*normed.shape[:2], -1, config.head_dim)
        norms = Norm(block.query_norm, eps), Norm(block.key_norm, eps)
        mixed, cache = attention.attend(heads, norms, rotation, cache, batch, window)
        mixed = mixed.reshape(*normed.shape[:2], -1)
        residual = attention.project(block.output, mixed, residual=residual, sum_over=chips)
        inner = attention.project(block.gate_and_up, rms_norm(residual, block.mlp_norm, eps), is_gated=True)
        return attention.project(block.down, inner, residual=residual, sum_over=chips), cache

    if normed is None:
        normed = rms_norm(residual, block.input_norm, config.norm_eps)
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
