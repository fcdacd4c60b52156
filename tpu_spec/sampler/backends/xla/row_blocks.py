"""Runs a row-wise function on blocks of one fixed size.

XLA picks a sum's order by the array's shape. With the shape fixed, a row's result cannot depend on how many
other rows there are, and the temporaries stay small.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.sampler.backends.chunks import slice_rows

_CPU_BLOCK_LOGITS = 1 << 15
_ACCELERATOR_BLOCK_LOGITS = 1 << 21
_MAX_BLOCK_ROWS = 64


def map_row_blocks(fn: Callable[..., jax.Array], logits: jax.Array, *per_row: Any) -> jax.Array:
    """Returns `fn(logits, *per_row)`, which has one entry per row. It gets `per_row` as columns, [R, 1]."""

    def with_block(num_logits: int, min_rows: int) -> Callable[..., jax.Array]:
        block = min(max(num_logits // logits.shape[1] // min_rows, 1) * min_rows, _MAX_BLOCK_ROWS)
        return lambda *operands: _map(fn, block, operands)

    return lax.platform_dependent(
        logits,
        *jax.tree.map(lambda x: x[:, None], per_row),
        cpu=with_block(_CPU_BLOCK_LOGITS, min_rows=1),
        default=with_block(_ACCELERATOR_BLOCK_LOGITS, min_rows=8),
    )


def row_sums(values: jax.Array) -> jax.Array:  # f32[R, V] -> f32[R]
    return map_row_blocks(lambda block: block.sum(axis=1), values)


def _map(fn: Callable[..., jax.Array], block: int, operands: tuple[Any, ...]) -> jax.Array:
    num_rows = len(operands[0])
    if num_rows <= block:
        padded = jax.tree.map(lambda x: x[jnp.minimum(jnp.arange(block), num_rows - 1)], operands)
        return fn(*lax.optimization_barrier(padded))[:num_rows]

    def run(index: Any) -> jax.Array:
        # Slices clamp, so the last block overlaps the one before it.
        return fn(*jax.tree.map(lambda x: slice_rows(x, index * block, block), operands))

    shape = jax.eval_shape(run, 0)
    return lax.fori_loop(
        0,
        -(-num_rows // block),
        lambda index, out: lax.dynamic_update_slice_in_dim(out, run(index), index * block, axis=0),
        jnp.zeros((num_rows, *shape.shape[1:]), shape.dtype),
    )
