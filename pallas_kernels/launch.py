"""Launches the TPU's kernels. Their grid is (eight requests, position), and each row crosses from HBM once."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_spec.metadata.layout import FIRST_STOP_COLUMN, NUM_FLOAT_COLUMNS, Settings, Tables
from tpu_spec.noise import LANES, SPAN
from tpu_spec.pallas_kernels import one_chip, sharded, tiles, whole_row
from tpu_spec.pallas_kernels.logits import Logits
from tpu_spec.pallas_kernels.requests import Plan, Requests, Scratch, Work
from tpu_spec.pallas_kernels.selection import Results
from tpu_spec.pallas_kernels.tiles import ROWS, TILE, Loop

_SMALLEST_VMEM_BYTES = 16 << 20  # a v4's
_LARGEST_VMEM_BYTES = 128 << 20
_SPARE_VMEM_BYTES = 2 << 20
_NUM_SCALAR_RESULTS = len(Results._fields) - 2


class Operands(NamedTuple):
    """P positions of B requests. Rows are numbered request by request."""

    work: Work  # [B * P] each
    packed: jax.Array  # i32[B * P, columns]: the settings and stop tokens
    tables: Tables | None  # [B, any] each; None if no row has masks, bias or penalties
    logits: list[jax.Array]  # [P, B, >=V], and the drafter's [P - 1, B, >=V]; none for `select`
    grammar_bitmask: jax.Array | None = None  # i32[P, B, spans * 128]
    # Multiples of 8: where these requests start in logits that hold more of them, and in the tables.
    first_group: jax.Array | int = 0
    first_request: jax.Array | int = 0


def padded_width(num_columns: int) -> int:
    return pl.cdiv(num_columns, SPAN) * SPAN


def fits_vmem(num_columns: int, dtypes: list[Any]) -> bool:
    """Says whether eight rows of each dtype, and the copy that a kernel works on, fit the chip."""
    return _vmem_bytes(num_columns, dtypes, num_buffers=1) <= (_known_vmem_bytes() or _LARGEST_VMEM_BYTES)


def draw(operands: Operands, plan: Plan, interpret: bool) -> Results:
    return _results(_launch("draw", one_chip.draw, operands, len(operands.logits[0]), plan, interpret))


def adjust(operands: Operands, plan: Plan, interpret: bool) -> jax.Array:  # f32[B, columns]
    return _launch("adjust", one_chip.adjust, operands, 1, plan, interpret)


def summarise(operands: Operands, plan: Plan, interpret: bool) -> jax.Array:  # 32-bit [tiles, B * P, 128]
    return _launch("summarise", sharded.summarise, operands, len(operands.logits[0]), plan, interpret)


def select(
    summaries: jax.Array,  # [shards, tiles, B * P, 128]
    operands: Operands,
    num_positions: int,
    plan: Plan,
    interpret: bool,
) -> Results:
    return _results(_launch("select", sharded.select, operands, num_positions, plan, interpret, summaries))


def slice_by_dma(array: jax.Array, first: jax.Array, size: int, interpret: Any) -> jax.Array:
    """For logits that are stored by request. XLA would move the slice through vector registers, and fill only a quarter of each."""

    def copy(first_ref: Any, array_ref: Any, slice_ref: Any) -> None:
        pltpu.sync_copy(array_ref.at[pl.ds(first_ref[0], size)], slice_ref)

    return pl.pallas_call(
        copy,
        out_shape=jax.ShapeDtypeStruct((size, *array.shape[1:]), array.dtype),
        in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec(memory_space=pl.ANY)],
        out_specs=pl.BlockSpec(memory_space=pl.ANY),
        interpret=interpret,
        name="tpu_spec_slice",
    )(first[None], array)


@dataclasses.dataclass(frozen=True)
class _Summaries:
    ref: Any
    own_rows: Any

    @property
    def num_shards(self) -> int:
        return self.ref.shape[0]

    @property
    def num_tiles(self) -> int:
        return self.ref.shape[1]

    def __getitem__(self, place: tuple[Any, int]) -> jax.Array:
        return self.ref[(*place, self.own_rows, slice(None))]


@functools.partial(jax.jit, static_argnames=("name", "kernel", "num_positions", "plan", "interpret"))
def _launch(
    name: str,
    kernel: Callable[..., Any],
    operands: Operands,
    num_positions: int,
    plan: Plan,
    interpret: bool,
    summaries: jax.Array | None = None,
) -> jax.Array:
    num_rows, step_rows, loop = len(operands.packed), ROWS * num_positions, Loop(interpret)
    num_requests, width = num_rows // num_positions, padded_width(plan.num_columns)
    arrays = [_readable(array) for array in operands.logits]
    in_hbm = tables, _ = jax.tree.map(_in_whole_tiles, (operands.tables, operands.grammar_bitmask))
    table, load = _pack(operands.work, operands.packed, step_rows)
    offsets = jnp.array([operands.first_group, operands.first_request], jnp.int32)
    if summaries is not None:
        summaries = jnp.pad(summaries, ((0, 0), (0, 0), (0, -num_rows % step_rows), (0, 0)))

    def run_step(offsets_ref: Any, *refs: Any) -> None:
        logits_refs, summaries_ref, table_ref, hbm_refs, out_ref, scratch, fetched = refs
        own_rows = pl.ds(pl.program_id(1), ROWS, num_positions) if num_positions > 1 else slice(None)

        def own_requests(ref: Any) -> Any:
            first = pl.program_id(0) * ROWS + (offsets_ref[1] if ref.ndim == 2 else 0)
            return ref.at[(*[pl.program_id(1)] * (ref.ndim - 2), pl.ds(pl.multiple_of(first, ROWS), ROWS))]

        tables_in_hbm, grammar = jax.tree.map(own_requests, hbm_refs)
        work, settings, stops = load([table_ref[index, own_rows, :] for index in range(len(table))])
        requests = Requests(work, settings, stops, fetched[0], tables_in_hbm, fetched[1], grammar, loop)
        if summaries_ref is None:
            given: Any = [
                Logits(ref, plan.num_columns, plan.num_bits, loop, work.num_tokens) for ref in logits_refs
            ]
            scratch = scratch._replace(row=Logits(scratch.row, width, plan.num_bits, loop))
        else:
            given = _Summaries(summaries_ref, own_rows)
        answer = kernel(given, requests, scratch, plan)
        if isinstance(answer, Logits):
            out_ref[...] = answer.ref[:, : out_ref.shape[1]]
            return
        if isinstance(answer, Results):
            answer = [tiles.in_lanes(list(answer[:_NUM_SCALAR_RESULTS])), *answer[-2], *answer[-1]]
        for index, tile in enumerate(answer):
            out_ref[index, own_rows, :] = tile

    def logits_spec(array: jax.Array, given: jax.Array) -> pl.BlockSpec:
        def place(index: jax.Array, position: jax.Array, offsets_ref: Any) -> tuple[Any, ...]:
            first = lax.div(offsets_ref[0], ROWS) if given.shape[1] > num_requests else 0
            return jnp.minimum(position, len(array) - 1), first + index, 0

        return pl.BlockSpec((None, ROWS, whole_tiles), place, pipeline_mode=pl.Buffered(num_buffers))

    def per_row_spec(*leading: int) -> pl.BlockSpec:
        return pl.BlockSpec((*leading, step_rows, LANES), lambda index, *_: (*[0] * len(leading), index, 0))

    whole_tiles, dtypes = pl.cdiv(plan.num_columns, LANES) * LANES, [array.dtype for array in arrays]
    if name == "adjust":
        out_shape, dtypes = (num_rows, plan.num_columns), [*dtypes, jnp.float32]
        out_spec = pl.BlockSpec((ROWS, whole_tiles), lambda index, *_: (index, 0))
    else:
        num_tiles = 1 + 2 * plan.num_logprob_tiles
        if name == "summarise":
            num_tiles = sharded.num_summary_tiles(plan, has_drafter=len(arrays) > 1)
        out_shape, out_spec = (num_tiles, table.shape[1], LANES), per_row_spec(num_tiles)
    fits_twice = _vmem_bytes(plan.num_columns, dtypes, 2) <= (_known_vmem_bytes() or _SMALLEST_VMEM_BYTES)
    num_buffers = 2 if fits_twice else 1
    other_bytes = sum(ROWS * x.shape[1] * 4 for x in tables or ())
    if summaries is not None:
        other_bytes += 2 * summaries.nbytes // summaries.shape[2] * step_rows
    scratch = Scratch(pltpu.VMEM(TILE, jnp.float32))
    if arrays:
        scratch = scratch._replace(
            row=pltpu.VMEM((ROWS, width), jnp.float32),
            groups=whole_row.Scratch.shapes(width),
            words=pltpu.VMEM((ROWS, width // 32), jnp.int32),
        )
    fetched = (
        jax.tree.map(lambda x: pltpu.VMEM((ROWS, x.shape[1]), x.dtype), tables),
        jax.tree.map(lambda _: pltpu.SemaphoreType.DMA, tables),
    )
    output = pl.pallas_call(
        run_step,
        out_shape=jax.ShapeDtypeStruct(out_shape, jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(pl.cdiv(num_requests, ROWS), num_positions),
            in_specs=[
                list(map(logits_spec, arrays, operands.logits)),
                None if summaries is None else per_row_spec(*summaries.shape[:2]),
                per_row_spec(len(table)),
                # These stay in HBM, and only a step that needs them fetches them.
                jax.tree.map(lambda _: pl.BlockSpec(memory_space=pltpu.HBM), in_hbm),
            ],
            out_specs=out_spec,
            scratch_shapes=[scratch, fetched],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"),
            vmem_limit_bytes=_vmem_bytes(plan.num_columns, dtypes, num_buffers) + other_bytes,
        ),
        interpret=interpret,
        name=f"tpu_spec_{name}",
    )(offsets, arrays, summaries, table, in_hbm)
    return output if name == "adjust" else output[:, :num_rows]


def _results(output: jax.Array) -> Results:  # f32[tiles, R, 128]
    top_ids, top_logprobs = (jnp.concatenate(list(part), axis=1) for part in jnp.split(output[1:], 2))
    return Results._make([*output[0, :, :_NUM_SCALAR_RESULTS].T, top_ids, top_logprobs])


def _vmem_bytes(num_columns: int, dtypes: list[Any], num_buffers: int) -> int:
    given = sum(2 if dtype == jnp.bfloat16 else 4 for dtype in dtypes)
    # The copy takes four bytes a column, and the groups' and the bitmasks' scratch under one more.
    return int(ROWS * padded_width(num_columns) * (num_buffers * given + 4.375)) + _SPARE_VMEM_BYTES


def _known_vmem_bytes() -> int | None:
    """Returns None unless a TPU is here, or has been named as the one to compile for."""
    return pltpu.get_tpu_info().vmem_capacity_bytes if pltpu.is_tpu_device() else None


def _in_whole_tiles(array: jax.Array) -> jax.Array:
    padding = [(0, -size % multiple) for size, multiple in zip(array.shape[-2:], TILE, strict=True)]
    return jnp.pad(array, [(0, 0)] * (array.ndim - 2) + padding)


def _readable(logits: jax.Array) -> jax.Array:  # [P, B, >=V]
    if logits.dtype not in (jnp.bfloat16, jnp.float32):
        logits = logits.astype(jnp.float32)  # a TPU has no float16 vectors
    # XLA tiles an array of fewer rows differently.
    return jnp.pad(logits, ((0, 0), (0, max(ROWS - logits.shape[1], 0)), (0, 0)))


def _pack(work: Work, packed: jax.Array, step_rows: int) -> tuple[jax.Array, Callable[..., Any]]:
    """Returns the rows' bits as one i32[n, R, 128] table, and how to turn eight of its rows into tiles.

    The stop tokens come first, so that a kernel's walk over them ends soon.
    """
    work = work._replace(params=work.params._replace(top_k=work.params.top_k.astype(jnp.float32)))
    columns, structure = jax.tree.flatten(work)
    num_stops = packed.shape[1] - FIRST_STOP_COLUMN
    dtypes = [jnp.float32] * NUM_FLOAT_COLUMNS + [jnp.int32] * (FIRST_STOP_COLUMN - NUM_FLOAT_COLUMNS)
    dtypes += [column.dtype for column in columns]

    def load(parts: list[jax.Array]) -> tuple[Work, Settings, list[jax.Array]]:
        places = (divmod(num_stops + index, LANES) for index in range(len(dtypes)))
        words = (tiles.lane(parts[part], lane) for part, lane in places)
        fields = list(map(lax.bitcast_convert_type, words, dtypes))
        stops = [
            jnp.where(tiles.lanes() < num_stops - first, parts[first // LANES], -1)
            for first in range(0, num_stops, LANES)
        ]
        return (
            structure.unflatten(fields[FIRST_STOP_COLUMN:]),
            Settings._make(fields[:FIRST_STOP_COLUMN]),
            stops,
        )

    own = jnp.stack([lax.bitcast_convert_type(column, jnp.int32) for column in columns], axis=1)
    table = jnp.concatenate([packed[:, FIRST_STOP_COLUMN:], packed[:, :FIRST_STOP_COLUMN], own], axis=1)
    table = jnp.pad(table, ((0, -len(table) % step_rows), (0, -table.shape[1] % LANES)))
    return jnp.stack(jnp.split(table, table.shape[1] // LANES, axis=1)), load
