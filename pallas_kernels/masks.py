"""Applies a bitmask to the block in VMEM. -inf is exact in every dtype, so all that follows is unchanged."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from tpu_spec.noise import LANES, SPAN
from tpu_spec.pallas_kernels import block
from tpu_spec.pallas_kernels.logits import RUN, RUN_TILES, RUNS_PER_SPAN, Logits


def ban(row: Logits, words_ref: Any, is_masked: jax.Array) -> None:  # i32[8, spans * 128]
    """Token t is banned if bit t % 32 of word t // 32 is set."""

    def words_of(span: jax.Array) -> Any:
        return words_ref.at[:, pl.ds(pl.multiple_of(span * LANES, LANES), LANES)]

    def rearrange(span: jax.Array, _: None) -> None:
        words_of(span)[...] = jnp.where(is_masked, _by_lane(words_of(span)[...]), 0)

    def ban_run(index: jax.Array, logits: jax.Array, _: None) -> None:
        span = lax.div(index, RUNS_PER_SPAN)  # under jax_enable_x64, Pallas lowers `//` through 64 bits
        words = words_of(span)[...] >> (index % RUNS_PER_SPAN * RUN_TILES)
        is_banned = words & (1 << block.tile_indices(RUN_TILES)) != 0
        masked = jnp.minimum(logits, jnp.where(is_banned, -jnp.inf, jnp.inf))  # a NaN survives every mask
        columns = pl.ds(pl.multiple_of(index * RUN, RUN), RUN)
        row.ref[:, columns] = jnp.concatenate(list(masked), axis=1).astype(row.ref.dtype)

    row.loop(row.width // SPAN, rearrange, None, unroll=8)
    row.fold(ban_run, None)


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
