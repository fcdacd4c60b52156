"""Reads a block drafter's context on a TPU, page by page. JAX's paged kernel is causal, and cannot."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_spec.models import parallel
from tpu_spec.models.attention import LOWEST_SCORE, PartialSoftmax
from tpu_spec.models.dflash_attention import ContextAttention
from tpu_spec.models.linear import precision_for

_LANES = 128
_BUFFER_BYTES = 2 << 20  # of which there are two


@dataclasses.dataclass(frozen=True, kw_only=True)
class TpuContextAttention(ContextAttention):
    """One layer's cache is [blocks, block size, KV heads x 2 x D]: each head's key, then its value."""

    cache_head_axis = 2

    @property
    def stored_head_dim(self) -> int:
        return -(-self.head_dim // _LANES) * _LANES

    def cache_shape(self, num_blocks: int, block_size: int) -> Any:
        shape = (num_blocks, block_size, self.num_kv_heads * 2 * self.stored_head_dim)
        return parallel.joined(jax.ShapeDtypeStruct(shape, self.dtype), self.mesh, self.cache_head_axis)

    def write(self, cache: Any, keys: jax.Array, values: jax.Array, slot_mapping: jax.Array) -> Any:
        flat = cache.reshape(-1, cache.shape[2])
        entries = jnp.stack([keys, values], axis=3).astype(cache.dtype)
        entries = jnp.pad(entries, [(0, 0)] * 4 + [(0, self.stored_head_dim - self.head_dim)])
        slots = jnp.where(slot_mapping < 0, len(flat), slot_mapping).reshape(-1)
        return flat.at[slots].set(entries.reshape(len(slots), -1), mode="drop").reshape(cache.shape)

    def read_context(  # type: ignore[override]  # it is never causal
        self, rows: jax.Array, cache: Any, block_tables: jax.Array, first_keys: jax.Array, lengths: jax.Array
    ) -> PartialSoftmax:
        num_reqs, num_heads, num_rows, head_dim = rows.shape
        _, block_size, width = cache.shape
        num_keys = min(self.keys_per_step, _BUFFER_BYTES // (width * cache.dtype.itemsize))
        pages_per_step = min(max(num_keys // block_size, 1), block_tables.shape[1])
        padded = jnp.pad(rows, [(0, 0)] * 3 + [(0, self.stored_head_dim - head_dim)]).astype(cache.dtype)

        def per_request(*shape: int) -> pl.BlockSpec:
            return pl.BlockSpec((None, *shape), lambda request, *_: (request, *[0] * len(shape)))

        results = [(num_heads, num_rows, columns) for columns in (1, 1, self.stored_head_dim)]
        scalars = [x.astype(jnp.int32) for x in (block_tables.reshape(-1), first_keys[:, 0], lengths)]
        first_keys = first_keys[:, :, None].astype(jnp.int32)
        with jax.enable_x64(False):
            best, total, mixed = pl.pallas_call(
                functools.partial(_kernel, scale=head_dim**-0.5, table_width=block_tables.shape[1]),
                out_shape=[jax.ShapeDtypeStruct((num_reqs, *shape), jnp.float32) for shape in results],
                grid_spec=pltpu.PrefetchScalarGridSpec(
                    num_scalar_prefetch=len(scalars),
                    grid=(num_reqs,),
                    in_specs=[
                        per_request(*padded.shape[1:]),
                        per_request(num_rows, 1),
                        pl.BlockSpec(memory_space=pl.ANY),
                    ],
                    out_specs=[per_request(*shape) for shape in results],
                    scratch_shapes=[
                        pltpu.VMEM((2, pages_per_step, block_size, width), cache.dtype),
                        pltpu.SemaphoreType.DMA((2,)),
                    ],
                ),
                compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
                name="tpu_spec_context_attention",
            )(*scalars, padded, first_keys, cache)
        return PartialSoftmax(best, total, mixed[..., :head_dim])


def _kernel(
    block_tables: Any,  # i32[B x P], in scalar memory like the next two
    starts: Any,  # i32[B]: the first position that any row sees
    lengths: Any,  # i32[B]
    rows: Any,  # [KV heads, rows, D]
    first_keys: Any,  # i32[rows, 1]
    cache: Any,  # [blocks, block size, KV heads x 2 x D], in HBM
    best: Any,  # f32[KV heads, rows, 1]
    total: Any,  # f32[KV heads, rows, 1]
    mixed: Any,  # f32[KV heads, rows, D]
    buffers: Any,  # [2, pages per step, block size, KV heads x 2 x D]
    semaphores: Any,
    *,
    scale: float,
    table_width: int,
) -> None:
    """One request. Each step's pages are copied in while the step before it is computed."""
    request, (num_heads, _, head_dim) = pl.program_id(0), rows.shape
    _, pages_per_step, block_size, _ = buffers.shape
    length, tokens_per_step = lengths[request], pages_per_step * block_size
    first_page, end_page = starts[request] // block_size, pl.cdiv(length, block_size)
    num_steps = pl.cdiv(jnp.maximum(end_page - first_page, 0), pages_per_step)

    def copy_pages(step: Any, *, waits: bool) -> None:
        """Does nothing for a step past the last."""
        page = first_page + step * pages_per_step

        @pl.loop(0, jnp.clip(end_page - page, 0, pages_per_step))
        def copy_page(index: Any) -> None:
            source = cache.at[block_tables[request * table_width + page + index]]
            copy = pltpu.make_async_copy(source, buffers.at[step % 2, index], semaphores.at[step % 2])
            copy.wait() if waits else copy.start()

    def product(a: jax.Array, b: jax.Array, axis: int) -> jax.Array:
        dimensions = (((1,), (axis,)), ((), ()))
        return lax.dot_general(a, b, dimensions, precision_for(b.dtype), preferred_element_type=jnp.float32)

    best[...] = jnp.full(best.shape, LOWEST_SCORE, jnp.float32)
    total[...] = jnp.zeros(total.shape, jnp.float32)
    mixed[...] = jnp.zeros(mixed.shape, jnp.float32)
    copy_pages(0, waits=False)

    @pl.loop(0, num_steps)
    def attend_to_pages(step: Any) -> None:
        copy_pages(step + 1, waits=False)
        copy_pages(step, waits=True)
        start = first_page * block_size + step * tokens_per_step
        positions = start + lax.broadcasted_iota(jnp.int32, (rows.shape[1], tokens_per_step), 1)
        is_visible = (positions >= first_keys[...]) & (positions < length)
        exists = start + lax.broadcasted_iota(jnp.int32, (tokens_per_step, head_dim), 0) < length

        def load(index: int) -> jax.Array:  # f32[tokens per step, D]
            pages = buffers[step % 2, :, :, index * head_dim : (index + 1) * head_dim]
            return pages.astype(jnp.float32).reshape(tokens_per_step, head_dim)

        for head in range(num_heads):
            keys = load(2 * head).astype(rows.dtype)
            # What lies past the context's end may be NaN, which a weight of 0 would not cancel.
            values = jnp.where(exists, load(2 * head + 1), 0).astype(rows.dtype)
            scores = jnp.where(is_visible, product(rows[head], keys, 1) * scale, -jnp.inf)
            new_best = jnp.maximum(best[head], scores.max(axis=1, keepdims=True))
            weights, decay = jnp.exp(scores - new_best), jnp.exp(best[head] - new_best)
            total[head] = total[head] * decay + weights.sum(axis=1, keepdims=True)
            mixed[head] = mixed[head] * decay + product(weights.astype(rows.dtype), values, 0)
            best[head] = new_best
