"""Bitmasks in VMEM. Token t has bit t % 32 of word t // 32, so one tile of words covers one span of ids."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core.noise import LANES, SPAN
from tpu_spec.pallas_kernels import block
from tpu_spec.pallas_kernels.logits import RUN_TILES, RUNS_PER_SPAN, Logits, columns_of, span_of


def change_marked(
    row: Logits,
    words_ref: Any,  # i32[8, >=spans * 128], which this overwrites
    is_on: jax.Array,  # bool, one per row
    change: Callable[[jax.Array], jax.Array],
) -> None:
    """Replaces the logit of each token whose bit is set by `change(logit)`."""

    def rearranged(span: Any) -> jax.Array:
        return jnp.where(is_on, _by_lane(words_ref[:, columns_of(span, LANES)]), 0)

    def store(span: Any, words: jax.Array) -> None:
        words_ref[:, columns_of(span, LANES)] = words

    def change_run(index: jax.Array, logits: jax.Array) -> jax.Array:
        span = lax.div(index, RUNS_PER_SPAN)  # under jax_enable_x64, Pallas lowers `//` through 64 bits
        words = words_ref[:, columns_of(span, LANES)] >> (index & (RUNS_PER_SPAN - 1)) * RUN_TILES
        return jnp.where(words & (1 << block.tile_indices(RUN_TILES)) != 0, change(logits), logits)

    row.update(row.width // SPAN, rearranged, store, batch=8)
    row.rewrite(change_run)


def banned(logits: jax.Array) -> jax.Array:
    return jnp.minimum(logits, -jnp.inf)  # a NaN survives every mask


def is_marked(row: Logits, words_ref: Any, token_ids: jax.Array) -> jax.Array:  # i32[8, 128] -> bool[8, 128]
    def read_span(span: jax.Array, words: jax.Array) -> jax.Array:
        found = block.take_lanes(words_ref[:, columns_of(span, LANES)], word_indices)
        return lax.select(spans == span, found, words)

    spans, word_indices = span_of(token_ids), token_ids >> 5
    words = row.loop(row.width // SPAN, read_span, 0 * token_ids, unroll=64)
    return (words >> (token_ids & 31)) & 1 != 0


@jax.jit
def _by_lane(words: jax.Array) -> jax.Array:  # i32[8, 128]
    """Rearranges a span's bits so that bit j of a lane stands for that lane of tile j.

    That is the transpose of four 32 x 32 matrices of bits. It takes six gathers, and not one for each tile.
    """
    lanes = block.lanes()
    for distance, low_bits in ((16, 0xFFFF), (8, 0xFF00FF), (4, 0xF0F0F0F), (2, 0x33333333), (1, 0x55555555)):
        other = block.take_lanes(words, lanes ^ (4 * distance))
        words = jnp.where(
            lanes & (4 * distance) == 0,
            (words & low_bits) | (other & low_bits) << distance,
            (words & ~low_bits) | (other >> distance) & low_bits,
        )
    return block.take_lanes(words, 4 * (lanes & 31) + (lanes >> 5))
