"""Reads rows of logits a few at a time, so that temporaries stay within a budget."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata

# The most copies of a row, in float32, that the compilers keep alive at once. The tests check the bound.
_LIVE_COPIES = 8

PerRow = TypeVar("PerRow")


def rows_per_chunk(
    max_chunk_bytes: int, width: int, meta: TPUSupportedSamplingMetadata, multiple: int
) -> int:
    """Returns how many rows of `width` logits fit the budget, and at least `multiple`."""
    metadata_words = sum(leaf.shape[1] for leaf in jax.tree.leaves(meta))
    row_bytes = 4 * (_LIVE_COPIES * width + 4 * metadata_words)
    return max(max_chunk_bytes // (row_bytes * multiple), 1) * multiple


def map_chunks(
    process: Callable[[Any, int], PerRow],
    others: PerRow,  # a pytree of [R, ...]
    is_needed: jax.Array,  # bool[R]
    size: int,
    multiple: int,  # of which R, `size` and every start are multiples
) -> PerRow:
    """Returns `others`, with the needed rows from `process(start, size)`. Chunks with none are skipped."""
    num_rows = len(is_needed)

    def merge(is_taken: jax.Array, chunk: jax.Array, rest: jax.Array) -> jax.Array:
        return jnp.where(is_taken.reshape(-1, *[1] * (chunk.ndim - 1)), chunk, rest)

    def first_needed(end: Any) -> jax.Array:
        row_ids = jnp.arange(num_rows)
        return jnp.where(is_needed & (row_ids >= end), row_ids, num_rows).min()

    def process_next(state: tuple[jax.Array, PerRow]) -> tuple[jax.Array, PerRow]:
        start = jnp.minimum(state[0] // multiple * multiple, num_rows - size)

        def store(result: jax.Array, chunk: jax.Array) -> jax.Array:
            merged = merge(slice_rows(is_needed, start, size), chunk, slice_rows(result, start, size))
            return lax.dynamic_update_slice_in_dim(result, merged, start, axis=0)

        return first_needed(start + size), jax.tree.map(store, state[1], process(start, size))

    def process_all() -> PerRow:
        if num_rows <= size:
            return jax.tree.map(functools.partial(merge, is_needed), process(0, num_rows), others)
        return lax.while_loop(lambda state: state[0] < num_rows, process_next, (first_needed(0), others))[1]

    return lax.cond(is_needed.any(), process_all, lambda: others)


def is_stored_by_request(array: jax.Array) -> bool:  # [requests, positions, V]
    """These numbers of positions fill a TPU's tiles. With any other it puts the positions outermost."""
    return array.shape[1] in (2, 4) or array.shape[1] % 8 == 0


def flat_rows(array: jax.Array, start: Any, size: int) -> jax.Array:  # [R, n] or [B, K + 1, n] -> [size, n]
    """Slices before it flattens, because on a TPU flattening copies the array."""
    rows_per_entry = array.shape[1] if array.ndim == 3 else 1
    entries = slice_rows(array, start // rows_per_entry, size // rows_per_entry)
    if array.ndim == 3 and len(entries) == 1 and len(array) >= 8 and not is_stored_by_request(array):
        # Flattening one request would be free in another layout, and XLA would copy the whole array to it.
        by_position = functools.partial(with_layout_constraint, layouts=Layout(major_to_minor=(1, 0, 2)))
        entries = lax.platform_dependent(entries, tpu=by_position, default=lambda x: x)
    return entries.reshape(size, -1)


def gather_rows(array: jax.Array, row_ids: jax.Array) -> jax.Array:  # [R, n] or [B, K + 1, n] -> [ids, n]
    """Reads a row at a time: to gather such wide rows a TPU copies the array."""
    row_ids = jnp.clip(row_ids, 0, math.prod(array.shape[:-1]) - 1)
    indices = row_ids if array.ndim == 2 else jnp.divmod(row_ids, array.shape[1])
    return lax.map(lambda at: _read_part(array, at, operator.getitem), indices)


def slice_rows(array: jax.Array, start: Any, size: int) -> jax.Array:
    if size == len(array):
        return array
    return _read_part(array, start, lambda whole, start: lax.dynamic_slice_in_dim(whole, start, size, axis=0))


def _read_part(array: jax.Array, where: Any, read: Callable[[jax.Array, Any], jax.Array]) -> jax.Array:
    """Returns `read(array, where)`, a slice or a gather, with no copy of the whole array."""
    if array.dtype != jnp.bfloat16:
        return read(array, where)

    def as_integers(array: jax.Array, where: Any) -> jax.Array:
        # A CPU would widen all of the array to float32 first. The barrier keeps the cast beside the read.
        array, where = lax.optimization_barrier((array, where))
        return lax.bitcast_convert_type(read(lax.bitcast_convert_type(array, jnp.uint16), where), array.dtype)

    return lax.platform_dependent(array, where, cpu=as_integers, default=read)
