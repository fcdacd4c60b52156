"""Launches the TPU kernel: eight rows at a time come into VMEM once, and all the selection happens there."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_spec.core.noise import LANES
from tpu_spec.pallas_kernels import block, kernel, vmem
from tpu_spec.pallas_kernels.adjustments import Lists
from tpu_spec.pallas_kernels.block import ROWS, TILE
from tpu_spec.pallas_kernels.kernel import Results, Variant, Work
from tpu_spec.pallas_kernels.logits import Logits
from tpu_spec.pallas_kernels.logprobs import RowLogprobs


@functools.partial(jax.jit, static_argnames=("variant", "interpret"))
def draw(
    logits: jax.Array,  # [P, B, >=V]: P positions of B requests
    work: Work,  # [B * P] each, request by request
    lists: Lists,  # [B, any] each
    banned: jax.Array,  # i32[P, B, spans * 128]: a bit for each token
    draft_logits: jax.Array | None = None,  # [P - 1, B, >=V]
    first_request: jax.Array | None = None,  # i32[], a multiple of 8
    *,
    variant: Variant,
    interpret: Any = False,
) -> tuple[Results, dict[str, jax.Array]]:
    """Returns a result for each of the B * P rows, and the variant's `wide_results`, f32[B * P, any].

    Logits that hold more requests than `work` are read from `first_request` on.
    """
    num_positions, num_rows, vocab_size = len(logits), len(work.is_wanted), variant.options.vocab_size
    num_requests = num_rows // num_positions
    given = [array for array in (logits, draft_logits) if array is not None]
    memory = vmem.plan([array.dtype for array in given], lists, variant, is_interpreted=bool(interpret))
    assert memory is not None, "the back end leaves rows that do not fit VMEM to XLA"
    # XLA tiles an array of fewer rows differently.
    arrays = [_padded(x.astype(vmem.readable(x.dtype)), max(x.shape[1], ROWS)) for x in given]
    in_hbm = lists.in_whole_tiles(variant.width), _padded(banned, pl.align_to(num_requests, ROWS))
    table, load = _pack(work, ROWS * num_positions)
    offsets = [] if first_request is None else [first_request[None] // ROWS]

    def run_block(*refs: Any) -> None:
        logits_refs, table_ref, hbm_refs, result_refs, wide_refs, copies, scratch = refs[len(offsets) :]
        list_refs, banned_ref = hbm_refs
        own_requests = pl.ds(pl.multiple_of(pl.program_id(0) * ROWS, ROWS), ROWS)
        own_rows = pl.ds(pl.program_id(1), ROWS, num_positions) if num_positions > 1 else slice(None)
        results = kernel.draw_block(
            [Logits(*pair, vocab_size, bool(interpret)) for pair in zip(copies, logits_refs, strict=True)],
            load(table_ref[own_rows, :]),
            Lists(*(ref.at[own_requests] for ref in list_refs)),
            banned_ref.at[pl.program_id(1), own_requests],
            wide_refs,
            scratch,
            variant,
        )
        *scalars, top_ids, top_logprobs = jax.tree.leaves(results)
        packed = block.filled(0)
        for lane, scalar in enumerate(scalars):
            packed = jnp.where(block.lanes() == lane, scalar, packed)
        for ref, tile in zip(result_refs, [packed, top_ids, top_logprobs], strict=True):
            ref[own_rows, :] = tile

    def logits_spec(array: jax.Array) -> pl.BlockSpec:
        def place(index: jax.Array, position: jax.Array, *offset_refs: Any) -> tuple[Any, ...]:
            first = offset_refs[0][0] if offset_refs and array.shape[1] > num_requests else 0
            return jnp.minimum(position, len(array) - 1), first + index, 0

        return pl.BlockSpec((None, ROWS, pl.align_to(vocab_size, LANES)), place, pipeline_mode=buffered)

    def per_row_spec(columns: int) -> pl.BlockSpec:
        return pl.BlockSpec((ROWS * num_positions, columns), lambda index, *_: (index, 0))

    def wide_spec(columns: int) -> pl.BlockSpec:  # by position, as a strided store takes only single tiles
        return pl.BlockSpec(
            (None, ROWS, columns), lambda index, position, *_: (position, index, 0), pipeline_mode=buffered
        )

    def wide_shape(columns: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((num_positions, pl.align_to(num_requests, ROWS), columns), jnp.float32)

    buffered = pl.Buffered(memory.num_buffers)
    per_row_shape = jax.ShapeDtypeStruct((len(table), LANES), jnp.float32)
    outputs, wide = pl.pallas_call(
        run_block,
        out_shape=[[per_row_shape] * 3, jax.tree.map(wide_shape, variant.wide_results)],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(offsets),
            grid=(pl.cdiv(num_requests, ROWS), num_positions),
            in_specs=[
                [logits_spec(array) for array in given],
                per_row_spec(table.shape[1]),
                # These stay in HBM, and only a block that needs them fetches them.
                jax.tree.map(lambda _: pl.BlockSpec(memory_space=pltpu.HBM), in_hbm),
            ],
            out_specs=[[per_row_spec(LANES)] * 3, jax.tree.map(wide_spec, variant.wide_results)],
            scratch_shapes=memory.scratch,
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=memory.num_bytes
        ),
        interpret=interpret,
        name="tpu_spec_draw",
    )(*offsets, arrays, table, in_hbm)
    scalars, top_ids, top_logprobs = (output[:num_rows] for output in outputs)
    results = _unpack(scalars, top_ids, top_logprobs, num_asked=1 + variant.is_block)
    return results, jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, x.shape[2])[:num_rows], wide)


def _padded(array: jax.Array, num_requests: int) -> jax.Array:  # [P, B, n] -> [P, num_requests, n]
    return jnp.pad(array, ((0, 0), (0, num_requests - array.shape[1]), (0, 0)))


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


def _unpack(scalars: jax.Array, top_ids: jax.Array, top_logprobs: jax.Array, num_asked: int) -> Results:
    """Each argument is f32[R, 128]. The first has the other fields of `Results` in its columns."""
    token_ids, passes, *columns = scalars[:, : 2 + 2 * num_asked].T
    ranks = tuple(rank.astype(jnp.int32) for rank in columns[num_asked:])
    logprobs = RowLogprobs(tuple(columns[:num_asked]), ranks, top_ids.astype(jnp.int32), top_logprobs)
    return Results(token_ids.astype(jnp.int32), passes > 0, logprobs)
