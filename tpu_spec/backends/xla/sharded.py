"""Rows whose columns are spread over chips: each chip summarises its own, and one merges and selects.

The best 128 tokens of each shard hold the best 128 of the row. A row whose kept set lies among those, or that
has no filter, is decided from them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec import noise
from tpu_spec.backends.batch import Batch, Cutoff, Drawn
from tpu_spec.backends.xla import adjust, logprobs
from tpu_spec.backends.xla.rejection_sampling import test_drafts
from tpu_spec.backends.xla.row_blocks import row_sums
from tpu_spec.backends.xla.whole_rows import cutoff_of, floats_of, logit_of
from tpu_spec.call import Options
from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.noise import LANES
from tpu_spec.results import Logprobs


class _Scalars(NamedTuple):
    """A total is the sum of exp((logit - the shard's best) * scale)."""

    total: jax.Array  # NaN if the row has failed
    raw_total: jax.Array
    winner_logit: jax.Array  # the winner is the shard's own draw, for a row with no filter
    winner_id: jax.Array
    drafter_best: jax.Array
    drafter_total: jax.Array
    draft_logit: jax.Array


def summarise(batch: Batch, options: Options) -> jax.Array:  # f32[6, R, 128]
    """Returns the best logits and their ids, those before adjusting, the drafter's logits, and `_Scalars`."""
    raw, params, first_id = (
        floats_of(batch.logits, batch, options),
        batch.rows.params,
        batch.shard and batch.shard.first_id,
    )
    logits, has_failed = adjust.adjust(raw, batch)
    scale, zeros = _scale_or_one(params), jnp.zeros(len(raw))

    def best_of(logits: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        padded = jnp.pad(logits, ((0, 0), (0, max(LANES - logits.shape[1], 0))), constant_values=-jnp.inf)
        best, columns = lax.top_k(jnp.where(padded == 0, 0.0, padded), LANES)  # it would rank -0 below 0
        return best, columns, row_sums(_masses(logits, best[:, :1], scale))

    def winner() -> jax.Array:
        gumbel = _gumbel(params, first_id + jnp.arange(logits.shape[1]))
        return jnp.argmax((logits - best[:, :1]) * scale + gumbel, axis=1)

    listed = best, columns, total = best_of(logits, scale)
    wants_raw = jnp.any(batch.rows.settings.num_logprobs >= 0) & (options.logprobs_mode == "raw")
    raw_best, raw_columns, raw_total = lax.cond(
        wants_raw, lambda: best_of(raw, jnp.ones_like(scale)), lambda: listed
    )
    column = lax.cond(jnp.any(_has_no_filter(params)), winner, lambda: columns[:, 0])
    draft_logits, drafter_scalars = best, [zeros] * 3
    if batch.draft_logits is not None:
        drafter = floats_of(batch.draft_logits, batch, options)
        draft_logits, top = jnp.take_along_axis(drafter, columns, axis=1, mode="clip"), drafter.max(axis=1)
        draft_logit = logit_of(drafter, batch.rows.own_draft - first_id)
        drafter_scalars = [top, row_sums(_masses(drafter, top[:, None], scale)), draft_logit]
    scalars = [jnp.where(has_failed, jnp.nan, total), raw_total, logit_of(logits, column), first_id + column]
    in_lanes = jnp.stack([*scalars, *drafter_scalars], axis=1, dtype=jnp.float32)
    tiles = [best, first_id + columns, raw_best, first_id + raw_columns, draft_logits]
    return jnp.stack([*tiles, jnp.pad(in_lanes, ((0, 0), (0, LANES - in_lanes.shape[1])))], dtype=jnp.float32)


def select(summaries: jax.Array, batch: Batch, options: Options) -> Drawn:  # f32[shards, 6, R, 128]
    """The results mean nothing in a fallback row."""
    params, scale = batch.rows.params, _scale_or_one(batch.rows.params)
    tiles = summaries.transpose(1, 2, 0, 3)  # [6, R, shards, 128]
    parts = _Scalars._make(jnp.moveaxis(tiles[5, :, :, : len(_Scalars._fields)], 2, 0))  # [R, shards] each
    logits, ids, draft_logits = _merge(tiles[0], tiles[1], tiles[4])
    best = logits[:, :1]
    total = _merge_totals(tiles[0, :, :, 0], parts.total, scale)
    is_kept, is_decided = _kept_set(logits, total, params)
    kept = jnp.where(is_kept, logits, -jnp.inf)
    kept_total, scores = row_sums(_masses(kept, best, scale))[:, None], (kept - best) * scale
    is_plain = _has_no_filter(params) & ~is_decided
    is_decided, is_accepted = is_decided | is_plain, jnp.zeros_like(is_plain)
    if options.has_draft_logits:
        top, draft = parts.drafter_best.max(axis=1, keepdims=True), batch.rows.own_draft
        drafter_total = _merge_totals(parts.drafter_best, parts.drafter_total, scale)
        p, q = _masses(kept, best, scale) / kept_total, _masses(draft_logits, top, scale) / drafter_total
        q_draft = _masses(parts.draft_logit.max(axis=1, keepdims=True), top, scale) / drafter_total
        p_draft = jnp.where(ids == draft[:, None], p, 0.0).sum(axis=1)
        residual, is_redrawn, is_accepted = test_drafts(
            p, q, p_draft, q_draft[:, 0], batch, options.method == "block"
        )
        scores, is_decided = (
            jnp.where(is_redrawn[:, None], residual, scores),
            is_decided & ~(is_plain & (draft >= 0)),
        )

    def winner(scores: jax.Array, ids: jax.Array) -> jax.Array:
        return logit_of(ids, jnp.argmax(scores + _gumbel(params, ids), axis=1)).astype(jnp.int32)

    token_ids = jnp.where(
        is_plain, winner((parts.winner_logit - best) * scale, parts.winner_id), winner(scores, ids)
    )
    token_ids = jnp.where(is_accepted, batch.rows.own_draft, token_ids)
    cutoff = jax.tree.map(
        lambda a, b: jnp.where(is_plain, a, b),
        Cutoff(best[:, 0], -jnp.inf, 0),
        cutoff_of(kept, ids.astype(jnp.int32)),
    )
    if options.logprobs_mode == "raw":
        ones = jnp.ones_like(scale)
        described = (
            *_merge(tiles[2], tiles[3]),
            _merge_totals(tiles[2, :, :, 0], parts.raw_total, ones),
            ones,
        )
    else:
        described = (kept, ids, jnp.where(is_plain[:, None], total, kept_total), scale)
    logprobs, has_logprobs = _logprobs(
        *described, token_ids, batch.rows.settings.num_logprobs, options.max_logprobs
    )
    is_decided &= has_logprobs & jnp.isfinite(best[:, 0]) & ~jnp.isnan(total[:, 0])
    is_fallback = (batch.rows.is_wanted & ~is_decided).astype(jnp.int32)
    return Drawn(token_ids, logprobs, is_fallback, cutoff if options.keeps_logits else None)


def _kept_set(logits: jax.Array, total: jax.Array, params: DrawParams) -> tuple[jax.Array, jax.Array]:
    """Marks the kept tokens of a sorted list, and the rows whose kept set is sure to end in it."""
    scale, min_score, top_p, top_k = (field[:, None] for field in params[:4])
    top_k, places = jnp.where(scale > 0, top_k, 1), jnp.arange(LANES)
    scores = (logits - logits[:, :1]) * scale
    is_candidate = (logits > -jnp.inf) & (scores >= min_score) & ((places < top_k) | (top_k == 0))
    has_all = ~is_candidate[:, -1:] | (top_k == LANES)
    running = jnp.cumsum(jnp.where(is_candidate, jnp.exp(scores), 0.0), axis=1)
    limit = top_p * jnp.where(has_all, running[:, -1:], total)
    before = jnp.pad(running[:, :-1], ((0, 0), (1, 0)))
    has_nucleus = (top_k == 0) & (min_score == -jnp.inf) & (top_p < 1) & (before[:, -1:] >= limit)
    return is_candidate & ((top_p == 1) | (before < limit) | (places == 0)), (has_all | has_nucleus)[:, 0]


def _logprobs(
    logits: jax.Array,
    ids: jax.Array,
    total: jax.Array,
    scale: jax.Array,
    token_ids: jax.Array,
    count: jax.Array,
    width: int,
) -> tuple[Logprobs, jax.Array]:
    """Also says in which rows the list was long enough."""
    ids = ids.astype(jnp.int32)
    chosen = jnp.where(ids == token_ids[:, None], logits, -jnp.inf).max(axis=1, keepdims=True)
    top = (
        lax.pad(x, jnp.array(fill, x.dtype), ((0, 0, 0), (0, width - LANES, 0)))
        for x, fill in ((logits, -jnp.inf), (ids, -1))
    )
    top_logits, top_ids = top
    found = logprobs.of_top(
        top_logits, top_ids, total, scale, chosen, (logits >= chosen).sum(axis=1), token_ids, count
    )
    is_listed = (chosen[:, 0] > logits[:, -1]) & (count <= LANES) & (logits[:, 0] < jnp.inf)
    return found, (count < 0) | is_listed


def _merge(logits: jax.Array, *others: jax.Array) -> tuple[jax.Array, ...]:  # [R, shards, 128] -> [R, 128]
    """Ties keep their order, which is that of their ids."""
    best, places = lax.top_k(logits.reshape(len(logits), -1), LANES)
    return best, *(jnp.take_along_axis(x.reshape(len(x), -1), places, axis=1) for x in others)


def _merge_totals(
    bests: jax.Array, totals: jax.Array, scale: jax.Array
) -> jax.Array:  # [R, shards] -> [R, 1]
    terms = totals * _masses(bests, bests.max(axis=1, keepdims=True), scale)
    return sum(terms.T[1:], terms[:, 0])[:, None]  # in one order, whatever the batch's size


def _masses(logits: jax.Array, best: jax.Array, scale: jax.Array) -> jax.Array:
    return jnp.where(logits == -jnp.inf, 0.0, jnp.exp((logits - best) * scale))


def _gumbel(params: DrawParams, ids: jax.Array) -> jax.Array:
    return noise.gumbel((params.key_left[:, None], params.key_right[:, None]), ids.astype(jnp.uint32))


def _has_no_filter(params: DrawParams) -> jax.Array:
    return (params.scale > 0) & (params.top_k == 0) & (params.top_p == 1) & (params.min_score == -jnp.inf)


def _scale_or_one(params: DrawParams) -> jax.Array:  # f32[R, 1]
    return jnp.where(params.scale > 0, params.scale, 1.0)[:, None]
