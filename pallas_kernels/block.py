"""A block of eight rows in VMEM, and the vector idioms that the kernel's paths share.

Rows lie along sublanes and ids along lanes. A per-row value is an [8, 128] tile that repeats across its
lanes, and a run of tokens is a stack of tiles, [n, 8, 128]. Work along a stack is plain vector arithmetic;
only the last step of a reduction crosses lanes. Ids and counts are float32, which holds them exactly.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.noise import GROUP_SIZE, LANES, SPAN

ROWS = 8
TILE = (ROWS, LANES)
NO_ID = 2.0**24

Carry = TypeVar("Carry")


class Token(NamedTuple):
    logit: jax.Array
    id: jax.Array


def load_params(table_ref: Any) -> DrawParams:
    """Returns the columns of `DrawParams.table` as tiles."""
    table = table_ref[...]
    scale, min_score, top_p, top_k, left, right = (
        jnp.broadcast_to(table[:, i : i + 1], TILE) for i in range(6)
    )
    return DrawParams(
        scale=lax.bitcast_convert_type(scale, jnp.float32),
        min_score=lax.bitcast_convert_type(min_score, jnp.float32),
        top_p=lax.bitcast_convert_type(top_p, jnp.float32),
        top_k=top_k.astype(jnp.float32),
        key_left=lax.bitcast_convert_type(left, jnp.uint32),
        key_right=lax.bitcast_convert_type(right, jnp.uint32),
    )


def fold_spans(
    logits_ref: Any, step: Callable[[jax.Array, jax.Array, Carry], Carry], initial: Carry
) -> Carry:
    """Folds `step(span, logits f32[32, 8, 128], carry)` over the row, in order."""

    def visit(span: jax.Array, carry: Carry) -> Carry:
        logits = logits_ref[:, pl.ds(pl.multiple_of(span * SPAN, SPAN), SPAN)].astype(jnp.float32)
        return step(span, jnp.stack(jnp.split(logits, GROUP_SIZE, axis=1)), carry)

    return lax.fori_loop(0, logits_ref.shape[1] // SPAN, visit, initial)


def lanes() -> jax.Array:  # i32[8, 128]
    return lax.broadcasted_iota(jnp.int32, TILE, 1)


def tile_indices(num_tiles: int) -> jax.Array:  # i32[n, 8, 128]
    return lax.broadcasted_iota(jnp.int32, (num_tiles, *TILE), 0)


def filled(value: float) -> jax.Array:
    return jnp.full(TILE, value, jnp.float32)


def ones_where(mask: jax.Array) -> jax.Array:
    return jnp.where(mask, jnp.float32(1), jnp.float32(0))


def any_row(mask: jax.Array) -> jax.Array:  # bool[8, 128] -> bool[]
    return jnp.max(ones_where(mask)) > 0


def _across_row(reduce: Callable[..., jax.Array]) -> Callable[[jax.Array], jax.Array]:
    def reduce_row(values: jax.Array) -> jax.Array:
        tile = reduce(values, axis=0) if values.ndim == 3 else values
        return jnp.broadcast_to(reduce(tile, axis=1, keepdims=True), TILE)

    return reduce_row


row_max, row_min, row_sum = _across_row(jnp.max), _across_row(jnp.min), _across_row(jnp.sum)


def row_has(mask: jax.Array) -> jax.Array:  # bool[8, 128]
    return row_max(ones_where(mask)) > 0


def ranked_before(tokens: Token, other: Token) -> jax.Array:
    return (tokens.logit > other.logit) | ((tokens.logit == other.logit) & (tokens.id < other.id))


def select(mask: jax.Array, chosen: Carry, otherwise: Carry) -> Carry:
    return jax.tree.map(lambda a, b: jnp.where(mask, a, b), chosen, otherwise)


def winner(perturbed: jax.Array, tokens: Token) -> tuple[jax.Array, Token]:
    """Returns each row's largest perturbed score in a stack, and the token that has it."""
    score = row_max(perturbed)
    is_winner = perturbed == score
    token_id = row_min(jnp.where(is_winner, tokens.id, NO_ID))
    return score, Token(row_max(jnp.where(tokens.id == token_id, tokens.logit, -jnp.inf)), token_id)
