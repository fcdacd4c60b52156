"""Reads a paged cache on a GPU with one Triton kernel, which goes only as far as each sequence reaches.

JAX's own kernel for this takes one query for each request, has no window, and is deprecated.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from tpu_spec.models import gpu_linear
from tpu_spec.models.attention import LOWEST_SCORE, PagedAttention, PartialSoftmax, visible_keys
from tpu_spec.models.dflash_attention import ContextAttention
from tpu_spec.models.gpu_rotation import rotate_and_write
from tpu_spec.models.interface import PagedBatch
from tpu_spec.models.linear import Norm
from tpu_spec.triton_kernels import jax_call
from tpu_spec.triton_kernels.launch import Launch

_LOWEST_SCORE = tl.constexpr(LOWEST_SCORE)
_SMALLEST_TILE, _MOST_TILE_ROWS, _MOST_TILE_KEYS = 16, 64, 128
_TILE_BYTES = 16 << 10  # of keys, or of values
# A small batch would leave most of the card idle, so several programs then share each sequence's keys.
_ENOUGH_PROGRAMS, _MOST_SPLITS = 256, 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class GpuAttention(PagedAttention):
    project = staticmethod(gpu_linear.project)

    def attend(
        self,
        heads: jax.Array,
        norms: tuple[Norm, Norm],
        rotation: tuple[jax.Array, jax.Array],
        cache: Any,
        batch: PagedBatch,
        window: int | None,
    ) -> tuple[jax.Array, Any]:
        rows, cache = rotate_and_write(heads, norms, rotation, cache, batch.slot_mapping)
        group = rows.shape[2] // heads.shape[1]
        first_keys, last_keys = visible_keys(batch, group, window)
        ends = jnp.minimum(batch.sequence_lengths[:, None], last_keys + 1)
        result = jax.ShapeDtypeStruct(
            (*heads.shape[:2], self.num_kv_heads, group, self.head_dim), heads.dtype
        )
        return _read(rows, cache, (batch.block_tables, first_keys, ends), result)[1], cache


@dataclasses.dataclass(frozen=True, kw_only=True)
class GpuContextAttention(ContextAttention):
    project = staticmethod(gpu_linear.project)

    def read_context(
        self,
        rows: jax.Array,
        cache: Any,
        block_tables: jax.Array,
        first_keys: jax.Array,
        lengths: jax.Array,
        last_keys: jax.Array | None = None,
    ) -> PartialSoftmax:
        assert last_keys is None
        integers = block_tables, first_keys, jnp.broadcast_to(lengths[:, None], first_keys.shape)
        best, total, mixed = _read(rows.astype(self.dtype), cache, integers, None)[0]
        decay = jnp.exp(best - best.max(axis=0, keepdims=True))
        return PartialSoftmax(best.max(axis=0), (total * decay).sum(axis=0), (mixed * decay).sum(axis=0))


def _read(rows: jax.Array, cache: Any, integers: tuple[jax.Array, ...], result: Any) -> tuple[Any, Any]:
    """Returns the splits' `PartialSoftmax`, or None, and the finished `result` if its shape is given."""
    num_reqs, num_heads, num_rows, head_dim = rows.shape
    tile_rows = _SMALLEST_TILE if num_rows <= _SMALLEST_TILE else _MOST_TILE_ROWS
    num_tiles = triton.cdiv(num_rows, tile_rows)
    num_splits = min(max(_ENOUGH_PROGRAMS // (num_reqs * num_heads * num_tiles), 1), _MOST_SPLITS)
    parts = [jax.ShapeDtypeStruct((num_splits, *rows.shape[:3], x), jnp.float32) for x in (1, 1, head_dim)]
    outputs = None if num_splits == 1 and result else tuple(parts), result
    grid = (num_reqs * num_heads, num_tiles, num_splits)
    inputs = rows, *cache, *(x.astype(jnp.int32) for x in integers)
    return jax_call.run(functools.partial(_launches, grid, tile_rows), inputs, outputs)


def _launches(grid: tuple[int, int, int], tile_rows: int, inputs: Any, outputs: Any) -> list[Launch]:
    (rows, keys, _, block_tables, *_), (parts, result) = inputs, outputs
    num_heads, num_blocks, block_size, head_dim = keys.shape
    padded_dim = max(triton.next_power_of_2(head_dim), _SMALLEST_TILE)
    tile_keys = _TILE_BYTES // (padded_dim * jnp.dtype(keys.dtype).itemsize)
    tile_keys = min(max(tile_keys, _SMALLEST_TILE), _MOST_TILE_KEYS)
    sizes = num_heads, rows.shape[2], result.shape[3] if result else 1
    dims = tl.constexpr(head_dim), tl.constexpr(padded_dim)
    paging = num_blocks, block_tables.shape[1], *map(tl.constexpr, (block_size, tile_rows, tile_keys))
    arguments = *inputs, *(parts or [None] * 3), None if parts else result, *sizes, *dims, *paging
    listed = [Launch(paged_attention, grid, arguments, {"num_warps": 4, "num_stages": 3})]
    if parts and result:
        arguments = *parts, result, *sizes, *dims, grid[2], tl.constexpr(_MOST_SPLITS)
        listed.append(Launch(join_splits, (grid[0], rows.shape[2], 1), arguments, {"num_warps": 1}))
    return listed


@triton.jit
def paged_attention(
    rows: tl.tensor,  # [B, KV heads, rows, D]
    keys: tl.tensor,  # [KV heads, blocks, block size, D]
    values: tl.tensor,
    block_tables: tl.tensor,  # i32[B, P]
    first_keys: tl.tensor,  # i32[B, rows]
    ends: tl.tensor,  # i32[B, rows]: the first position that a row does not see
    bests: tl.tensor,  # f32[splits, B, KV heads, rows]
    totals: tl.tensor,
    mixes: tl.tensor,  # f32[splits, B, KV heads, rows, D]
    result: tl.tensor,  # [B, Q, KV heads, group, D]: a single split writes it, and those three are None
    num_heads: tl.tensor,
    num_rows: tl.tensor,
    group: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    num_blocks: tl.tensor,
    table_width: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """One head's tile of rows, over one split's tiles of keys. The splits take the tiles in turn."""
    pair, split = tl.program_id(0), tl.program_id(2)
    request, head, first_row = pair // num_heads, pair % num_heads, tl.program_id(1) * TILE_ROWS
    row_ids, dims = first_row + tl.arange(0, TILE_ROWS), tl.arange(0, PADDED_DIM)[None, :]
    is_row, is_dim = row_ids < num_rows, dims < HEAD_DIM
    places = pair.to(tl.int64) * num_rows + row_ids
    queries = tl.load(rows + places[:, None] * HEAD_DIM + dims, is_row[:, None] & is_dim, 0.0)
    firsts = tl.load(first_keys + request * num_rows + row_ids, is_row, 0)[:, None]
    own_ends = tl.load(ends + request * num_rows + row_ids, is_row, 0)
    first_tile, end = tl.load(first_keys + request * num_rows + first_row) // TILE_KEYS, tl.max(own_ends)

    best = tl.full([TILE_ROWS], _LOWEST_SCORE, tl.float32)
    total, mixed = tl.zeros([TILE_ROWS], tl.float32), tl.zeros([TILE_ROWS, PADDED_DIM], tl.float32)
    for tile in range(first_tile + split, tl.cdiv(end, TILE_KEYS), tl.num_programs(2)):
        positions = tile * TILE_KEYS + tl.arange(0, TILE_KEYS)
        # Past a sequence's end lies what earlier requests left, and a weight of 0 would not cancel a NaN.
        exists = positions < end
        columns = tl.minimum(positions // BLOCK_SIZE, table_width - 1)
        blocks = head * num_blocks + tl.load(block_tables + request * table_width + columns)
        offsets = (blocks.to(tl.int64) * BLOCK_SIZE + positions % BLOCK_SIZE)[:, None] * HEAD_DIM + dims
        own_keys = tl.load(keys + offsets, exists[:, None] & is_dim, 0.0)
        own_values = tl.load(values + offsets, exists[:, None] & is_dim, 0.0)
        scores = tl.dot(queries, tl.trans(own_keys), input_precision="ieee") * HEAD_DIM**-0.5
        is_visible = (positions[None, :] >= firsts) & (positions[None, :] < own_ends[:, None])
        scores = tl.where(is_visible, scores, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
        best, total = new_best, total * decay + tl.sum(weights, 1)
        weights = weights.to(own_values.dtype)
        mixed = tl.dot(weights, own_values, mixed * decay[:, None], input_precision="ieee")

    if result is None:
        places += split.to(tl.int64) * tl.num_programs(0) * num_rows
        tl.store(bests + places, best, is_row)
        tl.store(totals + places, total, is_row)
        tl.store(mixes + places[:, None] * HEAD_DIM + dims, mixed, is_row[:, None] & is_dim)
    else:
        places = _place_in_result(row_ids, num_heads, num_rows, group)
        mixed /= tl.where(total == 0, 1.0, total)[:, None]
        tl.store(result + places[:, None] * HEAD_DIM + dims, mixed, is_row[:, None] & is_dim)


@triton.jit
def join_splits(
    bests: tl.tensor,
    totals: tl.tensor,
    mixes: tl.tensor,
    result: tl.tensor,
    num_heads: tl.tensor,
    num_rows: tl.tensor,
    group: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    num_splits: tl.tensor,
    PADDED_SPLITS: tl.constexpr,
) -> None:
    """One row of one head."""
    splits, dims, row = tl.arange(0, PADDED_SPLITS), tl.arange(0, PADDED_DIM), tl.program_id(1)
    places, is_split = (splits * tl.num_programs(0) + tl.program_id(0)) * num_rows + row, splits < num_splits
    best, total = tl.load(bests + places, is_split, _LOWEST_SCORE), tl.load(totals + places, is_split, 0.0)
    mixed = tl.load(mixes + places[:, None] * HEAD_DIM + dims, is_split[:, None] & (dims < HEAD_DIM), 0.0)
    decay = tl.exp(best - tl.max(best))
    total = tl.sum(total * decay)
    mixed = tl.sum(mixed * decay[:, None], axis=0) / tl.where(total == 0, 1.0, total)
    place = _place_in_result(row, num_heads, num_rows, group)
    tl.store(result + place * HEAD_DIM + dims, mixed, dims < HEAD_DIM)


@triton.jit
def _place_in_result(
    row: tl.tensor, num_heads: tl.tensor, num_rows: tl.tensor, group: tl.tensor
) -> tl.tensor:
    """Undoes `as_rows`, for the request and the head of this program."""
    request, head = (tl.program_id(0) // num_heads).to(tl.int64), tl.program_id(0) % num_heads
    return request * num_heads * num_rows + (row // group * num_heads + head) * group + row % group
