"""The tokens that a draw is made among, and the check that makes it exact.

The candidates are a superset of the kept set. The count and the mass ranked before the winner say whether it
is kept. If it is not, neither is anything after it, so the draw is repeated with the same noise among the
tokens before it. So a draw never needs the edge of the kept set.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tpu_spec.metadata.draw_params import DrawParams


def mass(logits: jax.Array, best: jax.Array, scale: jax.Array) -> jax.Array:
    return jnp.exp2((logits - best) * (scale * math.log2(math.e)))  # a TPU's own exponential has base 2


class Candidates(NamedTuple):
    """The tokens that min-p keeps and that are no worse than the k-th, ties included."""

    params: DrawParams  # tiles, with `top_k` in float32
    best: jax.Array  # the largest logit
    floor: jax.Array  # the k-th logit, or -inf

    def scores(self, logits: jax.Array) -> jax.Array:
        return (logits - self.best) * self.params.scale

    def include(self, logits: jax.Array) -> jax.Array:
        return (logits >= self.floor) & (self.scores(logits) >= self.params.min_score)

    def masses_without_min_p(self, logits: jax.Array) -> jax.Array:
        return mass(logits, self.best, self.params.scale)

    def masses(self, logits: jax.Array) -> jax.Array:
        return jnp.where(self.scores(logits) >= self.params.min_score, self.masses_without_min_p(logits), 0.0)

    def kept_mass(self, count_above_floor: jax.Array, mass_above_floor: jax.Array) -> jax.Array:
        """Returns the mass that min-p and top-k leave. Ties at the floor fill up to exactly k."""
        return mass_above_floor + (self.params.top_k - count_above_floor) * self.masses(self.floor)

    def is_cut(self, count_before: jax.Array, mass_before: jax.Array, kept_mass: jax.Array) -> jax.Array:
        """Says whether top-k or top-p removes a token with this much ranked before it."""
        top_k, top_p = self.params.top_k, self.params.top_p
        by_top_p = (top_p < 1) & (mass_before >= top_p * kept_mass) & (mass_before > 0)
        return ((top_k > 0) & (count_before >= top_k)) | by_top_p
