"""Lists the ids of the kept set in ascending order, by taking the lowest that is left again and again.

The work follows the size of the set. Most sets lie in the shortlist. The others are read from the row, a span
at a time.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core.noise import LANES, SPAN
from tpu_spec.pallas_kernels import block
from tpu_spec.pallas_kernels.block import NO_ID, Token, filled, ones_where
from tpu_spec.pallas_kernels.kept_set import KeptSet
from tpu_spec.pallas_kernels.logits import RUNS_PER_SPAN, Logits, columns_of
from tpu_spec.pallas_kernels.shortlist import Shortlist

# The masks of a block are one vector, and no compiler has been seen to take one of over 64 registers.
MAX_CAPACITY = 64 * LANES


class _Mask(NamedTuple):
    ids: jax.Array  # f32[tiles, 8, 128], and NO_ID after the last
    size: jax.Array  # f32


def write(
    mask_ref: Any,  # f32[8, >=capacity]
    capacity: int,
    row: Logits,
    listed: Shortlist,  # holds the whole kept set, or is empty
    kept: KeptSet,  # a greedy row needs none
    token_id: jax.Array,  # f32; negative in a row that gets no mask
    is_greedy: jax.Array,
) -> None:
    """Fills the rest of a row with -1, and all of it if its set does not fit."""
    is_single = (token_id >= 0) & (is_greedy | (kept.size == 1))
    has_several, is_listed = (token_id >= 0) & ~is_single, listed.size() > 0
    num_tiles = mask_ref.shape[1] // LANES
    only_token = jnp.where(is_single & (_places(num_tiles) == 0), token_id, NO_ID)

    def kept_ids(tokens: Token, is_wanted: jax.Array) -> jax.Array:
        return jnp.where(is_wanted & kept.includes(tokens), tokens.id, NO_ID)

    in_list = kept_ids(listed.tokens, has_several & is_listed & (kept.size <= capacity))
    mask = _appended(_Mask(only_token, ones_where(is_single)), [in_list])

    def from_row() -> jax.Array:
        size = row.sum(lambda index, _: ones_where(kept.includes(row.tokens(index))), unroll=4)
        is_wanted = has_several & ~is_listed & (size <= capacity)

        def append_span(span: jax.Array, mask: _Mask) -> _Mask:
            runs = [row.tokens(span * RUNS_PER_SPAN + index) for index in range(RUNS_PER_SPAN)]
            return _appended(mask, [kept_ids(run, is_wanted) for run in runs])

        return row.loop(row.width // SPAN, append_span, mask, unroll=1).ids

    ids = block.if_any(has_several & ~is_listed, from_row, mask.ids)
    for index, tile in enumerate(jnp.unstack(jnp.where(ids < NO_ID, ids, -1.0))):
        mask_ref[:, columns_of(index, LANES)] = tile


def _appended(mask: _Mask, stacks: list[jax.Array]) -> _Mask:
    """Takes ids in any order, with NO_ID for none. They are higher than those of the mask."""
    count = block.row_sum(functools.reduce(jnp.add, (ones_where(ids < NO_ID) for ids in stacks)))
    places = _places(len(mask.ids)) - mask.size.astype(jnp.int32)

    def take_lowest(place: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        last, found = state
        left = (jnp.where(ids > last, ids, NO_ID) for ids in stacks)
        lowest = block.row_min(functools.reduce(jnp.minimum, left))
        return lowest, jnp.where(places == place, lowest, found)

    _, found = lax.fori_loop(0, block.most(count.astype(jnp.int32)), take_lowest, (filled(-1), mask.ids))
    return _Mask(found, mask.size + count)


def _places(num_tiles: int) -> jax.Array:  # i32[tiles, 8, 128]
    return block.tile_indices(num_tiles) * LANES + block.lanes()
