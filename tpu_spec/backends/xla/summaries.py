"""Rows whose columns are spread over chips: each chip summarises its own, and one merges them and selects.

The best 128 tokens of each chip hold the best 128 of the row. They decide a row whose kept set lies among
them. A row with no filter is decided by each chip's own draw. Any other is a fallback row.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec import noise
from tpu_spec.backends import chunks
from tpu_spec.backends.batch import Batch, Drawn
from tpu_spec.backends.xla import adjust, rejection_sampling
from tpu_spec.backends.xla.filters import value_at
from tpu_spec.backends.xla.logprobs import Top, logprobs_of
from tpu_spec.backends.xla.row_blocks import row_sums
from tpu_spec.call import Options
from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.metadata.sampling_metadata import settings_of
from tpu_spec.results import Logprobs

_LISTED = 128


class _Drafter(NamedTuple):
    listed: jax.Array  # f32[R, 128]: its logits of the target's best tokens
    best: jax.Array  # f32[R], like the others
    total: jax.Array
    draft_logit: jax.Array  # -inf if the draft is on another chip


class _Summary(NamedTuple):
    adjusted: Top  # its total is NaN if the row has failed
    raw: Top | None  # for raw logprobs
    winner_logit: jax.Array  # f32[R]: the winner is this chip's draw with no filter
    winner_id: jax.Array  # i32[R]
    drafter: _Drafter | None

    @classmethod
    def of(cls, batch: Batch, first_id: jax.Array, start: Any, size: int, options: Options) -> Self:
        rows, columns, grammar_bitmask = batch.chunk(start, size)
        ids, meta, scale = first_id + jnp.arange(columns.shape[1]), batch.history(rows), _scale(rows.params)
        raw = jnp.where(ids < options.vocab_size, columns.astype(jnp.float32), -jnp.inf)
        logits = adjust.adjust_columns(raw, meta, grammar_bitmask, first_id)
        logits = adjust.ban_early_stops(logits, meta, first_id)  # if that leaves nothing, the row falls back
        top = _top(logits, scale, first_id)
        has_failed = jnp.isnan(logits).any(axis=1) | adjust.history_overflowed(meta)
        raw_top = drafter = None
        if options.logprobs_mode == "raw":
            wants_logprobs = jnp.any(settings_of(meta).num_logprobs >= 0)
            raw_top = lax.cond(wants_logprobs, lambda: _top(raw, jnp.ones_like(scale), first_id), lambda: top)
        if batch.draft_logits is not None:
            own = rejection_sampling.drafter_rows(batch.draft_logits, rows)
            own = jnp.where(ids < options.vocab_size, own, -jnp.inf)
            best = own.max(axis=1)
            drafter = _Drafter(
                jnp.take_along_axis(own, top.ids - first_id, axis=1, mode="clip"),
                best,
                row_sums(_masses(own, best, scale)),
                value_at(own, rows.draft - first_id),
            )
        winner_id = lax.cond(
            jnp.any(_has_no_filter(rows.params)),
            lambda: _winner((logits - top.logits[:, :1]) * scale, ids[None], rows.params),
            lambda: top.ids[:, 0],
        )
        top = top._replace(total=jnp.where(has_failed, jnp.nan, top.total))
        return cls(top, raw_top, value_at(logits, winner_id - first_id), winner_id, drafter)


def summarise(batch: Batch, first_id: jax.Array, options: Options) -> _Summary:
    def of_chunk(start: Any, size: int) -> _Summary:
        return _Summary.of(batch, first_id, start, size, options)

    multiple = batch.rows_per_request
    size = chunks.rows_per_chunk(options.max_chunk_bytes, batch.logits.shape[-1], batch.meta, multiple)
    shapes = jax.eval_shape(lambda: of_chunk(0, multiple))
    unused = jax.tree.map(lambda x: jnp.zeros((len(batch), *x.shape[1:]), x.dtype), shapes)
    return chunks.map_chunks(of_chunk, unused, batch.rows.is_wanted, size, multiple)


def select(parts: _Summary, batch: Batch, options: Options) -> Drawn:  # [R, chips, ...] each
    rows, scale = batch.rows, _scale(batch.rows.params)
    top, places = _merge(parts.adjusted, scale)
    best = top.logits[:, 0]
    is_kept, is_listed = _kept_set(top, rows.params)
    kept = jnp.where(is_kept, top.logits, -jnp.inf)
    kept_total, scores = row_sums(_masses(kept, best, scale)), (kept - best[:, None]) * scale
    is_unfiltered = _has_no_filter(rows.params) & ~is_listed
    is_decided, is_accepted = is_listed | is_unfiltered, jnp.zeros_like(is_listed)
    if (drafter := parts.drafter) is not None:
        p = _masses(kept, best, scale) / kept_total[:, None]
        listed = jnp.take_along_axis(drafter.listed.reshape(len(best), -1), places, axis=1)
        q_best, q_total = drafter.best.max(axis=1), _total(drafter.best, drafter.total, scale)[:, None]
        tested = rejection_sampling.test_drafts(
            p,
            _masses(listed, q_best, scale) / q_total,
            jnp.where(top.ids == rows.draft[:, None], p, 0.0).sum(axis=1),
            (_masses(drafter.draft_logit, q_best, scale) / q_total).max(axis=1),
            rows,
            batch.group_size,
            options.method == "block",
        )
        scores = jnp.where(tested.is_redrawn[:, None], tested.log_residual, scores)
        is_decided, is_accepted = is_listed | (is_unfiltered & (rows.draft < 0)), tested.is_accepted
    token_ids = jnp.where(
        is_unfiltered,
        _winner((parts.winner_logit - best[:, None]) * scale, parts.winner_id, rows.params),
        _winner(scores, top.ids, rows.params),
    )
    token_ids = jnp.where(is_accepted, rows.draft, token_ids)

    described = Top(kept, top.ids, jnp.where(is_unfiltered, top.total, kept_total))
    if parts.raw is not None:
        scale = jnp.ones_like(scale)
        described, _ = _merge(parts.raw, scale)
    logprobs, has_logprobs = _logprobs(described, scale, token_ids, batch)
    is_decided &= has_logprobs & jnp.isfinite(best) & ~jnp.isnan(top.total)
    return Drawn(token_ids, logprobs, (rows.is_wanted & ~is_decided).astype(jnp.int32))


def _top(logits: jax.Array, scale: jax.Array, first_id: jax.Array) -> Top:
    padded = jnp.pad(logits, ((0, 0), (0, max(_LISTED - logits.shape[1], 0))), constant_values=-jnp.inf)
    best, columns = lax.top_k(jnp.where(padded == 0, 0.0, padded), _LISTED)  # it would rank -0 below 0
    return Top(best, first_id + columns, row_sums(_masses(logits, best[:, 0], scale)))


def _merge(parts: Top, scale: jax.Array) -> tuple[Top, jax.Array]:
    """Also returns where each entry came from. Ties keep their order, which is that of their ids."""
    logits, places = lax.top_k(parts.logits.reshape(len(scale), -1), _LISTED)
    ids = jnp.take_along_axis(parts.ids.reshape(len(scale), -1), places, axis=1)
    return Top(logits, ids, _total(parts.logits[:, :, 0], parts.total, scale)), places


def _total(bests: jax.Array, totals: jax.Array, scale: jax.Array) -> jax.Array:  # [R, chips] each -> [R]
    terms = totals * _masses(bests, bests.max(axis=1), scale)
    return sum(terms.T[1:], terms[:, 0])  # in one order, whatever the batch's size


def _kept_set(top: Top, params: DrawParams) -> tuple[jax.Array, jax.Array]:  # bool[R, 128], bool[R]
    """Marks the kept tokens, and the rows whose kept set is sure to end in the list."""
    scale, min_score, top_p, top_k = (field[:, None] for field in params[:4])
    top_k, places = jnp.where(scale > 0, top_k, 1), jnp.arange(_LISTED)
    scores = (top.logits - top.logits[:, :1]) * scale
    is_candidate = (top.logits > -jnp.inf) & (scores >= min_score) & ((places < top_k) | (top_k == 0))
    has_all = ~is_candidate[:, -1:] | (top_k == _LISTED)
    running = jnp.cumsum(jnp.where(is_candidate, jnp.exp(scores), 0.0), axis=1)
    limit = top_p * jnp.where(has_all, running[:, -1:], top.total[:, None])
    before = jnp.pad(running[:, :-1], ((0, 0), (1, 0)))
    has_nucleus = (top_k == 0) & (min_score == -jnp.inf) & (top_p < 1) & (before[:, -1:] >= limit)
    return is_candidate & ((top_p == 1) | (before < limit) | (places == 0)), (has_all | has_nucleus)[:, 0]


def _logprobs(top: Top, scale: jax.Array, token_ids: jax.Array, batch: Batch) -> tuple[Logprobs, jax.Array]:
    """Also says in which rows the list was long enough."""
    count = settings_of(batch.meta).num_logprobs[batch.rows.request]
    chosen = jnp.where(top.ids == token_ids[:, None], top.logits, -jnp.inf).max(axis=1)
    padding = ((0, 0, 0), (0, batch.meta.capacities.max_logprobs - _LISTED, 0))
    fitted = top._replace(
        logits=lax.pad(top.logits, jnp.float32(-jnp.inf), padding),
        ids=lax.pad(top.ids, jnp.int32(-1), padding),
    )
    rank = (top.logits >= chosen[:, None]).sum(axis=1)
    is_listed = (chosen > top.logits[:, -1]) & (count <= _LISTED) & (top.logits[:, 0] < jnp.inf)
    return logprobs_of(fitted, scale, token_ids, chosen, rank, count), (count < 0) | is_listed


def _winner(scores: jax.Array, ids: jax.Array, params: DrawParams) -> jax.Array:  # [R, n] each -> i32[R]
    gumbel = noise.gumbel((params.key_left[:, None], params.key_right[:, None]), ids.astype(jnp.uint32))
    return jnp.take_along_axis(ids, jnp.argmax(scores + gumbel, axis=1, keepdims=True), axis=1)[:, 0]


def _masses(logits: jax.Array, best: jax.Array, scale: jax.Array) -> jax.Array:  # [R, n], [R], [R, 1]
    return jnp.where(logits == -jnp.inf, 0.0, jnp.exp((logits - best[:, None]) * scale))


def _has_no_filter(params: DrawParams) -> jax.Array:
    return (params.scale > 0) & (params.top_k == 0) & (params.top_p == 1) & (params.min_score == -jnp.inf)


def _scale(params: DrawParams) -> jax.Array:  # f32[R, 1]
    return jnp.where(params.scale > 0, params.scale, 1.0)[:, None]
