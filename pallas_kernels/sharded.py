"""Rows whose columns are spread over chips: each chip summarises its own, and one merges and selects.

A summary is a few tiles a row: the shortlist's entries, the draft logits of those tokens if there is a
drafter, the logits of the first 128 biased tokens, and a tile of `_Scalars`.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec import noise
from tpu_spec.noise import LANES
from tpu_spec.pallas_kernels import logprobs, masks, selection, shortlist, tiles, whole_row
from tpu_spec.pallas_kernels.candidates import mass
from tpu_spec.pallas_kernels.logits import RUN, RUN_TILES, Logits, tile_at, tile_of
from tpu_spec.pallas_kernels.logprobs import Distribution
from tpu_spec.pallas_kernels.rejection_sampling import Drafter, RatioTest
from tpu_spec.pallas_kernels.requests import PENALTY_TABLES, Plan, Requests, Scratch
from tpu_spec.pallas_kernels.selection import Needs, Results, Selection, Tail
from tpu_spec.pallas_kernels.shortlist import DEPTH, LOWEST_BOUND, Shortlist
from tpu_spec.pallas_kernels.tiles import Token, filled

_SENT = DEPTH - 1  # a lane's last place is always free


class _Scalars(NamedTuple):
    bound: jax.Array
    tail_mass: jax.Array  # of the unlisted tokens, with a token at the bound as 1
    best: jax.Array
    total: jax.Array  # of all tokens at the logprobs' scale, with the best as 1
    winner_logit: jax.Array  # the winner is the shard's own draw, for a row with no filter
    winner_column: jax.Array
    drafter_best: jax.Array
    drafter_total: jax.Array
    draft_logit: jax.Array


class _Routes(NamedTuple):
    """How a summary can decide each row. Neither is set for a row that must travel whole."""

    by_shortlist: jax.Array
    by_winners: jax.Array


def num_summary_tiles(plan: Plan, has_drafter: bool) -> int:
    return _SENT * (1 + (plan.num_bits == 32) + has_drafter) + 2


def summarise(given: list[Logits], requests: Requests, scratch: Scratch, plan: Plan) -> list[jax.Array]:
    source, row, params = given[0], scratch.row, requests.work.params
    # No shard knows which drafts will stand, so every position is summarised.
    test = (
        RatioTest(params, requests.own_draft, filled(1), True, Drafter.absent()) if len(given) > 1 else None
    )
    needs, has_tables = Needs.of(requests, plan, test), requests.tables is not None
    by_shortlist, by_winners = _routes(requests, needs, plan)
    is_wanted, nothing = by_shortlist | by_winners, filled(0)
    any_wanted, any_winner = tiles.any_row(is_wanted), tiles.any_row(by_winners)
    any_tail, any_total = (
        tiles.any_row(by_shortlist & (params.top_p < 1)),
        tiles.any_row(is_wanted & needs.logprobs),
    )
    any_masked = has_tables and tiles.any_row(is_wanted & needs.masking)
    any_biased = has_tables and tiles.any_row(by_shortlist & (requests.settings.num_biases > 0))

    def list_masked() -> Shortlist:
        row.rewrite(lambda _, run: run, source)
        masks.ban(row, requests, scratch.words)
        return shortlist.make(row)

    def biased_logits() -> jax.Array:
        requests.fetch("bias_ids")
        is_entry = tiles.lanes() < requests.settings.num_biases
        return row.each_at(
            requests.columns_of(jnp.where(is_entry, tile_at(requests.table("bias_ids"), 0), -1))
        )

    def summary() -> list[jax.Array]:
        list_raw = functools.partial(shortlist.make, source, copy_to=row)
        listed = lax.cond(any_masked, list_masked, list_raw) if has_tables else list_raw()
        bound, own = listed.bound, dataclasses.replace(row, num_tokens=source.num_runs * RUN)
        best = jnp.maximum(tiles.row_max(listed.logits), bound)

        def tail_mass() -> jax.Array:
            return own.sum(
                lambda _, run: jnp.where(run > bound, 0.0, mass(run, bound, params.scale)), unroll=32
            )

        def winner() -> Token:
            scale = _scale_or_one(params.scale)
            # A greedy row's winner leads its shortlist, if it has one.
            needs_pass = by_winners & ((params.scale > 0) | (best == bound))
            passed = tiles.if_any(
                needs_pass,
                lambda: whole_row.perturbed_argmax(
                    own, lambda _, run: (run - best) * scale, params, requests.work.first_id
                ),
                nothing,
            )
            column = jnp.where(needs_pass, passed, tiles.argmax(*listed.tokens)[1])
            return Token(row.at(column.astype(jnp.int32)), column)

        scale = _logprobs_scale(requests, plan)
        drafter, draft_logits = Drafter.absent(), []
        if test is not None:
            drafter, gathered = tiles.if_any(
                by_shortlist & needs.ratio_test,
                lambda: _summarise_drafter(given[1], listed, requests.columns_of(test.draft), params.scale),
                (drafter, listed.logits),
            )
            draft_logits = list(gathered[:_SENT])
        scalars = [
            bound,
            lax.cond(any_tail, tail_mass, lambda: nothing),
            best,
            lax.cond(
                any_total, lambda: own.sum(lambda _, run: mass(run, best, scale), unroll=32), lambda: nothing
            ),
            *lax.cond(any_winner, winner, lambda: Token(nothing, nothing)),
            *drafter,
        ]
        entries = shortlist.as_entries(listed.logits, tile_of(listed.ids), plan.num_bits == 16)
        biased = lax.cond(any_biased, biased_logits, lambda: nothing) if has_tables else nothing
        places = [_as_floats(field[place]) for field in entries for place in range(_SENT)]
        return [*places, *draft_logits, biased, tiles.in_lanes(scalars)]

    return lax.cond(any_wanted, summary, lambda: [nothing] * num_summary_tiles(plan, test is not None))


def select(summaries: Any, requests: Requests, scratch: Scratch, plan: Plan) -> Results:
    """`summaries[shard, tile]` loads a tile. The results mean nothing in a fallback row."""
    params, num_fields = requests.work.params, 1 + (plan.num_bits == 32)
    has_drafter = summaries.num_tiles > num_summary_tiles(plan, has_drafter=False)
    test = RatioTest.begin(requests, scratch.weight, plan.is_block) if has_drafter else None
    needs = Needs.of(requests, plan, test)
    by_shortlist, by_winners = _routes(requests, needs, plan)
    needs = needs._replace(shortlist=by_shortlist)
    any_shortlist, any_winner = tiles.any_row(by_shortlist), tiles.any_row(by_winners)
    any_adjusted = requests.tables is not None and tiles.any_row(by_shortlist & needs.adjusting)
    shards = range(summaries.num_shards)

    def entries_of(shard: Any) -> shortlist.Entry:  # stacks of the logits, the ids and the draft logits
        def field(index: int, free: float) -> jax.Array:
            return jnp.stack(
                [*(summaries[shard, index * _SENT + place] for place in range(_SENT)), filled(free)]
            )

        packed = (field(0, LOWEST_BOUND), *(_as_integers(field(i, 0)) for i in range(1, num_fields)))
        logits, tile_ids = shortlist.from_entries(packed)
        ids = shard * plan.num_columns + tile_ids * LANES + tiles.lanes()
        return logits, ids, *([field(num_fields, 0)] if has_drafter else [])

    def merge_next(index: Any, merged: list[shortlist.Entry]) -> list[shortlist.Entry]:
        return shortlist.merge_sorted(merged, shortlist.unstack(entries_of(index + 1)))

    with requests.fetching(PENALTY_TABLES, when=any_adjusted):
        loaded = [summaries[shard, summaries.num_tiles - 1] for shard in shards]
        parts = _Scalars._make(
            jnp.stack([tiles.lane(x, i) for x in loaded]) for i in range(len(_Scalars._fields))
        )
        merged = requests.loop(len(shards) - 1, merge_next, shortlist.unstack(entries_of(0)), unroll=1)
    logits, ids, *draft_logits = shortlist.stack(merged)
    raw = Shortlist.above(jnp.maximum(tiles.row_max(logits[-1]), jnp.max(parts.bound, axis=0)), logits, ids)
    best = jnp.max(parts.best, axis=0)
    if test is not None:
        top, total = _merge_masses(parts.drafter_best, parts.drafter_total, params.scale)
        test = test._replace(drafter=Drafter(top, total, jnp.max(parts.draft_logit, axis=0)))

    def clipped_mass_of(candidates: Any) -> jax.Array:
        def add_listed(shard: Any, masses: jax.Array) -> jax.Array:
            logits = entries_of(shard)[0]
            clipped = candidates.masses_without_min_p(jnp.minimum(logits, raw.bound))
            return masses + jnp.where(logits > LOWEST_BOUND, clipped, 0.0)

        tails = parts.tail_mass * candidates.masses_without_min_p(parts.bound)
        return tiles.row_sum(requests.loop(len(shards), add_listed, filled(0, DEPTH), unroll=8)) + jnp.sum(
            tails, axis=0
        )

    def from_shortlist() -> Selection:
        biased = functools.reduce(
            jnp.maximum, [summaries[shard, summaries.num_tiles - 2] for shard in shards]
        )
        # A token that a bias lifts into the list has no draft logit here. A NaN makes its row a fallback row.
        tail = Tail(
            clipped_mass_of,
            lambda index, _: tiles.take_lanes(biased, index),
            lambda _, is_needed: jnp.where(
                is_needed & (raw.logits == -jnp.inf), jnp.nan, jnp.where(is_needed, draft_logits[0], -jnp.inf)
            ),
        )
        return selection.select(raw, tail, requests, needs, test, plan)

    def from_winners() -> jax.Array:
        ids = parts.winner_column.astype(jnp.int32) + tiles.tile_indices(len(shards)) * plan.num_columns
        gumbel = jnp.where(
            params.scale > 0, noise.gumbel((params.key_left, params.key_right), ids.astype(jnp.uint32)), 0.0
        )
        scores = (parts.winner_logit - best) * _scale_or_one(params.scale) + gumbel
        is_sound = (best > LOWEST_BOUND) & (best < jnp.inf)
        return jnp.where(is_sound, tiles.argmax(scores, ids.astype(jnp.float32))[1], -1.0)

    tested, _, last_kept, kept = lax.cond(any_shortlist, from_shortlist, lambda: Selection.nothing(test))
    token_id = jnp.where(by_shortlist & ~jnp.isnan(tested.residual_mass), tested.token_id, -1.0)
    token_id = jnp.where(by_winners, lax.cond(any_winner, from_winners, lambda: token_id), token_id)
    if test is not None:
        scratch.weight[...] = tested.next_weight
    tested = tested._replace(token_id=jnp.where(needs.draw, token_id, 0.0))
    results = Results.of_tokens(tested, tested.token_id < 0, test, plan)
    if plan.gives_cutoff:
        last_kept = tiles.select(by_shortlist, last_kept, Token.after_all())
        best = jnp.where(by_shortlist, tiles.row_max(kept.logit), best)
        return results._replace(best_logit=best, cutoff_logit=last_kept.logit, cutoff_id=last_kept.id)
    num_logprobs = jnp.where(needs.logprobs & (token_id >= 0), requests.settings.num_logprobs, -1)

    def with_logprobs() -> Results:
        scale, is_filtered = _logprobs_scale(requests, plan), by_shortlist & plan.has_processed_logprobs
        listed = tiles.select(is_filtered, kept, raw.tokens)
        count = jnp.where(num_logprobs < 0, 0, jnp.maximum(num_logprobs, 1))
        top = logprobs.top_of_shortlist(listed, count, plan)
        kept_mass = tiles.row_sum(mass(listed.logit, logprobs.best_of(top).logit, scale))
        total = jnp.where(is_filtered, kept_mass, _merge_masses(parts.best, parts.total, scale)[1])

        def logit_and_rank(token_id: jax.Array) -> tuple[jax.Array, jax.Array]:
            logit = tiles.row_max(jnp.where(listed.id == token_id, listed.logit, -jnp.inf))
            return logit, tiles.row_count(listed.logit >= logit)

        full = results.with_logprobs(
            Distribution(top, jnp.log(total), scale), num_logprobs, logit_and_rank, test
        )
        is_short = (~is_filtered & (raw.size().astype(jnp.int32) < count)) | ~(full.logprob > -jnp.inf)
        if test and test.is_block:  # a draft that may stand needs its logprob too
            is_short |= (tested.next_weight > 0) & ~(full.draft_logprob > -jnp.inf)
        return full._replace(is_fallback=jnp.where((num_logprobs >= 0) & is_short, 1.0, full.is_fallback))

    return tiles.if_any(num_logprobs >= 0, with_logprobs, results)


def _routes(requests: Requests, needs: Needs, plan: Plan) -> _Routes:
    params = requests.work.params
    has_filter = (
        (params.top_k > 0) | (params.top_p < 1) | ((params.min_score > -jnp.inf) & (params.scale > 0))
    )
    is_plain = ~(has_filter | needs.adjusting | needs.ratio_test | (needs.cutoff & (params.scale == 0)))
    # A mask hides the raw logits from the shortlist.
    can_decide = needs.draw & (requests.settings.num_biases <= LANES)
    can_decide &= ~(needs.masking & needs.logprobs) | plan.has_processed_logprobs
    by_shortlist = needs.shortlist | (has_filter & ~needs.adjusting)
    return _Routes(can_decide & by_shortlist, can_decide & is_plain)


def _summarise_drafter(
    row: Logits, listed: Shortlist, draft_column: jax.Array, scale: jax.Array
) -> tuple[Drafter, jax.Array]:
    def keep(index: Any, run: jax.Array, gathered: list[jax.Array]) -> list[jax.Array]:
        for offset, tile in enumerate(run):
            gathered = [
                jnp.where(at == index * RUN_TILES + offset, tile, x)
                for at, x in zip(places, gathered, strict=True)
            ]
        return gathered

    places = list(tile_of(listed.ids[:_SENT]))
    gathered = row.fold(keep, [filled(0)] * _SENT, unroll=2)
    return Drafter.of(row, draft_column, scale), jnp.stack([*gathered, filled(0)])


def _merge_masses(bests: jax.Array, totals: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    best = jnp.max(bests, axis=0)
    return best, jnp.sum(jnp.where(bests == -jnp.inf, 0.0, totals * mass(bests, best, scale)), axis=0)


def _scale_or_one(scale: jax.Array) -> jax.Array:
    return jnp.where(scale > 0, scale, 1.0)


def _logprobs_scale(requests: Requests, plan: Plan) -> jax.Array:
    return _scale_or_one(requests.work.params.scale) if plan.has_processed_logprobs else filled(1)


def _as_floats(words: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(words, jnp.float32)


def _as_integers(words: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(words, jnp.int32)
