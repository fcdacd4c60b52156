"""Walks a batch in chunks, so that temporaries stay within a budget."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

PerRow = TypeVar("PerRow")


def map_chunks(process: Callable[[Any, int], PerRow], num_groups: int, size: int, axis: int = 0) -> PerRow:
    """Joins `process(first, size)` over all groups. Along `axis` its arrays have those groups' rows."""
    if size >= num_groups:
        return process(0, num_groups)
    # The last chunk may overlap the one before it.
    firsts = np.minimum(np.arange(0, num_groups, size, dtype=np.int32), num_groups - size)

    def join(chunks: jax.Array) -> jax.Array:
        chunks = jnp.moveaxis(chunks, axis + 1, 1)
        rest = (num_groups - (len(firsts) - 1) * size) * (chunks.shape[1] // size)
        rows = jnp.concatenate([chunks[:-1].reshape(-1, *chunks.shape[2:]), chunks[-1, -rest:]])
        return jnp.moveaxis(rows, 0, axis)

    return jax.tree.map(join, lax.map(lambda first: process(first, size), firsts))


def slice_rows(array: jax.Array, start: Any, size: int) -> jax.Array:
    if size == len(array):
        return array
    return read_part(array, start, lambda whole, start: lax.dynamic_slice_in_dim(whole, start, size, axis=0))


def read_part(array: jax.Array, where: Any, read: Callable[[jax.Array, Any], jax.Array]) -> jax.Array:
    """Returns `read(array, where)`, a slice or a gather, with no copy of the whole array."""
    if array.dtype != jnp.bfloat16:
        return read(array, where)

    def as_integers(array: jax.Array, where: Any) -> jax.Array:
        # A CPU would widen all of the array to float32 first. The barrier keeps the cast beside the read.
        array, where = lax.optimization_barrier((array, where))
        return lax.bitcast_convert_type(read(lax.bitcast_convert_type(array, jnp.uint16), where), array.dtype)

    return lax.platform_dependent(array, where, cpu=as_integers, default=read)
