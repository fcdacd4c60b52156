"""One pass that keeps each lane's eight best tokens. They hold a row's best few hundred, and prove it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core.noise import LANES
from tpu_spec.metadata.params import FLOAT32_TINY
from tpu_spec.pallas_kernels import block
from tpu_spec.pallas_kernels.block import TILE, Token, row_has
from tpu_spec.pallas_kernels.logits import RUN_TILES

DEPTH = RUN_TILES
_LOWEST_BFLOAT16 = float(jnp.finfo(jnp.bfloat16).min)
# Batcher's odd-even network sorts eight values, and the bitonic one sorts eight that fall and then rise.
_SORT = (
    *((0, 1), (2, 3), (4, 5), (6, 7), (0, 2), (1, 3), (4, 6), (5, 7), (1, 2), (5, 6)),
    *((0, 4), (1, 5), (2, 6), (3, 7), (2, 4), (3, 5), (1, 2), (3, 4), (5, 6)),
)
_SORT_BITONIC = tuple((i, i + gap) for gap in (4, 2, 1) for i in range(DEPTH) if not i & gap)

# A logit and the index of its tile. For bfloat16 it is one float32, with the index in its spare low bits.
_Entry = tuple[jax.Array, ...]


class Shortlist(NamedTuple):
    """Every token above `bound`, each in its own lane. The rest of the row is its tail."""

    logits: jax.Array  # f32[8, 8, 128]: -inf in a free place, which a lane's last place always is
    ids: jax.Array  # i32[8, 8, 128]
    bound: jax.Array  # +inf for a row with a NaN or a +inf, whose list is then empty

    @classmethod
    def above(cls, bound: jax.Array, logits: jax.Array, ids: jax.Array) -> Self:
        bound = jnp.where(row_has(~(logits < jnp.inf)), jnp.inf, bound)
        return cls(jnp.where(logits > bound, logits, -jnp.inf), ids, bound)

    @classmethod
    def empty(cls) -> Self:
        return cls(block.filled(-jnp.inf, DEPTH), jnp.zeros((DEPTH, *TILE), jnp.int32), block.filled(jnp.inf))

    @property
    def tokens(self) -> Token:
        return Token(self.logits, self.ids.astype(jnp.float32))

    def size(self) -> jax.Array:
        return block.row_count(self.logits > -jnp.inf)


def make(fold: Callable[..., Any], num_bits: int) -> Shortlist:
    """Takes a row's `load` or `fold`, and how many leading bits of its logits can be set."""
    logits, tiles = _best_of_each_lane(fold, is_packed=num_bits == 16)
    # A lane may have dropped a token as good as its last.
    bound = jnp.maximum(block.row_max(logits[-1]), _LOWEST_BFLOAT16)
    # A packed zero is a subnormal, and loses its index when that is flushed. Float32 follows the same rule,
    # so that a row's path, and with it the rounding of its sums, does not depend on its dtype.
    has_zero = row_has(jnp.abs(logits) < FLOAT32_TINY)
    bound = jnp.where(has_zero, jnp.maximum(bound, FLOAT32_TINY), bound)
    return Shortlist.above(bound, logits, tiles * LANES + block.lanes())


def _best_of_each_lane(fold: Callable[..., Any], is_packed: bool) -> tuple[jax.Array, jax.Array]:
    """Returns their logits and the indices of their tiles, [8, 8, 128] each, best first."""

    def insert(index: jax.Array, logits: jax.Array, best: list[_Entry]) -> list[_Entry]:
        tiles = index * RUN_TILES + block.tile_indices(RUN_TILES)
        fields: _Entry = (logits, tiles)
        if is_packed:
            bits = lax.bitcast_convert_type(jnp.maximum(logits, _LOWEST_BFLOAT16), jnp.int32)
            fields = (lax.bitcast_convert_type(bits | tiles, jnp.float32),)
        run = _apply_network(_SORT, list(zip(*(jnp.split(field, DEPTH) for field in fields), strict=True)))
        return _apply_network(_SORT_BITONIC, [_order(a, b)[0] for a, b in zip(best, run[::-1], strict=True)])

    nothing = block.filled(_LOWEST_BFLOAT16 if is_packed else -jnp.inf, 1)
    empty: _Entry = (nothing,) if is_packed else (nothing, block.tile_indices(1))
    best = fold(insert, [empty] * DEPTH, unroll=8 if is_packed else 2)
    fields = [jnp.concatenate(field) for field in zip(*best, strict=True)]
    if not is_packed:
        return fields[0], fields[1]
    bits = lax.bitcast_convert_type(fields[0], jnp.int32)
    # +inf with an index is a NaN, and must stay one when the index is taken off.
    logits = jnp.where(jnp.isnan(fields[0]), jnp.nan, lax.bitcast_convert_type(bits & -0x10000, jnp.float32))
    return logits, bits & 0xFFFF


def _order(a: _Entry, b: _Entry) -> tuple[_Entry, _Entry]:
    """Returns the better entry, then the other. A NaN spreads to both."""
    better, worse = [lax.max(a[0], b[0])], [lax.min(a[0], b[0])]
    for index_a, index_b in zip(a[1:], b[1:], strict=True):
        is_a_better = lax.ge(a[0], b[0])
        better.append(lax.select(is_a_better, index_a, index_b))
        worse.append(lax.select(is_a_better, index_b, index_a))
    return tuple(better), tuple(worse)


def _apply_network(network: tuple[tuple[int, int], ...], entries: list[_Entry]) -> list[_Entry]:
    entries = list(entries)
    for i, j in network:
        entries[i], entries[j] = _order(entries[i], entries[j])
    return entries
