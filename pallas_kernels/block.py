"""The vector idioms that the kernels share.

Eight rows lie along sublanes and ids along lanes. A per-row value is an [8, 128] tile that repeats across its
lanes, and a run of tokens is a stack of tiles, [n, 8, 128]. Work along a stack is plain vector arithmetic;
only the last step of a reduction crosses lanes. Counts, and ids that are reduced, are float32, which holds
them exactly.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core.noise import LANES

ROWS = 8
TILE = (ROWS, LANES)
NO_ID = 2.0**24

Tiles = TypeVar("Tiles")  # a pytree of tiles and stacks


class Token(NamedTuple):
    logit: jax.Array
    id: jax.Array  # f32


def lanes() -> jax.Array:  # i32[8, 128]
    return lax.broadcasted_iota(jnp.int32, TILE, 1)


def sublanes() -> jax.Array:  # i32[8, 128]
    return lax.broadcasted_iota(jnp.int32, TILE, 0)


def tile_indices(num_tiles: int) -> jax.Array:  # i32[n, 8, 128]
    return lax.broadcasted_iota(jnp.int32, (num_tiles, *TILE), 0)


def filled(value: float, *num_tiles: int) -> jax.Array:
    return jnp.full((*num_tiles, *TILE), value, jnp.float32)


def ones_where(mask: jax.Array) -> jax.Array:
    return jnp.where(mask, jnp.float32(1), jnp.float32(0))


def select(mask: jax.Array, chosen: Tiles, otherwise: Tiles) -> Tiles:
    return jax.tree.map(lambda a, b: jnp.where(mask, a, b), chosen, otherwise)


def take_lanes(tile: jax.Array, indices: jax.Array) -> jax.Array:
    """Gathers within each row of a tile: the only gather that a TPU has."""
    return jnp.take_along_axis(tile, indices & (LANES - 1), axis=1, mode="promise_in_bounds")


def any_row(mask: jax.Array) -> jax.Array:  # bool[8, 128] -> bool[]
    """Every data-dependent branch goes through here, which is how scripts/tpu_estimate follows them."""
    return jnp.max(ones_where(mask)) > 0


def most(counts: jax.Array) -> jax.Array:  # i32, one per row -> i32[]
    """Every data-dependent number of iterations comes from here, likewise."""
    return functools.reduce(jnp.maximum, scalars(counts))


def scalars(per_row: jax.Array) -> list[jax.Array]:
    return [per_row[row, 0] for row in range(ROWS)]


def if_any(is_needed: jax.Array, compute: Callable[[], Tiles], otherwise: Tiles) -> Tiles:
    return lax.cond(any_row(is_needed), compute, lambda: otherwise)


def while_any(is_open: Callable[[Tiles], jax.Array], step: Callable[[Tiles], Tiles], state: Tiles) -> Tiles:
    return lax.while_loop(lambda state: any_row(is_open(state)), step, state)


def _across_row(reduce: Callable[..., jax.Array]) -> Callable[[jax.Array], jax.Array]:
    def reduce_row(values: jax.Array) -> jax.Array:
        tile = reduce(values, axis=0) if values.ndim == 3 else values
        return jnp.broadcast_to(reduce(tile, axis=1, keepdims=True), TILE)

    return reduce_row


row_max, row_min, row_sum = _across_row(jnp.max), _across_row(jnp.min), _across_row(jnp.sum)


def row_count(mask: jax.Array) -> jax.Array:
    return row_sum(ones_where(mask))


def row_has(mask: jax.Array) -> jax.Array:  # bool[8, 128]
    return row_max(ones_where(mask)) > 0


def ranked_before(tokens: Token, other: Token) -> jax.Array:
    return (tokens.logit > other.logit) | ((tokens.logit == other.logit) & (tokens.id < other.id))


def argmax(values: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each row's largest value in a stack, and the lowest id that has it."""
    largest = row_max(values)
    return largest, row_min(jnp.where(values == largest, ids, NO_ID))


def winner(perturbed: jax.Array, tokens: Token) -> tuple[jax.Array, Token]:
    """Returns each row's largest perturbed score in a stack, and the token that has it."""
    score, token_id = argmax(perturbed, tokens.id)
    return score, Token(row_max(jnp.where(tokens.id == token_id, tokens.logit, -jnp.inf)), token_id)
