"""Decides rows from their shortlists, or says that it cannot. One chip and a mesh share this stage."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.pallas_kernels import cutoff, penalties, shortlist_draw, tiles
from tpu_spec.pallas_kernels.candidates import Candidates
from tpu_spec.pallas_kernels.logprobs import Distribution
from tpu_spec.pallas_kernels.rejection_sampling import RatioTest, Tested
from tpu_spec.pallas_kernels.requests import Plan, Requests
from tpu_spec.pallas_kernels.shortlist import DEPTH, Shortlist
from tpu_spec.pallas_kernels.tiles import Token, filled


class Needs(NamedTuple):
    """What each row needs, as masks. It follows from that row alone, so no neighbour changes its rounding."""

    draw: jax.Array
    adjusting: jax.Array  # bias or penalties
    masking: jax.Array
    ratio_test: jax.Array
    logprobs: jax.Array
    cutoff: jax.Array  # the exact kept set
    shortlist: jax.Array  # it is tried first

    @classmethod
    def of(cls, requests: Requests, plan: Plan, test: RatioTest | None) -> Self:
        params, draw, no_row = requests.work.params, requests.is_wanted, tiles.lanes() < 0
        if test is not None:
            draw &= test.is_reached
        ratio_test = no_row if test is None else draw & test.applies
        logprobs = draw & (requests.settings.num_logprobs >= 0)
        needs_cutoff = draw if plan.gives_cutoff else logprobs & plan.has_processed_logprobs
        adjusting, masking = draw & requests.is_adjusted, draw & requests.is_masked
        # A plain draw is quicker from the whole row, unless top-k or top-p must be checked.
        is_plain = ~(adjusting | ratio_test | needs_cutoff)
        keeps_few = (params.scale == 0) | (params.min_score > -jnp.inf)
        shortlist = draw & ((params.top_k > 0) | (params.top_p < 1) | (keeps_few & ~is_plain))
        shortlist &= penalties.fit_shortlist(requests, plan)
        return cls(draw, adjusting, masking, ratio_test, logprobs, needs_cutoff, shortlist)


class Tail(NamedTuple):
    """How to learn about the tokens that the shortlist leaves out."""

    clipped_mass_of: Callable[[Candidates], jax.Array]
    biased_logit: penalties.BiasedLogit
    draft_logits_of: Callable[[jax.Array, jax.Array], jax.Array]  # ids, and which are needed


class Selection(NamedTuple):
    tested: Tested  # its token is -1 where the shortlist proves too little, and then the rest means nothing
    known_mass: jax.Array  # the kept mass where the tail's pass gave it exactly, and 0 elsewhere
    cutoff: Token
    kept: Token  # stacks: the adjusted shortlist, with -inf outside the kept set

    @classmethod
    def nothing(cls, test: RatioTest | None) -> Self:
        tested = Tested(*[filled(-1)] * 3) if test is None else test.untested(filled(-1))
        return cls(tested, filled(0), Token.after_all(), Token(filled(-jnp.inf, DEPTH), filled(0, DEPTH)))


class Results(NamedTuple):
    """A kernel's answer: float32 tiles inside it, and [R] each outside. The stacks are [R, >=N] there."""

    token_id: jax.Array  # a token, or minus a status; 0 after a draft that `rejection` refused
    is_fallback: jax.Array  # the shortlist could not decide
    passes: jax.Array  # for `block`: the drafts before this row stand
    logprob: jax.Array
    rank: jax.Array
    draft_logprob: jax.Array  # for `block`, where a later row may put the draft in the token's place
    draft_rank: jax.Array
    best_logit: jax.Array  # these three only with `Plan.gives_cutoff`
    cutoff_logit: jax.Array
    cutoff_id: jax.Array
    top_token_ids: jax.Array
    top_logprobs: jax.Array

    @classmethod
    def of_tokens(cls, tested: Tested, is_fallback: jax.Array, test: RatioTest | None, plan: Plan) -> Self:
        passes = tiles.ones_where(test.passes(tested)) if test and test.is_block else filled(0)
        no_logprobs = [filled(-jnp.inf), filled(0)] * 2
        top = filled(-1, plan.num_logprob_tiles), filled(-jnp.inf, plan.num_logprob_tiles)
        scalars = tested.token_id, tiles.ones_where(is_fallback), passes, *no_logprobs, *[filled(0)] * 3
        return cls._make([*scalars, *top])

    def with_logprobs(
        self,
        distribution: Distribution,
        count: jax.Array,  # i32; -1 for none
        logit_and_rank: Callable[[jax.Array], tuple[jax.Array, jax.Array]],  # of a token
        test: RatioTest | None,
    ) -> Self:
        def of_token(token_id: jax.Array) -> tuple[jax.Array, jax.Array]:
            logit, rank = logit_and_rank(token_id)
            return tiles.select(
                count >= 0, (distribution.logprob(Token(logit, token_id)), rank), (self.logprob, self.rank)
            )

        (logprob, rank), (top_token_ids, top_logprobs) = (
            of_token(self.token_id),
            distribution.top_logprobs(count),
        )
        results = self._replace(
            logprob=logprob, rank=rank, top_token_ids=top_token_ids, top_logprobs=top_logprobs
        )
        if test and test.is_block:
            logprob, rank = of_token(test.draft.astype(jnp.float32))
            return results._replace(draft_logprob=logprob, draft_rank=rank)
        return results


