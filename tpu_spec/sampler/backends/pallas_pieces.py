"""Lays a batch out for the TPU kernel, which takes [positions, requests, V] logits, eight requests at a time.

It reads in place what a TPU stores that way. The rest is copied. Where those copies, the rows' lists or
their masks would outgrow the budget for temporaries, the kernel takes a piece of the batch at a time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_spec.core.call import Options
from tpu_spec.core.noise import SPAN
from tpu_spec.metadata.sampling_metadata import tables_of
from tpu_spec.pallas_kernels.adjustments import Lists
from tpu_spec.pallas_kernels.block import ROWS
from tpu_spec.sampler.backends import chunks
from tpu_spec.sampler.backends.batch import Batch
from tpu_spec.sampler.backends.chunks import is_stored_by_request

# XLA keeps a copy of this size in VMEM, so that the logits still cross from HBM only once.
_MAX_COPY_BYTES = 40 << 20


class Piece(NamedTuple):
    """With one position, each row counts as a request."""

    batch: Batch
    logits: jax.Array  # [P, requests, >=V]
    draft_logits: jax.Array | None  # [P - 1, requests, >=V]
    first_request: jax.Array | None = None  # where the piece starts in logits that hold more requests


def lists_of(batch: Batch) -> Lists:
    return Lists(*(getattr(tables_of(batch.meta), name) for name in Lists._fields))


def map_pieces(launch: Callable[[Piece], Any], batch: Batch, options: Options, interpret: Any) -> Any:
    """Joins what `launch` returns for each piece: a pytree with one entry for each row."""
    logits, slots, is_scattered = batch.logits, batch.drafts.shape[1] + 1, batch.places is not None
    # Whole blocks of positions flatten for free, and fewer requests than a block are worth the copy.
    is_flat = logits.ndim == 2 or len(logits) < ROWS or slots % ROWS == 0 or slots == 1
    num_positions = 1 if is_flat and batch.draft_logits is None else slots
    # The kernel takes eight units at a time. A unit is a request, or with one position a row.
    num_units, has_own_lists = len(batch) // num_positions, not batch.is_ragged and num_positions == slots
    if not is_scattered:
        logits = logits.reshape(num_units, num_positions, -1)

    def is_read_in_place(array: jax.Array) -> bool:
        is_by_position = array.ndim == 3 and not is_stored_by_request(array) and array.dtype != jnp.float16
        return is_by_position and num_units % ROWS == 0

    # Logits with one position need no copy.
    copied = [x for x in (logits, batch.draft_logits) if x is not None and not is_read_in_place(x)]
    copy_bytes = sum(x.nbytes // len(x) * (slots if x.ndim == 2 else 1) for x in copied) * (num_positions > 1)
    list_bytes = 0 if has_own_lists else sum(x.nbytes // len(x) for x in lists_of(batch))
    mask_bytes = num_positions * pl.cdiv(options.vocab_size, SPAN) * SPAN // 8  # in whole tiles
    most_units = min(
        min(options.max_chunk_bytes // 4, _MAX_COPY_BYTES) // copy_bytes if copy_bytes else num_units,
        options.max_chunk_bytes // 2 // list_bytes if list_bytes else num_units,
        options.max_chunk_bytes // 4 // mask_bytes,
    )
    # A power of two, so that it divides a bucket.
    size = ROWS << (max(most_units // ROWS, 1).bit_length() - 1)
    is_whole = max(size, most_units) >= num_units

    def piece(first: Any, part: Batch, size: int) -> Piece:
        def by_position(array: jax.Array) -> jax.Array:
            if array.ndim == 2 and part.places is not None:  # flat logits are lined up with the drafter's
                array = chunks.gather_rows(array, part.places).reshape(size, slots, -1)
            elif not is_whole and not is_read_in_place(array):
                array = _slice(array, first, size, interpret)
            return array.swapaxes(0, 1)

        return Piece(part, by_position(logits), jax.tree.map(by_position, batch.draft_logits), first)

    if is_whole:
        # `part` lines flat grammar masks up with the rows, as `piece` does the logits.
        whole = batch.part(0, num_units, of_requests=True) if is_scattered else batch
        return launch(piece(None, whole, num_units))
    # The last piece may overlap the one before it.
    firsts = np.minimum(np.arange(0, num_units, size), num_units - size).astype(np.int32)
    rows_before_last = (len(firsts) - 1) * size * num_positions

    def join(pieces: jax.Array) -> jax.Array:
        rows = pieces.reshape(-1, *pieces.shape[2:])
        return jnp.concatenate([rows[:rows_before_last], rows[rows_before_last - len(batch) :]])

    def launch_from(first: jax.Array) -> Any:
        return launch(piece(first, batch.part(first, size, of_requests=has_own_lists), size))

    return jax.tree.map(join, lax.map(launch_from, firsts))


def _slice(array: jax.Array, first: jax.Array, size: int, interpret: Any) -> jax.Array:
    if not is_stored_by_request(array) or array.dtype == jnp.float16:
        return chunks.slice_rows(array, first, size)

    # XLA would move this slice through vector registers, and fill only a quarter of each.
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
