"""Reads bitmasks, in which token t is bit t % 32 of word t // 32. One tile of words covers one span of ids."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from tpu_spec.noise import LANES, SPAN
from tpu_spec.pallas_kernels import tiles
from tpu_spec.pallas_kernels.logits import RUN_TILES, RUNS_PER_SPAN, Logits, span_of, tile_at
from tpu_spec.pallas_kernels.tiles import Loop


def rewrite_marked(
    row: Logits,
    words_of: Callable[[jax.Array], jax.Array],  # a span's index -> its words
    change: Callable[[jax.Array, jax.Array], jax.Array],  # a run, and which of its bits are set
    scratch_ref: Any,  # i32[8, spans * 128]; `words_of` may read it
) -> None:
    def rearrange(span: jax.Array, _: None) -> None:
        scratch_ref[:, pl.ds(pl.multiple_of(span * LANES, LANES), LANES)] = _by_lane(words_of(span))

    def rewrite_span(span: jax.Array, _: None) -> None:
        words = tile_at(scratch_ref, span)
        for part in range(RUNS_PER_SPAN):
            index, bits = span * RUNS_PER_SPAN + part, 1 << (part * RUN_TILES + tiles.tile_indices(RUN_TILES))
            row.store(index, change(row.run(index), words & bits != 0))

    row.loop(row.num_tokens // SPAN, rearrange, None, unroll=8)
    row.loop(row.num_tokens // SPAN, rewrite_span, None, unroll=2)


def bit_of(words_ref: Any, token_ids: jax.Array, loop: Loop) -> jax.Array:  # i32[8, 128] -> 0 or 1
    def read_span(span: jax.Array, found: jax.Array) -> jax.Array:
        word = tiles.take_lanes(tile_at(words_ref, span), token_ids >> 5)
        return jnp.where(span_of(token_ids) == span, word, found)

    return (loop(words_ref.shape[1] // LANES, read_span, 0 * token_ids, unroll=64) >> (token_ids & 31)) & 1


def _by_lane(words: jax.Array) -> jax.Array:  # i32[8, 128]
    """Rearranges a span's bits so that bit j of a lane stands for that lane of tile j.

    That is the transpose of four 32 x 32 matrices of bits. It takes six gathers, and not one for each tile.
    """
    lanes = tiles.lanes()
    for distance, low_bits in ((16, 0xFFFF), (8, 0xFF00FF), (4, 0xF0F0F0F), (2, 0x33333333), (1, 0x55555555)):
        other = tiles.take_lanes(words, lanes ^ (4 * distance))
        words = jnp.where(
            lanes & (4 * distance) == 0,
            (words & low_bits) | (other & low_bits) << distance,
            (words & ~low_bits) | (other >> distance) & low_bits,
        )
    return tiles.take_lanes(words, 4 * (lanes & 31) + (lanes >> 5))
