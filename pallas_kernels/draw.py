"""Launches the TPU kernel: eight rows at a time come into VMEM once, and all the selection happens there."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.noise import LANES, SPAN
from tpu_spec.pallas_kernels import block, kernel
from tpu_spec.pallas_kernels.block import ROWS, TILE
from tpu_spec.pallas_kernels.kernel import Results, Work
from tpu_spec.pallas_kernels.list_adjust import Lists
from tpu_spec.pallas_kernels.list_logprobs import RowLogprobs
from tpu_spec.pallas_kernels.logits import Logits

# A v4 has 16 MiB of VMEM. Larger blocks than this are not double-buffered, so that they fit there too.
_MAX_DOUBLE_BUFFERED_BYTES = 6 << 20
_SPARE_VMEM_BYTES = 3 << 20


@functools.partial(jax.jit, static_argnames=("vocab_size", "interpret"))
def draw(
    logits: jax.Array,  # [R, >=V]
    params: DrawParams,
    vocab_size: int,
    *,
    interpret: Any = False,
) -> jax.Array:  # i32[R]
    """Returns each row's token, or minus its status."""
    work = Work(params, is_wanted=jnp.ones_like(params.top_k))
    return draw_with_extras(logits[None], work, vocab_size=vocab_size, interpret=interpret).token_ids


@functools.partial(jax.jit, static_argnames=("vocab_size", "is_block", "interpret"))
def draw_with_extras(
    logits: jax.Array,  # [P, B, >=V]: P positions of B requests
    work: Work,  # [B * P] each, request by request
    lists: Lists | None = None,  # [B, any] each
    banned: jax.Array | None = None,  # i32[P, B, spans * 128]: a bit for each token
    draft_logits: jax.Array | None = None,  # [P - 1, B, >=V]
    first_request: jax.Array | None = None,  # i32[], a multiple of 8
    *,
    vocab_size: int,
    is_block: bool = False,
    interpret: Any = False,
) -> Results:  # [B * P] each, and the top logprobs [B * P, 128]
    """A [P, B, ...] array may hold more requests than `work`. It is then read from `first_request` on."""
    num_positions, num_rows = len(logits), len(work.is_wanted)
    num_requests, width = num_rows // num_positions, pl.cdiv(vocab_size, SPAN) * SPAN
    given = [array for array in (logits, draft_logits) if array is not None]
    arrays = [_readable(array) for array in given]
    in_hbm = lists, banned = jax.tree.map(_in_whole_tiles, (lists, banned))
    table, load = _pack(work, ROWS * num_positions)
    offsets = [] if first_request is None else [first_request[None] // ROWS]

    def block_of(array: Any, index: jax.Array, offset_refs: tuple[Any, ...]) -> jax.Array:
        return offset_refs[0][0] + index if offset_refs and array.shape[-2] > num_requests else index

    def run_block(*refs: Any) -> None:
        logits_refs, table_ref, (list_refs, banned_ref), *result_refs, copies, scratch = refs[len(offsets) :]

        def own_requests(ref: Any, *position: jax.Array) -> Any:
            first = block_of(ref, pl.program_id(0), refs[: len(offsets)]) * ROWS
            return ref.at[(*position, pl.ds(pl.multiple_of(first, ROWS), ROWS))]

        list_refs = jax.tree.map(own_requests, list_refs)
        banned_ref = None if banned_ref is None else own_requests(banned_ref, pl.program_id(1))
        rows = [
            Logits.of(*pair, vocab_size, bool(interpret)) for pair in zip(logits_refs, copies, strict=True)
        ]
        own_rows = pl.ds(pl.program_id(1), ROWS, num_positions) if num_positions > 1 else slice(None)
        *scalars, logprobs = kernel.draw_block(
            rows, load(table_ref[own_rows, :]), list_refs, banned_ref, scratch, is_block=is_block
        )
        packed = block.filled(0)
        for lane, scalar in enumerate([*scalars, logprobs.sampled, logprobs.rank]):
            packed = jnp.where(block.lanes() == lane, scalar, packed)
        for ref, tile in zip(
            result_refs, [packed, logprobs.top_token_ids, logprobs.top_logprobs], strict=True
        ):
            ref[own_rows, :] = tile

    def logits_spec(array: jax.Array) -> pl.BlockSpec:
        def place(index: jax.Array, position: jax.Array, *offset_refs: Any) -> tuple[Any, ...]:
            return jnp.minimum(position, len(array) - 1), block_of(array, index, offset_refs), 0

        return pl.BlockSpec(
            (None, ROWS, pl.cdiv(vocab_size, LANES) * LANES), place, pipeline_mode=pl.Buffered(num_buffers)
        )

    def per_row_spec(columns: int) -> pl.BlockSpec:
        return pl.BlockSpec((ROWS * num_positions, columns), lambda index, *_: (index, 0))

    block_bytes = ROWS * width * sum(array.dtype.itemsize for array in arrays)
    num_buffers = 2 if block_bytes <= _MAX_DOUBLE_BUFFERED_BYTES else 1
    list_bytes = sum(ROWS * x.shape[1] * x.dtype.itemsize for x in lists or ())
    outputs = pl.pallas_call(
        run_block,
        out_shape=[jax.ShapeDtypeStruct((len(table), LANES), jnp.float32)] * 3,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(offsets),
            grid=(pl.cdiv(num_requests, ROWS), num_positions),
            in_specs=[
                [logits_spec(array) for array in given],
                per_row_spec(table.shape[1]),
                # These stay in HBM, and only a block that needs them fetches them.
                jax.tree.map(lambda _: pl.BlockSpec(memory_space=pltpu.HBM), in_hbm),
            ],
            out_specs=[per_row_spec(LANES)] * 3,
            scratch_shapes=[
                [pltpu.VMEM((ROWS, width), x.dtype) for x in arrays],
                kernel.Scratch.shapes(width, lists),
            ],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"),
            vmem_limit_bytes=(num_buffers + 1) * block_bytes + list_bytes + _SPARE_VMEM_BYTES,
        ),
        interpret=interpret,
        name="tpu_spec_draw",
    )(*offsets, arrays, table, in_hbm)
    scalars, top_ids, top_logprobs = (output[:num_rows] for output in outputs)
    token_ids, is_fallback, passes, sampled, rank = scalars[:, :5].T
    logprobs = RowLogprobs(sampled, rank.astype(jnp.int32), top_ids.astype(jnp.int32), top_logprobs)
    return Results(token_ids.astype(jnp.int32), is_fallback > 0, passes > 0, logprobs)


