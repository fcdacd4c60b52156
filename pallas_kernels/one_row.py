"""Works on one row of a block at a time, spread over all eight sublanes.

A search makes many passes, and mostly only one row of the eight needs it. Spread out, each pass
is eight times shorter.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_spec.core.noise import LANES
from tpu_spec.pallas_kernels import block
from tpu_spec.pallas_kernels.block import ROWS, TILE, Tiles
from tpu_spec.pallas_kernels.logits import RUN, Logits, columns_of

RowSum = Callable[[Callable[[jax.Array], jax.Array]], jax.Array]  # takes a term of the logits


def scratch_shape(width: int) -> Any:
    return pltpu.VMEM((ROWS, pl.cdiv(width // ROWS, RUN) * RUN), jnp.float32)


def map_rows(
    compute: Callable[[RowSum, Tiles], jax.Array],
    row: Logits,
    scratch_ref: Any,
    per_row: Tiles,  # f32 tiles
    is_wanted: jax.Array,
) -> jax.Array:
    """Returns `compute(sum, its values of per_row)` for each wanted row, and -inf for the others."""
    num_runs = row.width // RUN
    spread = dataclasses.replace(row, ref=scratch_ref, vocab_size=num_runs * LANES)
    if (end := num_runs * LANES) < spread.width:
        scratch_ref[:, end:] = jnp.full((ROWS, spread.width - end), -jnp.inf, jnp.float32)

    def whole_sum(term: Callable[[jax.Array], jax.Array]) -> jax.Array:
        return _across_sublanes(jnp.sum, spread.sum(lambda _, run: term(run), unroll=32))

    def visit(index: jax.Array, results: jax.Array) -> jax.Array:
        is_own = block.sublanes() == index

        def spread_run(run: jax.Array, _: None) -> None:
            own_run = row.ref[pl.ds(index, 1), columns_of(run, RUN)]
            scratch_ref[:, columns_of(run, LANES)] = own_run.reshape(TILE)

        def computed() -> jax.Array:
            row.loop(num_runs, spread_run, None, unroll=8)
            own = jax.tree.map(lambda x: _across_sublanes(jnp.max, jnp.where(is_own, x, -jnp.inf)), per_row)
            return jnp.where(is_own, compute(whole_sum, own), results)

        return block.if_any(is_wanted & is_own, computed, results)

    return lax.fori_loop(0, ROWS, visit, block.filled(-jnp.inf))


def _across_sublanes(reduce: Callable[..., jax.Array], tile: jax.Array) -> jax.Array:
    return jnp.broadcast_to(reduce(tile, axis=0, keepdims=True), TILE)