def select(
    raw: Shortlist, tail: Tail, requests: Requests, needs: Needs, test: RatioTest | None, plan: Plan
) -> Selection:
    listed, adjusted, bits = raw, None, jnp.int32(plan.num_bits)
    if requests.tables is not None:
        is_adjusted = needs.adjusting & needs.shortlist
        any_adjusted = tiles.any_row(is_adjusted)

        def adjust() -> Shortlist:
            changed = penalties.adjust_shortlist(raw, requests, is_adjusted, tail.biased_logit)
            return tiles.select(is_adjusted, changed, raw)

        listed, bits = lax.cond(any_adjusted, adjust, lambda: raw), jnp.where(any_adjusted, 32, bits)
        adjusted = shortlist_draw.Adjusted(is_adjusted, requests.settings.num_biases.astype(jnp.float32))
    drawn = shortlist_draw.draw(
        listed, tail.clipped_mass_of, requests.work.params, needs.shortlist, bits, adjusted
    )
    token_id = jnp.where(needs.adjusting & ~needs.shortlist, -1.0, drawn.token_id)
    plain = Selection.nothing(test)._replace(known_mass=drawn.known_mass)
    plain = plain._replace(tested=plain.tested._replace(token_id=token_id))
    needs_kept_set = (needs.cutoff | needs.ratio_test) & (token_id >= 0)

    def with_kept_set() -> Selection:
        candidates, last = drawn.candidates, cutoff.in_shortlist(listed, drawn, needs_kept_set, bits)
        is_kept = tiles.ranked_by(listed.tokens, last) & candidates.include(listed.logits)
        kept = listed.tokens._replace(logit=jnp.where(is_kept, listed.logits, -jnp.inf))
        masses = candidates.masses(kept.logit)
        total, least, most = tiles.row_sum(masses), drawn.least_kept_mass, drawn.most_kept_mass
        # The first token left out has `total` before it, so it is cut whatever the kept mass really is.
        is_proven = (least == most) | (total >= candidates.params.top_p * most)
        # A tail of no weight is nothing to a ratio test, but its tokens do have logprobs.
        ends_in_list = (last.logit > -jnp.inf) | (
            candidates.scores(listed.bound) < candidates.params.min_score
        )
        is_proven &= ends_in_list | ~needs.cutoff
        tested = plain.tested
        if test is not None:
            is_tested = needs.ratio_test & needs_kept_set
            result = test.on_shortlist(
                token_id,
                listed.ids,
                masses / total,
                drawn.gumbel,
                lambda is_needed: tail.draft_logits_of(listed.ids, is_needed),
                is_tested,
            )
            tested = tiles.select(is_tested, result, tested)
        tested = tested._replace(token_id=jnp.where(needs_kept_set & ~is_proven, -1.0, tested.token_id))
        return Selection(tested, drawn.known_mass, last, kept)

    return tiles.if_any(needs_kept_set, with_kept_set, plain) if test or plan.finds_cutoff else plain