def _in_whole_tiles(array: jax.Array) -> jax.Array:
    padding = [(0, -size % multiple) for size, multiple in zip(array.shape[-2:], TILE, strict=True)]
    return jnp.pad(array, [(0, 0)] * (array.ndim - 2) + padding)


def _readable(logits: jax.Array) -> jax.Array:  # [P, B, >=V]
    if logits.dtype not in (jnp.bfloat16, jnp.float32):
        logits = logits.astype(jnp.float32)  # a TPU has no float16 vectors
    # XLA tiles an array of fewer rows differently.
    return jnp.pad(logits, ((0, 0), (0, max(ROWS - logits.shape[1], 0)), (0, 0)))


def _pack(work: Work, block_rows: int) -> tuple[jax.Array, Callable[[jax.Array], Work]]:
    """Returns the fields' bits as the columns of one table, and how to turn eight of its rows into tiles."""
    work = work._replace(params=work.params._replace(top_k=work.params.top_k.astype(jnp.float32)))
    columns, structure = jax.tree.flatten(work)
    dtypes = [column.dtype for column in columns]

    def load(rows: jax.Array) -> Work:
        tiles = (jnp.broadcast_to(rows[:, i : i + 1], TILE) for i in range(len(dtypes)))
        return jax.tree.unflatten(structure, map(lax.bitcast_convert_type, tiles, dtypes))

    table = jnp.stack([lax.bitcast_convert_type(column, jnp.int32) for column in columns], axis=1)
    return jnp.pad(table, ((0, -len(table) % block_rows), (0, -len(columns) % LANES))), load
