"""The TPU draw: eight rows at a time come into VMEM once, and all the selection happens there."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.noise import LANES, SPAN
from tpu_spec.pallas_kernels import block, shortlist, whole_row
from tpu_spec.pallas_kernels.block import ROWS, TILE

# A v4 has 16 MiB of VMEM. A larger block than this is not double-buffered, so that it fits there too.
_MAX_DOUBLE_BUFFERED_BYTES = 6 << 20
_SPARE_VMEM_BYTES = 3 << 20


def _kernel(
    logits_ref: Any,  # [8, spans * 4096]
    table_ref: Any,  # i32[8, 6]
    result_ref: Any,  # i32[8, 128]
    maxima_ref: Any,
    bounds_ref: Any,
    *,
    num_rows: int,
    vocab_size: int,
) -> None:
    _blank_padding(logits_ref, vocab_size)
    params = block.load_params(table_ref)
    is_row = pl.program_id(0) * ROWS + lax.broadcasted_iota(jnp.int32, TILE, 0) < num_rows
    # A row's path follows from that row alone, so its neighbours cannot change how its sums round.
    has_small_k = is_row & (params.top_k > 0) & (params.top_k <= shortlist.MAX_TOP_K)

    def from_shortlist() -> jax.Array:
        token_ids, is_proven = shortlist.draw(logits_ref, params, has_small_k)
        return jnp.where(is_proven, token_ids, -1.0)

    token_ids = lax.cond(block.any_row(has_small_k), from_shortlist, lambda: block.filled(-1.0))
    result_ref[...] = token_ids.astype(jnp.int32)
    is_open = is_row & (token_ids < 0)

    @pl.when(block.any_row(is_open))
    def _from_whole_row() -> None:
        results = whole_row.draw(logits_ref, maxima_ref, bounds_ref, params, is_open)
        result_ref[...] = jnp.where(is_open, results, token_ids).astype(jnp.int32)


def _blank_padding(logits_ref: Any, vocab_size: int) -> None:
    """Writes -inf past the vocabulary, in the VMEM copy, so that no pass needs a mask."""
    if vocab_size % SPAN:
        start = vocab_size // LANES * LANES
        tail = logits_ref[:, start:].astype(jnp.float32)
        is_token = start + lax.broadcasted_iota(jnp.int32, tail.shape, 1) < vocab_size
        logits_ref[:, start:] = jnp.where(is_token, tail, -jnp.inf).astype(logits_ref.dtype)


@functools.partial(jax.jit, static_argnames=("vocab_size", "interpret"))
def draw(
    logits: jax.Array,  # [R, >=V]
    params: DrawParams,
    vocab_size: int,
    *,
    interpret: Any = False,
) -> jax.Array:  # i32[R]
    """Returns each row's token, or minus its status."""
    if logits.dtype not in (jnp.bfloat16, jnp.float32):
        logits = logits.astype(jnp.float32)  # a TPU has no float16 vectors
    num_rows, num_spans = len(logits), pl.cdiv(vocab_size, SPAN)
    if num_rows < ROWS:  # XLA tiles so short an array differently
        logits = jnp.pad(logits, ((0, ROWS - num_rows), (0, 0)))
    num_blocks = pl.cdiv(num_rows, ROWS)
    block_bytes = ROWS * num_spans * SPAN * logits.dtype.itemsize
    num_buffers = 2 if block_bytes <= _MAX_DOUBLE_BUFFERED_BYTES else 1
    table = jnp.pad(params.table(), ((0, -num_rows % ROWS), (0, 0)))
    results = pl.pallas_call(
        functools.partial(_kernel, num_rows=num_rows, vocab_size=vocab_size),
        out_shape=jax.ShapeDtypeStruct((num_blocks * ROWS, LANES), jnp.int32),
        grid=(num_blocks,),
        in_specs=[
            pl.BlockSpec((ROWS, num_spans * SPAN), lambda i: (i, 0), pipeline_mode=pl.Buffered(num_buffers)),
            pl.BlockSpec((ROWS, table.shape[1]), lambda i: (i, 0)),
        ],
        out_specs=pl.BlockSpec(TILE, lambda i: (i, 0)),
        scratch_shapes=[pltpu.VMEM((num_spans, *TILE), jnp.float32)] * 2,
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel",), vmem_limit_bytes=num_buffers * block_bytes + _SPARE_VMEM_BYTES
        ),
        interpret=interpret,
        name="tpu_spec_draw",
    )(logits, table)
    return results[:num_rows, 0]
