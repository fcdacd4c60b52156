"""Launches the TPU kernel: eight rows at a time come into VMEM once, and all the selection happens there."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_spec.core.noise import LANES, SPAN
from tpu_spec.pallas_kernels import block, kernel
from tpu_spec.pallas_kernels.adjustments import Lists
from tpu_spec.pallas_kernels.block import ROWS, TILE
from tpu_spec.pallas_kernels.kernel import Results, Variant, Work
from tpu_spec.pallas_kernels.logits import RUN, Logits
from tpu_spec.pallas_kernels.logprobs import RowLogprobs

_SMALLEST_VMEM_BYTES = 16 << 20  # a v4's
_SPARE_VMEM_BYTES = 3 << 19  # for the tables of parameters and results, and the compiler's spills


class Memory(NamedTuple):
    """The kernel's VMEM."""

    scratch: Any
    num_buffers: int  # with two, the next block arrives while this one is drawn from
    num_bytes: int

    @classmethod
    def of(cls, dtypes: list[Any], lists: Lists, variant: Variant) -> "Memory | None":
        """Takes the dtypes of the logits and the draft logits. Gives None if the chip has too little."""
        width = _rounded_up(variant.vocab_size, SPAN)
        lists = jax.eval_shape(functools.partial(_in_whole_tiles, width=width), lists)
        scratch = (
            [pltpu.VMEM((ROWS, width), jnp.float32) for _ in dtypes],
            kernel.Scratch.shapes(width, lists, variant, len(dtypes) > 1),
        )
        arrays = [x for x in jax.tree.leaves(scratch) if getattr(x, "memory_space", None) == pltpu.VMEM]
        fixed = _SPARE_VMEM_BYTES + sum(4 * math.prod(x.shape) for x in arrays)
        block_bytes = (
            ROWS * width * (sum(_readable(dtype).itemsize for dtype in dtypes) + 4 * variant.keeps_logits)
        )
        sizes = (cls(scratch, count, fixed + count * block_bytes) for count in (2, 1))
        return next((memory for memory in sizes if memory.num_bytes <= _vmem_bytes()), None)


def _vmem_bytes() -> int:
    try:
        return pltpu.get_tpu_info().vmem_capacity_bytes
    except ValueError:  # traced on another device, for a TPU that it does not name
        return _SMALLEST_VMEM_BYTES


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
) -> tuple[
    Results, jax.Array | None
]:  # [B * P] each, the top logprobs [B * P, 128]; the kept logits f32[B, V]
    """Logits that hold more requests than `work` are read from `first_request` on."""
    num_positions, num_rows, vocab_size = len(logits), len(work.is_wanted), variant.vocab_size
    num_requests = num_rows // num_positions
    given = [array for array in (logits, draft_logits) if array is not None]
    memory = Memory.of([array.dtype for array in given], lists, variant)
    if memory is None:
        raise ValueError(f"Eight rows of {vocab_size} logits do not fit this chip's VMEM.")
    # XLA tiles an array of fewer rows differently.
    arrays = [_padded(x.astype(_readable(x.dtype)), 1, max(x.shape[1], ROWS)) for x in given]
    in_hbm = (
        _in_whole_tiles(lists, _rounded_up(vocab_size, SPAN)),
        _padded(banned, 1, _rounded_up(num_requests, ROWS)),
    )
    table, load = _pack(work, ROWS * num_positions)
    offsets = [] if first_request is None else [first_request[None] // ROWS]

    def run_block(*refs: Any) -> None:
        logits_refs, table_ref, (list_refs, banned_ref), result_refs, kept_refs, copies, scratch = refs[
            len(offsets) :
        ]
        own_requests = pl.ds(pl.multiple_of(pl.program_id(0) * ROWS, ROWS), ROWS)
        own_rows = pl.ds(pl.program_id(1), ROWS, num_positions) if num_positions > 1 else slice(None)
        results = kernel.draw_block(
            [Logits(*pair, vocab_size, bool(interpret)) for pair in zip(copies, logits_refs, strict=True)],
            load(table_ref[own_rows, :]),
            Lists(*(ref.at[own_requests] for ref in list_refs)),
            banned_ref.at[pl.program_id(1), own_requests],
            kept_refs[0] if kept_refs else None,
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

        return pl.BlockSpec((None, ROWS, _rounded_up(vocab_size, LANES)), place, pipeline_mode=buffered)

    def per_row_spec(columns: int, **options: Any) -> pl.BlockSpec:
        return pl.BlockSpec((ROWS * num_positions, columns), lambda index, *_: (index, 0), **options)

    def per_row_shape(columns: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(table), columns), jnp.float32)

    buffered, kept_widths = (
        pl.Buffered(memory.num_buffers),
        [_rounded_up(vocab_size, RUN)] * variant.keeps_logits,
    )
    outputs, kept = pl.pallas_call(
        run_block,
        out_shape=[[per_row_shape(LANES)] * 3, [per_row_shape(x) for x in kept_widths]],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(offsets),
            grid=(pl.cdiv(num_requests, ROWS), num_positions),
            in_specs=[
                [logits_spec(array) for array in given],
                per_row_spec(table.shape[1]),
                # These stay in HBM, and only a block that needs them fetches them.
                jax.tree.map(lambda _: pl.BlockSpec(memory_space=pltpu.HBM), in_hbm),
            ],
            out_specs=[
                [per_row_spec(LANES)] * 3,
                [per_row_spec(x, pipeline_mode=buffered) for x in kept_widths],
            ],
            scratch_shapes=memory.scratch,
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=memory.num_bytes
        ),
        interpret=interpret,
        name="tpu_spec_draw",
    )(*offsets, arrays, table, in_hbm)
    scalars, top_ids, top_logprobs = (output[:num_rows] for output in outputs)
    token_ids, passes, *per_token = scalars[:, : 4 + 2 * variant.is_block].T
    sampled, rank = per_token[: len(per_token) // 2], per_token[len(per_token) // 2 :]
    logprobs = RowLogprobs(
        tuple(sampled), tuple(x.astype(jnp.int32) for x in rank), top_ids.astype(jnp.int32), top_logprobs
    )
    return Results(token_ids.astype(jnp.int32), passes > 0, logprobs), kept[0][
        :num_rows, :vocab_size
    ] if kept else None


def _rounded_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _readable(dtype: Any) -> Any:
    return jnp.dtype(jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32)  # a TPU has no float16 vectors


def _padded(array: jax.Array, axis: int, size: int) -> jax.Array:
    return jnp.pad(array, [(0, size - array.shape[axis] if i == axis else 0) for i in range(array.ndim)])


def _in_whole_tiles(lists: Lists, width: int) -> Lists:
    """The prompt's bits then cover the row too."""
    lists = lists._replace(in_prompt=_padded(lists.in_prompt, 1, max(lists.in_prompt.shape[1], width // 32)))
    return Lists(
        *(jnp.pad(x, [(0, -size % tile) for size, tile in zip(x.shape, TILE, strict=True)]) for x in lists)
    )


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
