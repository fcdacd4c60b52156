"""The ratio tests of `reference.verified_tokens`.

The residual max(w p - q, 0) is zero outside the kept set. Where that lies in the shortlist, q is needed only
there and at the draft. Otherwise the residual's logarithm replaces the drafter's row, and is drawn from.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tpu_spec.core import noise
from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.pallas_kernels import block, whole_row
from tpu_spec.pallas_kernels.block import NO_ID, Token, filled, row_sum
from tpu_spec.pallas_kernels.candidates import mass
from tpu_spec.pallas_kernels.kept_set import KeptSet
from tpu_spec.pallas_kernels.list_draw import ListDraw
from tpu_spec.pallas_kernels.logits import RUN_TILES, Logits
from tpu_spec.pallas_kernels.shortlist import Shortlist

# The weight of a row that follows one with no usable q, or for `rejection` one whose draft fell.
NO_WEIGHT = -1.0


class Tested(NamedTuple):
    # For `rejection` it is the draft where that stands. For `block` a later row decides that.
    token_id: jax.Array  # f32
    # For `block`: the residual's mass, or without a usable q the row's own weight.
    residual_mass: jax.Array
    next_weight: jax.Array


class RatioTest:
    """What the test of one position knows before it sees the target's distribution."""

    def __init__(
        self,
        drafter: Logits,
        groups: whole_row.Scratch,  # for a draw from the residual
        params: DrawParams,
        draft: jax.Array,  # i32
        weight: jax.Array,
        is_block: bool,
    ) -> None:
        self.drafter, self.groups, self.params = drafter, groups, params
        self.draft, self.weight, self.is_block = draft, weight, is_block

        def measure() -> tuple[jax.Array, jax.Array, jax.Array]:
            maxima = drafter.load(lambda _, run, best: jnp.maximum(best, run), filled(-jnp.inf, RUN_TILES))
            best = block.row_max(maxima)
            total = drafter.mass(best, params.scale)
            return best, total, mass(drafter.at(draft), best, params.scale) / total

        is_tested = (weight != NO_WEIGHT) & (params.scale > 0) & (draft >= 0)
        # The drafter's largest logit, its mass, and the draft's probability.
        self.best, self.total, self.q_draft = block.if_any(is_tested, measure, (filled(0),) * 3)
        # A NaN, from a failed row of the drafter, makes this false.
        self.has_q = is_tested & (self.q_draft > 0)

    def untested(self, token_id: jax.Array) -> Tested:
        return Tested(token_id, self.weight, filled(NO_WEIGHT) if self.is_block else self.weight)

    def in_list(self, listed: Shortlist, drawn: ListDraw) -> Tested:
        p = drawn.kept.probabilities(listed.tokens, self.params.scale)

        def redraw(is_wanted: jax.Array) -> tuple[jax.Array, jax.Array]:
            residual = self._residual(p, _gather(self.drafter, listed.ids, is_wanted & (p > 0)))
            return block.argmax(jnp.log(residual) + drawn.gumbel, listed.tokens.id)[1], row_sum(residual)

        return self._test(
            drawn.token_id, lambda: row_sum(jnp.where(listed.ids == self.draft, p, 0.0)), redraw
        )

    def in_row(self, row: Logits, kept: KeptSet, token_id: jax.Array) -> Tested:
        """This overwrites the drafter's row."""

        def log_residual(index: jax.Array, draft_logits: jax.Array) -> jax.Array:
            p = kept.probabilities(row.tokens(index), self.params.scale)
            return jnp.log(self._residual(p, draft_logits))

        def redraw(is_wanted: jax.Array) -> tuple[jax.Array, jax.Array]:
            self.drafter.rewrite(log_residual)
            redrawn = whole_row.draw_unfiltered(self.drafter, self.groups, self.params, is_wanted)
            if self.is_block:
                return redrawn, self.drafter.sum(lambda _, run: jnp.exp(run))
            return redrawn, block.ones_where(redrawn >= 0)  # `rejection` asks only whether there is any

        def p_draft() -> jax.Array:
            return kept.probabilities(
                Token(row.at(self.draft), self.draft.astype(jnp.float32)), self.params.scale
            )

        return self._test(token_id, p_draft, redraw)

    def passes(self, tested: Tested) -> jax.Array:  # bool
        """For `block`: says whether the drafts before this row stand."""
        residual, weight = tested.residual_mass, self.weight
        is_likely = self._uniform() * (residual + (1 - weight)) < residual
        return (weight != NO_WEIGHT) & ((weight == 1) | is_likely)

    def _test(
        self,
        token_id: jax.Array,  # a draw from p; negative in a row to leave alone
        p_draft: Callable[[], jax.Array],
        redraw: Callable[[jax.Array], tuple[jax.Array, jax.Array]],  # gives a token and the residual's mass
    ) -> Tested:
        has_q, untested = self.has_q & (token_id >= 0), self.untested(token_id)

        def test() -> Tested:
            ratio, draft = p_draft() / self.q_draft, self.draft.astype(jnp.float32)
            is_accepted = (self._uniform() < ratio) & (not self.is_block)
            needs_residual = has_q & ~is_accepted
            redrawn, residual = block.if_any(
                needs_residual, lambda: redraw(needs_residual), (token_id, filled(0))
            )
            # Where rounding leaves no residual, p and q are equal and a draw from p is right.
            result = jnp.where(is_accepted, draft, jnp.where(residual > 0, redrawn, token_id))
            if self.is_block:
                next_weight = jnp.minimum(self.weight * ratio, 1.0)
            else:
                next_weight = jnp.where(result == draft, 1.0, NO_WEIGHT)
            return block.select(has_q, Tested(result, residual, next_weight), untested)

        return block.if_any(has_q, test, untested)

    def _residual(self, p: jax.Array, draft_logits: jax.Array) -> jax.Array:
        q = mass(draft_logits, self.best, self.params.scale) * (1 / self.total)
        return jnp.maximum(self.weight * p - q, 0.0)

    def _uniform(self) -> jax.Array:
        return noise.row_uniform((self.params.key_left, self.params.key_right))


def _gather(drafter: Logits, ids: jax.Array, is_needed: jax.Array) -> jax.Array:  # f32[8, 8, 128]
    """Returns the drafter's logits of the marked tokens. Each pass fetches one for every row and lane."""

    def fetch(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        pending = state[0]
        asked = jnp.min(pending, axis=0)
        fetched = filled(NO_ID), drafter.gather(asked.astype(jnp.int32))
        return block.select((pending == asked) & (asked < NO_ID), fetched, state)

    initial = (jnp.where(is_needed, ids.astype(jnp.float32), NO_ID), filled(-jnp.inf, len(ids)))
    return block.while_any(lambda state: jnp.min(state[0], axis=0) < NO_ID, fetch, initial)[1]
