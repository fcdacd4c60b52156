"""What happens to eight whole rows: the draw, with masks, bias, penalties, logprobs and ratio tests.

A row with a filter tries its shortlist first. Where that proves too little it is a fallback row, and is
finished like a row with no filter: by passes over its float32 copy in VMEM.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from tpu_spec.metadata.draw_params import Status
from tpu_spec.pallas_kernels import cutoff, logprobs, masks, penalties, selection, shortlist, tiles, whole_row
from tpu_spec.pallas_kernels.candidates import Candidates, mass
from tpu_spec.pallas_kernels.logits import Logits, ids_of_run
from tpu_spec.pallas_kernels.logprobs import Distribution
from tpu_spec.pallas_kernels.rejection_sampling import Drafter, RatioTest, Tested, gather_marked
from tpu_spec.pallas_kernels.requests import PENALTY_TABLES, Plan, Requests, Scratch
from tpu_spec.pallas_kernels.selection import Needs, Results, Selection, Tail
from tpu_spec.pallas_kernels.shortlist import Shortlist
from tpu_spec.pallas_kernels.tiles import Token, filled


def draw(given: list[Logits], requests: Requests, scratch: Scratch, plan: Plan) -> Results:
    """`given` holds the target's logits, then the drafter's if there is one."""
    source, row, params = given[0], scratch.row, requests.work.params
    test = RatioTest.begin(requests, scratch.weight, plan.is_block) if len(given) > 1 else None
    needs, has_tables = Needs.of(requests, plan, test), requests.tables is not None
    num_logprobs = jnp.where(needs.logprobs, requests.settings.num_logprobs, -1)
    has_raw_logprobs = not plan.finds_cutoff

    # Conditions that are known together are worked out together, because each takes a while to arrive.
    any_shortlist = tiles.any_row(needs.shortlist)
    any_raw_logprobs = has_raw_logprobs and tiles.any_row(needs.logprobs)
    any_masked = has_tables and tiles.any_row(needs.masking)
    any_adjusted = has_tables and tiles.any_row(needs.adjusting)
    lists_first = any_raw_logprobs | (any_shortlist & jnp.logical_not(any_masked))

    def copy_with_maxima() -> Shortlist:
        whole_row.keep_group_maxima(source, scratch.groups.maxima, copy_to=row)
        return Shortlist.empty()

    with requests.fetching(PENALTY_TABLES, when=any_adjusted):
        raw = lax.cond(lists_first, lambda: shortlist.make(source, copy_to=row), copy_with_maxima)
    if has_raw_logprobs:
        distribution = lax.cond(
            any_raw_logprobs,
            lambda: _raw_distribution(raw, scratch, num_logprobs, plan),
            lambda: Distribution.empty(plan),
        )
    if has_tables:
        pl.when(any_masked)(lambda: masks.ban(row, requests, scratch.words))
    if test is not None:
        drafter = tiles.if_any(
            needs.ratio_test, lambda: Drafter.of(given[1], test.draft, params.scale), test.drafter
        )
        test = test._replace(drafter=drafter)

    def from_shortlist() -> Selection:
        listed = lax.cond(any_masked, lambda: shortlist.make(row), lambda: raw) if has_tables else raw
        tail = Tail(
            lambda of: row.sum(lambda _, run: of.masses_without_min_p(jnp.minimum(run, listed.bound))),
            lambda _, token_id: jnp.where(row.holds(token_id), row.tiles_at(token_id)[0], -jnp.inf),
            lambda ids, is_needed: gather_marked(given[1], ids, is_needed),
        )
        selected = selection.select(listed, tail, requests, needs, test, plan)
        return selected._replace(kept=tiles.row_max(selected.kept.logit))

    nothing = Selection.nothing(test)._replace(kept=filled(0))
    tested, known_mass, last_kept, best = lax.cond(any_shortlist, from_shortlist, lambda: nothing)
    is_left = needs.draw & (tested.token_id < 0)
    needs_filter = (needs.cutoff & plan.has_processed_logprobs) | (is_left & needs.ratio_test)
    needs_adjusted_row = needs.adjusting & (is_left | needs_filter)
    any_left = tiles.any_row(is_left)
    any_adjusted_row = has_tables and tiles.any_row(needs_adjusted_row)
    num_distinct = 0 * tiles.lanes()
    if has_tables:
        num_distinct = lax.cond(
            any_adjusted_row,
            lambda: penalties.adjust_row(row, requests, needs_adjusted_row, scratch.words),
            lambda: num_distinct,
        )

    def from_whole_row() -> tuple[jax.Array, Token, jax.Array]:
        is_stale = lists_first | any_masked | any_adjusted_row
        pl.when(is_stale)(lambda: whole_row.keep_group_maxima(row, scratch.groups.maxima))
        num_bits = jnp.where(any_adjusted_row, 32, plan.num_bits)
        surveyed = whole_row.survey(row, scratch.groups, params, is_left, known_mass, num_bits)
        token_id = whole_row.draw(row, scratch.groups, surveyed, is_left)
        token_id = jnp.where(num_distinct > plan.max_distinct_outputs, -float(Status.HISTORY_FULL), token_id)
        last = Token.after_all()
        if test or plan.finds_cutoff:
            is_cut = (needs.cutoff | needs.ratio_test) & surveyed.is_random
            is_cut &= (params.top_k > 0) | (params.top_p < 1)
            found = tiles.if_any(is_cut, lambda: cutoff.in_row(row, surveyed, is_cut, num_bits), last)
            last = tiles.select(is_cut, found, last)
        found_in_row = token_id, last, surveyed.candidates.best
        return tiles.select(is_left, found_in_row, (tested.token_id, last_kept, best))

    token_id, last_kept, best = lax.cond(any_left, from_whole_row, lambda: (tested.token_id, last_kept, best))
    tested = tested._replace(token_id=token_id)

    if test or plan.has_processed_logprobs:
        needs_filter &= token_id >= 0
        scale = jnp.where(params.scale > 0, params.scale, 1.0)
        top = jnp.where(best == jnp.inf, 0.0, best)

        def filtered_total() -> jax.Array:
            # The row's own value of the cutoff, which rounding may set apart from the shortlist's.
            logit = jnp.where(
                is_left | (last_kept.logit == -jnp.inf),
                last_kept.logit,
                row.at(last_kept.id.astype(jnp.int32)),
            )
            _filter(row, Candidates(params, best, logit), last_kept.id, token_id)
            return row.sum(lambda _, run: mass(run, top, scale))

        total = tiles.if_any(needs_filter, filtered_total, filled(1))
    if test is not None:
        is_tested = needs_filter & is_left & needs.ratio_test

        def test_on_row() -> Tested:
            return test.on_row(
                token_id, row, lambda logits: mass(logits, top, scale) / total, given[1], is_tested
            )

        untested = tiles.select(is_left, test.untested(token_id), tested)
        tested = tiles.select(is_tested, tiles.if_any(is_tested, test_on_row, tested), untested)
        scratch.weight[...] = tested.next_weight

    tested = tested._replace(token_id=jnp.where(needs.draw, tested.token_id, 0.0))
    results = Results.of_tokens(tested, needs.shortlist & is_left, test, plan)
    if plan.gives_cutoff:
        return results._replace(best_logit=best, cutoff_logit=last_kept.logit, cutoff_id=last_kept.id)
    num_logprobs = jnp.where(tested.token_id >= 0, num_logprobs, -1)

    def raw_logit_and_rank(token_id: jax.Array) -> tuple[jax.Array, jax.Array]:
        logit = source.at(token_id.astype(jnp.int32))
        is_listed = (logit > raw.bound) | (num_logprobs < 0) | (token_id < 0)
        in_row = tiles.if_any(~is_listed, lambda: source.count(lambda _, run: run >= logit), logit)
        return logit, jnp.where(is_listed, tiles.row_count(raw.logits >= logit), in_row)

    def processed_logit_and_rank(token_id: jax.Array) -> tuple[jax.Array, jax.Array]:
        logit = row.at(token_id.astype(jnp.int32))
        return logit, row.count(lambda _, run: run >= logit)

    def with_logprobs() -> Results:
        if has_raw_logprobs:
            return results.with_logprobs(distribution, num_logprobs, raw_logit_and_rank, test)
        count = jnp.where(num_logprobs < 0, 0, jnp.maximum(num_logprobs, 1))
        processed = Distribution(
            logprobs.top_of_row(row, scratch.groups.maxima, count, plan), jnp.log(total), scale
        )
        return results.with_logprobs(processed, num_logprobs, processed_logit_and_rank, test)

    return tiles.if_any(num_logprobs >= 0, with_logprobs, results)


def adjust(given: list[Logits], requests: Requests, scratch: Scratch, plan: Plan) -> Logits:
    """Returns the rows after masks, bias and penalties. They may be a shard's."""
    with requests.fetching(PENALTY_TABLES, when=tiles.any_row(requests.is_adjusted)):
        scratch.row.rewrite(lambda _, run: run, given[0])
    masks.ban(scratch.row, requests, scratch.words)
    penalties.adjust_row(scratch.row, requests, requests.is_adjusted, scratch.words)
    return scratch.row


