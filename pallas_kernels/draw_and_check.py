"""The loop that makes a draw exact without finding the edge of the kept set.

Draw among the candidates, which are a superset of the kept set. The count and the mass ranked before the
winner say whether it is kept. If it is not, neither is anything after it, so draw again with the same noise
among the tokens before it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.pallas_kernels.block import NO_ID, Token, any_row, filled, ones_where, select


class Candidates(NamedTuple):
    """The tokens that min-p keeps and that are no worse than the k-th, ties included."""

    params: DrawParams
    best: jax.Array  # the largest logit
    floor: jax.Array  # the k-th logit, or -inf

    def scores(self, logits: jax.Array) -> jax.Array:
        return (logits - self.best) * self.params.scale

    def include(self, logits: jax.Array) -> jax.Array:
        return (logits >= self.floor) & (self.scores(logits) >= self.params.min_score)

    def masses(self, logits: jax.Array) -> jax.Array:
        scores = self.scores(logits)
        return jnp.where(scores >= self.params.min_score, jnp.exp(scores), 0.0)

    def kept_mass(self, count_above_floor: jax.Array, mass_above_floor: jax.Array) -> jax.Array:
        """Returns the mass that min-p and top-k leave. Ties at the floor fill up to exactly k."""
        return mass_above_floor + (self.params.top_k - count_above_floor) * self.masses(self.floor)


def draw_and_check(
    params: DrawParams,
    is_wanted: jax.Array,  # bool[8, 128]
    kept_mass: jax.Array,
    draw_before: Callable[[Token, jax.Array], Token],
    count_and_mass_before: Callable[[Token, jax.Array], tuple[jax.Array, jax.Array]],
) -> jax.Array:
    """Returns the ids drawn. Each callable takes a token and the rows whose result will be read."""

    def attempt(state: tuple[Token, jax.Array]) -> tuple[Token, jax.Array]:
        refused, is_open = state[0], state[1] > 0
        token = select(is_open, draw_before(refused, is_open), refused)
        has_k, has_p = params.top_k > 0, params.top_p < 1
        count, mass = count_and_mass_before(token, is_open & (has_k | has_p))
        is_outside = (has_k & (count >= params.top_k)) | (has_p & (mass >= params.top_p * kept_mass))
        return token, ones_where(is_open & is_outside & (count > 0))

    after_all = Token(filled(-jnp.inf), filled(NO_ID))
    return lax.while_loop(lambda state: any_row(state[1] > 0), attempt, (after_all, ones_where(is_wanted)))[
        0
    ].id
