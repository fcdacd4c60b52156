"""The way to a row's token. A row takes up to three steps, and stops at the first that decides it.

1. The shortlist, for a kept set that is likely to lie in it. Bias and penalties adjust the list alone.
2. Bias and penalties adjust the whole row in VMEM, and a row with top-k or top-p gets a new list.
3. Passes over the whole row, which decide any.

A row's steps follow from that row alone, so its neighbours cannot change how its sums round.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.pallas_kernels import block, list_adjust, list_draw, row_adjust, shortlist, whole_row
from tpu_spec.pallas_kernels.adjustments import Adjustments, Lists
from tpu_spec.pallas_kernels.block import filled
from tpu_spec.pallas_kernels.kept_set import KeptSet
from tpu_spec.pallas_kernels.list_draw import Needs
from tpu_spec.pallas_kernels.logits import Logits
from tpu_spec.pallas_kernels.ratio import RatioTest, Tested
from tpu_spec.pallas_kernels.shortlist import Shortlist


class Decided(NamedTuple):
    """What a step found. A shortlist that proves nothing leaves the token at -1."""

    tested: Tested
    kept: KeptSet  # of the rows that need it
    listed: Shortlist  # the list that decided the row, or an empty one
    known_mass: jax.Array  # for the last step: what min-p and top-k leave, or 0

    @property
    def token_id(self) -> jax.Array:
        return self.tested.token_id


@dataclasses.dataclass(frozen=True, kw_only=True)
class Steps:
    row: Logits
    groups: whole_row.Scratch
    lists: Lists
    params: DrawParams
    adjustments: Adjustments
    is_masked: jax.Array
    needs: Needs | None  # None where no row can need its kept set
    test: RatioTest | None
    must_adjust_row: jax.Array  # bool: its results need adjusted logits from outside the kept set

    @property
    def is_adjusted(self) -> jax.Array:
        return self.adjustments.are_on()

    @property
    def _needs_set(self) -> jax.Array:
        return self.needs.kept_set if self.needs else block.lanes() < 0

    @property
    def suits_first_list(self) -> jax.Array:
        params, needs_set = self.params, self._needs_set
        has_k, has_p, has_min_p = params.top_k > 0, params.top_p < 1, params.min_score > -jnp.inf
        plain = has_k | has_p | (has_min_p & needs_set)
        # Once a penalty has lowered some of the tail, its mass is unknown, and so is the nucleus's edge.
        adjusted = has_k | has_min_p | (params.scale == 0) | (has_p & ~needs_set)
        adjusted &= self.adjustments.penalties_only_lower() & ~self.must_adjust_row
        return (self.is_adjusted & adjusted) | (~self.is_adjusted & plain)

    def decide(
        self, is_wanted: jax.Array, listed: Shortlist, has_maxima: jax.Array
    ) -> tuple[Decided, jax.Array]:
        """Takes the loaded row's list, if any row suits it. Also returns which rows it adjusted in VMEM."""
        tries_list = is_wanted & self.suits_first_list
        # A greedy row's token is the same on every path, so it comes along whenever a list is made.
        is_tried = tries_list | (is_wanted & (self.params.scale == 0) & ~self.is_adjusted)
        first = block.if_any(tries_list, lambda: self._first_list(listed, is_tried), self._undecided())
        is_left = is_wanted & (first.token_id < 0)
        is_row_adjusted = is_left & self.is_adjusted

        def later_steps() -> Decided:
            any_adjusted = block.any_row(is_row_adjusted)
            second = lax.cond(
                any_adjusted, lambda: self._adjusted_row(is_row_adjusted, tries_list), self._undecided
            )
            found = block.select(is_row_adjusted, second, first)
            is_last = is_wanted & (found.token_id < 0)

            def last_step() -> Decided:
                pl.when(any_adjusted | ~has_maxima)(lambda: self.row.keep_maxima(self.groups.maxima))
                num_bits = jnp.where(any_adjusted, 32, self.row.num_bits)
                return block.select(is_last, self._whole_row(is_last, found.known_mass, num_bits), found)

            return block.if_any(is_last, last_step, found)

        return block.if_any(is_left, later_steps, first), is_row_adjusted

    def _first_list(self, listed: Shortlist, is_tried: jax.Array) -> Decided:
        own = self.adjustments.only_where(is_tried)

        def adjusted() -> Shortlist:
            return block.select(own.are_on(), list_adjust.adjust(self.row, listed, own, self.lists), listed)

        any_adjusted = block.any_row(own.are_on())
        num_bits = jnp.where(any_adjusted, 32, self.row.num_bits)
        return self._from_list(lax.cond(any_adjusted, adjusted, lambda: listed), is_tried, num_bits, own)

    def _adjusted_row(self, is_wanted: jax.Array, has_tried_list: jax.Array) -> Decided:
        row_adjust.adjust(self.row, self.adjustments.only_where(is_wanted), self.lists, self.is_masked)
        # A nucleus that reached past the first list would reach past this one too.
        is_tried = is_wanted & ((self.params.top_k > 0) | ((self.params.top_p < 1) & ~has_tried_list))
        return block.if_any(
            is_tried,
            lambda: self._from_list(shortlist.make(self.row.fold, 32), is_tried, 32),
            self._undecided(),
        )

    def _from_list(
        self,
        listed: Shortlist,
        is_tried: jax.Array,
        num_bits: int | jax.Array,
        own: Adjustments | None = None,
    ) -> Decided:
        drawn = list_draw.draw(self.row, listed, self.params, is_tried, self.needs, num_bits, own)
        tested = self.test.in_list(listed, drawn) if self.test else self._untested(drawn.token_id)
        return Decided(tested, drawn.kept, listed, drawn.known_mass)

    def _whole_row(self, is_wanted: jax.Array, known_mass: jax.Array, num_bits: jax.Array) -> Decided:
        token_id, kept = whole_row.draw(
            self.row, self.groups, self.params, is_wanted, self._needs_set, known_mass, num_bits
        )
        token_id = jnp.where(is_wanted, token_id, -1.0)
        tested = self.test.in_row(self.row, kept, token_id) if self.test else self._untested(token_id)
        return Decided(tested, kept, Shortlist.empty(), known_mass)

    def _undecided(self) -> Decided:
        return Decided(self._untested(filled(-1)), KeptSet.unknown(), Shortlist.empty(), filled(0))

    def _untested(self, token_id: jax.Array) -> Tested:
        return self.test.untested(token_id) if self.test else Tested(token_id, filled(0), filled(0))
