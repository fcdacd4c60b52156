"""Walks rows of logits in chunks of whole requests, so that temporaries stay within a budget."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata
from tpu_spec.sampling.row_blocks import slice_rows
from tpu_spec.tpu_layout import is_stored_by_request

# The most copies of a row, in float32, that the compilers keep alive at once. The tests check the bound.
_LIVE_COPIES = 8

PerRow = TypeVar("PerRow")


def rows_per_chunk(
    max_chunk_bytes: int, vocab_size: int, meta: TPUSupportedSamplingMetadata, rows_per_request: int
) -> int:
    """Returns how many rows fit the budget: a multiple of a request's most, and at least that."""
    metadata_words = sum(leaf.shape[1] for leaf in jax.tree.leaves(meta))
    row_bytes = 4 * (_LIVE_COPIES * vocab_size + 4 * metadata_words)
    return max(max_chunk_bytes // (row_bytes * rows_per_request), 1) * rows_per_request


def flat_rows(array: jax.Array, start: Any, size: int) -> jax.Array:  # [R, n] or [B, K + 1, n] -> [size, n]
    """Slices before it flattens, because on a TPU flattening copies the array."""
    rows_per_entry = array.shape[1] if array.ndim == 3 else 1
    entries = slice_rows(array, start // rows_per_entry, size // rows_per_entry)
    if array.ndim == 3 and len(entries) == 1 and len(array) >= 8 and not is_stored_by_request(array):
        # Flattening one request would be free in another layout, and XLA would copy the whole array to it.
        by_position = functools.partial(with_layout_constraint, layouts=Layout(major_to_minor=(1, 0, 2)))
        entries = lax.platform_dependent(entries, tpu=by_position, default=lambda x: x)
    return entries.reshape(size, -1)


def next_chunk_end(cu_num_logits: jax.Array, first: jax.Array, chunk_rows: int) -> jax.Array:
    """Returns the request after the last one that fits a chunk starting at request `first`."""
    num_fitting = jnp.sum(cu_num_logits[1:] <= cu_num_logits[first] + chunk_rows)
    return jnp.maximum(num_fitting, first + 1)


def map_chunks(
    process: Callable[[Any, int], PerRow],
    unprocessed: PerRow,  # a pytree of [R, ...]: the result for rows that belong to no request
    cu_num_logits: jax.Array,  # i32[B + 1]
    chunk_rows: int,
    *,
    only: jax.Array | None = None,  # bool[R]
) -> PerRow:
    """Gathers `process(start, size)`, the results of the rows from `start` on, over all requests.

    With `only`, the other rows keep their entry of `unprocessed`, and requests with none are passed over.
    """
    num_rows, num_requests = len(jax.tree.leaves(unprocessed)[0]), len(cu_num_logits) - 1

    def merge(is_taken: jax.Array, chunk: jax.Array, others: jax.Array) -> jax.Array:
        return jnp.where(is_taken.reshape(-1, *[1] * (chunk.ndim - 1)), chunk, others)

    def next_request(first: jax.Array) -> jax.Array:
        if only is None:
            return first
        row_ids = jnp.arange(num_rows)
        row = jnp.min(jnp.where(only & (row_ids >= cu_num_logits[first]), row_ids, jnp.iinfo(jnp.int32).max))
        return jnp.maximum(jnp.sum(cu_num_logits[1:] <= row), first)

    def process_next(state: tuple[jax.Array, PerRow]) -> tuple[jax.Array, PerRow]:
        first, results = state
        end = next_chunk_end(cu_num_logits, first, chunk_rows)
        start = jnp.clip(cu_num_logits[first], 0, num_rows - chunk_rows)
        rows = start + jnp.arange(chunk_rows)
        is_owned = (rows >= cu_num_logits[first]) & (rows < cu_num_logits[end])
        if only is not None:
            is_owned &= slice_rows(only, start, chunk_rows)

        def store(result: jax.Array, chunk: jax.Array) -> jax.Array:
            merged = merge(is_owned, chunk, slice_rows(result, start, chunk_rows))
            return lax.dynamic_update_slice_in_dim(result, merged, start, axis=0)

        return next_request(end), jax.tree.map(store, results, process(start, chunk_rows))

    def process_all() -> PerRow:
        if num_rows > chunk_rows:
            initial = (next_request(jnp.int32(0)), unprocessed)
            return lax.while_loop(lambda state: state[0] < num_requests, process_next, initial)[1]
        results = process(0, num_rows)
        return results if only is None else jax.tree.map(functools.partial(merge, only), results, unprocessed)

    return process_all() if only is None else lax.cond(only.any(), process_all, lambda: unprocessed)
