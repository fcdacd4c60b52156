"""Feeds [B, K + 1, V] logits to the kernel, which takes one position of eight requests at a time.

It reads in place what a TPU stores by position. The rest is transposed, a few requests at a time.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_spec.pallas_kernels.block import ROWS
from tpu_spec.pallas_kernels.draw import draw_with_extras
from tpu_spec.pallas_kernels.kernel import Results, Work
from tpu_spec.pallas_kernels.list_adjust import Lists
from tpu_spec.tpu_layout import is_stored_by_request

# XLA keeps a copy of this size in VMEM, so that the logits still cross from HBM only once.
_MAX_COPY_BYTES = 40 << 20


def draw_dense(
    logits: jax.Array,  # [B, K + 1, >=V]
    work: Work,  # [B * (K + 1)] each
    lists: Lists | None,  # [B, any] each
    banned: jax.Array | None,  # i32[K + 1, B, spans * 128]
    draft_logits: jax.Array | None,  # [B, K, >=V]
    *,
    max_copy_bytes: int,
    interpret: Any,
    **options: Any,  # of `draw_with_extras`
) -> Results:
    num_requests, num_positions, _ = logits.shape
    draw = functools.partial(draw_with_extras, interpret=interpret, **options)
    copied = [x for x in (logits, draft_logits) if x is not None and not _is_read_in_place(x)]
    block_bytes = sum(ROWS * array.nbytes // num_requests for array in copied)
    num_blocks = max(min(max_copy_bytes, _MAX_COPY_BYTES) // block_bytes, 1) if copied else num_requests
    size = ROWS << (num_blocks.bit_length() - 1)  # a power of two, so that it divides a bucket
    if size >= num_requests:
        target, drafter = jax.tree.map(lambda x: x.swapaxes(0, 1), (logits, draft_logits))
        return draw(target, work, lists, banned, drafter)

    def draw_piece(piece: tuple[jax.Array, Work]) -> Results:
        first, own_work = piece

        def sliced(array: jax.Array) -> jax.Array:
            if array.ndim == 3 and is_stored_by_request(array) and array.dtype != jnp.float16:
                return _slice_by_dma(array, first, size, interpret)
            return lax.dynamic_slice_in_dim(array, first, size)

        target, drafter = jax.tree.map(
            lambda x: (x if _is_read_in_place(x) else sliced(x)).swapaxes(0, 1), (logits, draft_logits)
        )
        own_banned = banned
        if banned is not None and num_requests % ROWS:
            own_banned = lax.dynamic_slice_in_dim(banned, first, size, axis=1)
        return draw(target, own_work, jax.tree.map(sliced, lists), own_banned, drafter, first)

    # The last piece may overlap the one before it.
    firsts = np.minimum(np.arange(0, num_requests, size), num_requests - size).astype(np.int32)
    piece_rows, rows_before_last = size * num_positions, (len(firsts) - 1) * size * num_positions

    def split(rows: jax.Array) -> jax.Array:
        return jnp.concatenate([rows[:rows_before_last], rows[-piece_rows:]]).reshape(-1, piece_rows)

    def join(pieces: jax.Array) -> jax.Array:
        rows = pieces.reshape(-1, *pieces.shape[2:])
        return jnp.concatenate([rows[:rows_before_last], rows[rows_before_last - len(work.is_wanted) :]])

    return jax.tree.map(join, lax.map(draw_piece, (firsts, jax.tree.map(split, work))))


def _is_read_in_place(logits: jax.Array) -> bool:
    return not is_stored_by_request(logits) and len(logits) % ROWS == 0 and logits.dtype != jnp.float16


def _slice_by_dma(array: jax.Array, first: jax.Array, size: int, interpret: Any) -> jax.Array:
    """XLA would move the slice through vector registers, and fill only a quarter of each."""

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
