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

from tpu_spec.models.attention import LOWEST_SCORE, PagedAttention, PartialSoftmax
from tpu_spec.models.dflash_attention import ContextAttention
from tpu_spec.triton_kernels import jax_call
from tpu_spec.triton_kernels.launch import Launch

_LOWEST_SCORE = tl.constexpr(LOWEST_SCORE)
_SMALLEST_TILE, _MOST_TILE_ROWS, _MOST_TILE_KEYS = 16, 64, 128
_TILE_BYTES = 16 << 10  # of keys, or of values
# A small batch would leave most of the card idle, so several programs then share each sequence's keys.
_ENOUGH_PROGRAMS, _MOST_SPLITS = 256, 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class GpuAttention(PagedAttention):
    def read_context(
        self,
        rows: jax.Array,
        cache: Any,
        block_tables: jax.Array,
        first_keys: jax.Array,
        lengths: jax.Array,
        last_keys: jax.Array | None = None,
    ) -> PartialSoftmax:
        num_reqs, num_heads, num_rows, _ = rows.shape
        tile_rows = _SMALLEST_TILE if num_rows <= _SMALLEST_TILE else _MOST_TILE_ROWS
        num_tiles = triton.cdiv(num_rows, tile_rows)
        num_splits = min(max(_ENOUGH_PROGRAMS // (num_reqs * num_heads * num_tiles), 1), _MOST_SPLITS)
        ends = lengths[:, None] if last_keys is None else jnp.minimum(lengths[:, None], last_keys + 1)
        integers = block_tables, first_keys, jnp.broadcast_to(ends, first_keys.shape)
        inputs = rows.astype(self.dtype), *cache, *(x.astype(jnp.int32) for x in integers)
        shapes: Any = [
            jax.ShapeDtypeStruct((num_splits, *rows.shape[:3], width), jnp.float32)
            for width in (1, 1, self.head_dim)
        ]
        grid = (num_reqs * num_heads, num_tiles, num_splits)
        best, total, mixed = jax_call.run(functools.partial(_launches, grid, tile_rows), inputs, shapes)
        decay = jnp.exp(best - best.max(axis=0, keepdims=True))
        return PartialSoftmax(best.max(axis=0), (total * decay).sum(axis=0), (mixed * decay).sum(axis=0))


@dataclasses.dataclass(frozen=True, kw_only=True)
class GpuContextAttention(GpuAttention, ContextAttention):
    pass


def _launches(grid: tuple[int, int, int], tile_rows: int, inputs: Any, outputs: Any) -> list[Launch]:
    rows, keys, _, block_tables, *_ = inputs
    num_heads, num_blocks, block_size, head_dim = keys.shape
    padded_dim = max(triton.next_power_of_2(head_dim), _SMALLEST_TILE)
    tile_keys = _TILE_BYTES // (padded_dim * jnp.dtype(keys.dtype).itemsize)
    tile_keys = min(max(tile_keys, _SMALLEST_TILE), _MOST_TILE_KEYS)
    sizes = num_heads, rows.shape[2], num_blocks, block_tables.shape[1]
    constants = map(tl.constexpr, (block_size, head_dim, padded_dim, tile_rows, tile_keys))
    arguments = *inputs, *outputs, *sizes, *constants
    return [Launch(paged_attention, grid, arguments, {"num_warps": 4, "num_stages": 3})]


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
    num_heads: tl.tensor,
    num_rows: tl.tensor,
    num_blocks: tl.tensor,
    table_width: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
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

    places += split.to(tl.int64) * tl.num_programs(0) * num_rows
    tl.store(bests + places, best, is_row)
    tl.store(totals + places, total, is_row)
    tl.store(mixes + places[:, None] * HEAD_DIM + dims, mixed, is_row[:, None] & is_dim)