def _raw_distribution(raw: Shortlist, scratch: Scratch, num_logprobs: jax.Array, plan: Plan) -> Distribution:
    count = jnp.where(num_logprobs < 0, 0, jnp.maximum(num_logprobs, 1))
    is_listed = raw.size().astype(jnp.int32) >= count
    any_unlisted = tiles.any_row(~is_listed)
    top = lax.cond(
        any_unlisted,
        lambda: logprobs.top_of_row(scratch.row, scratch.groups.maxima, count, plan),
        lambda: logprobs.top_of_shortlist(raw.tokens, count, plan),
    )
    best = logprobs.best_of(top).logit
    return Distribution(top, jnp.log(scratch.row.sum(lambda _, run: mass(run, best, filled(1)))), filled(1))


def _filter(row: Logits, candidates: Candidates, last_id: jax.Array, token_id: jax.Array) -> None:
    """Leaves -inf outside the kept set. The drawn token always counts as kept."""
    keeps_one = (candidates.params.scale == 0) | (candidates.best == jnp.inf)
    last = Token(
        jnp.where(keeps_one, jnp.inf, candidates.floor), jnp.where(keeps_one, -1, last_id.astype(jnp.int32))
    )
    token, min_score = token_id.astype(jnp.int32), candidates.params.min_score
    own_logit = jnp.where(candidates.best == jnp.inf, 0.0, row.at(token))

    def kept(index: jax.Array, run: jax.Array) -> jax.Array:
        is_kept = tiles.ranked_by(Token(run, ids_of_run(index)), last) & (candidates.scores(run) >= min_score)
        return jnp.where(is_kept, run, -jnp.inf)

    row.rewrite(kept)
    row.edit(jnp.where(tiles.lanes() == 0, token, -1), None, lambda _: own_logit, per_trip=1)
