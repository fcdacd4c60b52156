"""`linear.project` as one Triton kernel, for a small layer, whose time under XLA goes to its launches."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from tpu_spec.models import linear as xla
from tpu_spec.models.linear import NO_NORM, Linear, Norm
from tpu_spec.triton_kernels import jax_call
from tpu_spec.triton_kernels.launch import Launch

# Past these, XLA's tuned products are quicker by more than the launches that they add.
_MOST_WEIGHTS, _MOST_ROWS = 4 << 20, 1024


class Tile(NamedTuple):
    rows: int
    columns: int
    parts: int  # warps that each take their own share of the inputs
    step: int  # the inputs of one part in one iteration
    num_warps: int
    num_stages: int


def project(
    linear: Linear,
    x: jax.Array,
    *,
    norm: Norm = NO_NORM,
    is_gated: bool = False,
    residual: jax.Array | None = None,
    sum_over: Any = None,
) -> jax.Array:
    is_small = linear.weight.size <= _MOST_WEIGHTS and math.prod(x.shape[:-1]) <= _MOST_ROWS
    # The norm's scale comes after the product, for which float16 has too little range.
    if is_small and sum_over is None and x.dtype == linear.weight.dtype == jnp.bfloat16:
        return in_one_launch(linear, x, norm, is_gated, residual)
    return xla.project(linear, x, norm=norm, is_gated=is_gated, residual=residual, sum_over=sum_over)


def in_one_launch(
    linear: Linear, x: jax.Array, norm: Norm, is_gated: bool, residual: jax.Array | None
) -> Any:
    result = jax.ShapeDtypeStruct((*x.shape[:-1], linear.weight.shape[1] // (1 + is_gated)), x.dtype)
    inputs = x, *linear, norm.weight, residual
    return jax_call.run(functools.partial(_launches, is_gated, norm.eps), inputs, result)


def _tile(num_rows: int, depth: int, width: int) -> Tile:
    if num_rows <= 64:
        return Tile(16, 16, 4, 64, 4, 4)
    return Tile(64, 32, 1, 64, 4, 6)


def _launches(is_gated: bool, eps: float, inputs: Any, result: Any) -> list[Launch]:
    num_rows, depth, width = math.prod(result.shape[:-1]), inputs[0].shape[-1], result.shape[-1]
    tile = _tile(num_rows, depth, width)
    grid = triton.cdiv(width, tile.columns), triton.cdiv(num_rows, tile.rows), 1
    arguments = *inputs, result, num_rows, *map(tl.constexpr, (depth, width, is_gated, eps, *tile[:4]))
    return [
        Launch(fused_linear, grid, arguments, {"num_warps": tile.num_warps, "num_stages": tile.num_stages})
    ]


@triton.jit
def fused_linear(
    x: tl.tensor,  # [rows, DEPTH]
    weight: tl.tensor,  # [DEPTH, WIDTH], or if gated [DEPTH, 2 x WIDTH]
    bias: tl.tensor,  # this and the next two may be None
    norm: tl.tensor,  # [DEPTH]
    residual: tl.tensor,
    result: tl.tensor,  # [rows, WIDTH]
    num_rows: tl.tensor,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_GATED: tl.constexpr,
    EPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PARTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_row, is_column, places = rows < num_rows, columns < WIDTH, rows * WIDTH + columns
    if residual is not None:
        before = tl.load(residual + places, is_row & is_column)
    parts, y, squares = 0, tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, STEP], tl.float32)
    if PARTS > 1:
        parts = tl.arange(0, PARTS)[:, None, None] * STEP
        y, squares = tl.zeros([PARTS, ROWS, COLUMNS], tl.float32), tl.zeros([PARTS, ROWS, STEP], tl.float32)
    up = y
    for start in range(0, DEPTH, PARTS * STEP):
        across, down = (
            start + parts + tl.arange(0, STEP)[None, :],
            start + parts + tl.arange(0, STEP)[:, None],
        )
        inputs = tl.load(x + rows * DEPTH + across, is_row & (across < DEPTH), 0.0)
        if norm is not None:
            squares += inputs.to(tl.float32) * inputs.to(tl.float32)
            inputs *= tl.load(norm + across, across < DEPTH, 0.0)
        weights, is_weight = weight + down * (WIDTH * (1 + IS_GATED)) + columns, (down < DEPTH) & is_column
        y = tl.dot(inputs, tl.load(weights, is_weight, 0.0), y, input_precision="ieee")
        if IS_GATED:
            up = tl.dot(inputs, tl.load(weights + WIDTH, is_weight, 0.0), up, input_precision="ieee")

    if PARTS > 1:
        y, up = tl.sum(y, axis=0), tl.sum(up, axis=0)
    if norm is not None:
        total = tl.sum(tl.sum(squares, axis=2), axis=0) if PARTS > 1 else tl.sum(squares, axis=1)
        scale = tl.rsqrt(total / DEPTH + EPS)[:, None]
        y, up = y * scale, up * scale
    if bias is not None:
        y += tl.load(bias + columns, is_column)
    if IS_GATED:
        if bias is not None:
            up += tl.load(bias + WIDTH + columns, is_column)
        y *= tl.sigmoid(y) * up
    if residual is not None:
        y += before
    tl.store(result + places, y, is_row & is_column)
