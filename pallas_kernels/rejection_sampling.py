"""`rejection` and `block` with draft logits. `backends/reference.py` states them.

The residual max(w p - q, 0) is zero outside the kept set. So where that lies in the shortlist, q is needed only
there and at the draft.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from tpu_spec import noise
from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.pallas_kernels import tiles, whole_row
from tpu_spec.pallas_kernels.candidates import mass
from tpu_spec.pallas_kernels.logits import Logits
from tpu_spec.pallas_kernels.requests import Requests
from tpu_spec.pallas_kernels.tiles import NO_ID, filled, row_sum

# The weight of a row that follows one with no usable q, or for `rejection` one whose draft fell.
NO_WEIGHT = -1.0


class Drafter(NamedTuple):
    """A row of draft logits, in three numbers."""

    best: jax.Array
    total: jax.Array  # of exp((logit - best) * scale)
    draft_logit: jax.Array

    @classmethod
    def of(cls, row: Logits, draft_column: jax.Array, scale: jax.Array) -> Self:
        best = row.max()
        return cls(best, row.sum(lambda _, run: mass(run, best, scale), unroll=16), row.at(draft_column))

    @classmethod
    def absent(cls) -> Self:
        return cls(filled(0), filled(1), filled(-jnp.inf))


class Tested(NamedTuple):
    token_id: (
        jax.Array
    )  # f32. For `rejection` it is the draft where that stands; for `block` a later row decides.
    residual_mass: jax.Array  # for `block`; without a usable q, the row's own weight
    next_weight: jax.Array


class RatioTest(NamedTuple):
    """One position's test of eight requests. The grid takes a request's positions in turn."""

    params: DrawParams
    draft: jax.Array  # i32
    weight: jax.Array
    is_block: bool
    drafter: Drafter

    @classmethod
    def begin(cls, requests: Requests, weight_ref: Any, is_block: bool) -> Self:
        weight = lax.cond(pl.program_id(1) == 0, lambda: filled(1), lambda: weight_ref[...])
        return cls(requests.work.params, requests.own_draft, weight, is_block, Drafter.absent())

    @property
    def is_reached(self) -> jax.Array:
        return self.is_block | (self.weight != NO_WEIGHT)

    @property
    def applies(self) -> jax.Array:
        return (self.weight != NO_WEIGHT) & (self.params.scale > 0) & (self.draft >= 0)

    def untested(self, token_id: jax.Array) -> Tested:
        return Tested(token_id, self.weight, filled(NO_WEIGHT) if self.is_block else self.weight)

    def passes(self, tested: Tested) -> jax.Array:
        """Says for `block` whether the drafts before this row stand."""
        weight, mass = self.weight, tested.residual_mass
        return (weight != NO_WEIGHT) & ((weight == 1) | (self._uniform() * (mass + (1 - weight)) < mass))

    def on_shortlist(
        self,
        token_id: jax.Array,  # the draw from p
        ids: jax.Array,  # i32[8, 8, 128], like the next two
        p: jax.Array,
        gumbel: jax.Array,
        draft_logits_of: Callable[[jax.Array], jax.Array],  # of the marked tokens
        is_wanted: jax.Array,
    ) -> Tested:
        def redraw(is_needed: jax.Array) -> tuple[jax.Array, jax.Array]:
            residual = self._residual(p, draft_logits_of(is_needed & (p > 0)))
            return row_sum(residual), tiles.argmax(jnp.log(residual) + gumbel, ids.astype(jnp.float32))[1]

        return self._decide(token_id, row_sum(jnp.where(ids == self.draft, p, 0.0)), redraw, is_wanted)

    def on_row(
        self,
        token_id: jax.Array,
        kept: Logits,  # -inf outside the kept set
        probability: Callable[[jax.Array], jax.Array],
        drafter: Logits,
        is_wanted: jax.Array,
    ) -> Tested:
        def residual(index: Any, run: jax.Array) -> jax.Array:
            return self._residual(probability(kept.run(index)), run)

        def redrawn() -> tuple[jax.Array, jax.Array]:
            winner = whole_row.perturbed_argmax(drafter, lambda *run: jnp.log(residual(*run)), self.params)
            return drafter.sum(residual), winner

        return self._decide(
            token_id,
            probability(kept.at(self.draft)),
            lambda is_needed: tiles.if_any(is_needed, redrawn, (token_id, token_id)),
            is_wanted,
        )

    def _decide(
        self,
        token_id: jax.Array,
        p_draft: jax.Array,
        redraw: Callable[[jax.Array], tuple[jax.Array, jax.Array]],  # -> the residual's mass, and its draw
        is_wanted: jax.Array,
    ) -> Tested:
        q_draft, draft = self._q(self.drafter.draft_logit), self.draft.astype(jnp.float32)
        # A NaN, from a failed row of the drafter, makes its comparison false.
        has_q = is_wanted & (q_draft > 0)
        is_accepted = has_q & (self._uniform() < p_draft / q_draft) & (not self.is_block)
        residual_mass, redrawn = redraw(has_q & ~is_accepted)
        # Where rounding leaves no residual, p and q are equal and a draw from p is right.
        token_id = jnp.where(is_accepted, draft, jnp.where(has_q & (residual_mass > 0), redrawn, token_id))
        if self.is_block:
            next_weight = jnp.where(has_q, jnp.minimum(self.weight * (p_draft / q_draft), 1.0), NO_WEIGHT)
        else:
            next_weight = jnp.where(token_id == draft, 1.0, NO_WEIGHT)
        return Tested(token_id, jnp.where(has_q, residual_mass, self.weight), next_weight)

    def _q(self, draft_logits: jax.Array) -> jax.Array:
        return mass(draft_logits, self.drafter.best, self.params.scale) / self.drafter.total

    def _residual(self, p: jax.Array, draft_logits: jax.Array) -> jax.Array:
        return jnp.maximum(self.weight * p - self._q(draft_logits), 0.0)

    def _uniform(self) -> jax.Array:
        return noise.row_uniform((self.params.key_left, self.params.key_right))


def gather_marked(drafter: Logits, ids: jax.Array, is_needed: jax.Array) -> jax.Array:  # f32[8, 8, 128]
    """Returns the drafter's logits of the marked tokens. Each pass fetches one for every row and lane."""

    def fetch(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        pending = state[0]
        asked = jnp.min(pending, axis=0)
        fetched = filled(NO_ID), drafter.gather(asked.astype(jnp.int32))
        return tiles.select((pending == asked) & (asked < NO_ID), fetched, state)

    initial = (jnp.where(is_needed, ids.astype(jnp.float32), NO_ID), filled(-jnp.inf, len(ids)))
    return tiles.while_any(lambda state: jnp.min(state[0], axis=0) < NO_ID, fetch, initial)[1]
