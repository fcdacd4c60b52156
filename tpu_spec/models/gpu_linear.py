"""`linear.project` as one Triton kernel, for a small layer, whose time under XLA goes to its launches."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from tpu_spec.models import linear as xla
from tpu_spec.models.linear import Linear
from tpu_spec.triton_kernels import jax_call
from tpu_spec.triton_kernels.launch import Launch

# Past these, XLA's tuned products are quicker by more than the launches that they add.
_MOST_WEIGHTS, _MOST_ROWS = 4 << 20, 1024
_TILE_ROWS, _MULTIPROCESSORS = 64, 132


def project(
    linear: Linear,
    x: jax.Array,
    *,
    is_gated: bool = False,
    residual: jax.Array | None = None,
    sum_over: Any = None,
) -> jax.Array:
    is_small = linear.weight.size <= _MOST_WEIGHTS and math.prod(x.shape[:-1]) <= _MOST_ROWS
    if is_small and sum_over is None and x.dtype == linear.weight.dtype != jnp.float32:
        return in_one_launch(linear, x, is_gated, residual)
    return xla.project(linear, x, is_gated=is_gated, residual=residual, sum_over=sum_over)


def in_one_launch(linear: Linear, x: jax.Array, is_gated: bool, residual: jax.Array | None) -> Any:
    result = jax.ShapeDtypeStruct((*x.shape[:-1], linear.weight.shape[1] // (1 + is_gated)), x.dtype)
    return jax_call.run(functools.partial(_launches, is_gated), (x, *linear, residual), result)


def _launches(is_gated: bool, inputs: Any, result: Any) -> list[Launch]:
    """A program's loads bound it, so it takes the fewest columns that leave it a multiprocessor."""
    num_rows, depth, width = math.prod(result.shape[:-1]), inputs[0].shape[-1], result.shape[-1]
    num_tiles = triton.cdiv(num_rows, _TILE_ROWS)
    columns = next((x for x in (16, 32) if num_tiles * triton.cdiv(width, x) <= _MULTIPROCESSORS), 64)
    step = 64 if depth % 128 or columns == 64 else 128
    arguments = (
        *inputs,
        result,
        num_rows,
        *map(tl.constexpr, (depth, width, is_gated, _TILE_ROWS, columns, step)),
    )
    options = {"num_warps": 4, "num_stages": 6 if columns * step < 4096 else 4}
    return [Launch(fused_linear, (triton.cdiv(width, columns), num_tiles, 1), arguments, options)]


@triton.jit
def fused_linear(
    x: tl.tensor,  # [rows, DEPTH]
    weight: tl.tensor,  # [DEPTH, WIDTH], or if gated [DEPTH, 2 x WIDTH]
    bias: tl.tensor,  # this and the next may be None
    residual: tl.tensor,
    result: tl.tensor,  # [rows, WIDTH]
    num_rows: tl.tensor,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_row, is_column, places = rows < num_rows, columns < WIDTH, rows * WIDTH + columns
    if residual is not None:
        before = tl.load(residual + places, is_row & is_column)
    across, down = tl.arange(0, STEP)[None, :], tl.arange(0, STEP)[:, None]
    stride: tl.constexpr = WIDTH * (1 + IS_GATED)
    inputs, weights = x + (rows * DEPTH + across), weight + (down * stride + columns)
    y, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, DEPTH, STEP):
        left = DEPTH - start if DEPTH % STEP else STEP
        own, is_weight = tl.load(inputs + start, is_row & (across < left), 0.0), (down < left) & is_column
        y = tl.dot(own, tl.load(weights + start * stride, is_weight, 0.0), y, input_precision="ieee")
        if IS_GATED:
            up = tl.dot(
                own, tl.load(weights + (start * stride + WIDTH), is_weight, 0.0), up, input_precision="ieee"
            )

    if bias is not None:
        y += tl.load(bias + columns, is_column)
    if IS_GATED:
        if bias is not None:
            up += tl.load(bias + WIDTH + columns, is_column)
        y *= tl.sigmoid(y) * up
    if residual is not None:
        y += before
    tl.store(result + places, y, is_row & is_column)
