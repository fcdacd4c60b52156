"""Every rule in its order, on whole rows in float32: what comes before the draw, and what comes after."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.backends.batch import Batch, Drawn, Rows
from tpu_spec.backends.xla import adjust, filters, rejection_sampling
from tpu_spec.backends.xla.logprobs import compute_logprobs
from tpu_spec.backends.xla.row_blocks import row_sums
from tpu_spec.call import Options
from tpu_spec.metadata.draw_params import DrawParams, Status
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, settings_of
from tpu_spec.results import Answer, Logprobs, SampleOutput


class Chunk(NamedTuple):
    """Rows that are ready for a draw from `logits` with `params`."""

    logits: jax.Array  # f32[R, V]
    params: DrawParams
    accepted: jax.Array | None  # i32[R]: the draft where it has passed its test, and else -1
    rows: Rows
    meta: TPUSupportedSamplingMetadata  # R rows
    raw: jax.Array  # [R, V]
    adjusted: jax.Array  # f32[R, V]


def prepare(batch: Batch, start: Any, size: int, options: Options) -> Chunk:
    rows, raw, grammar_bitmask = batch.chunk(start, size)
    raw, meta = raw[:, : options.vocab_size], batch.history(rows)
    adjusted = adjust.adjust_logits(raw.astype(jnp.float32), meta, grammar_bitmask)
    if batch.draft_logits is None:
        return Chunk(adjusted, rows.params, None, rows, meta, raw, adjusted)
    drafter = rejection_sampling.drafter_rows(batch.draft_logits, rows)[:, : options.vocab_size]
    p = _softmax(filters.kept_scores(adjusted, rows.params))
    q = _softmax((drafter - drafter.max(axis=1, keepdims=True)) * rows.params.scale[:, None])
    p_draft = jnp.where(adjust.history_overflowed(meta), jnp.nan, filters.value_at(p, rows.draft))
    tested = rejection_sampling.test_drafts(
        p, q, p_draft, filters.value_at(q, rows.draft), rows, batch.group_size, options.method == "block"
    )
    logits = jnp.where(tested.is_redrawn[:, None], tested.log_residual, adjusted)
    params = jax.tree.map(
        lambda a, b: jnp.where(tested.is_redrawn, a, b), rows.params.unfiltered(), rows.params
    )
    return Chunk(logits, params, jnp.where(tested.is_accepted, rows.draft, -1), rows, meta, raw, adjusted)


def finish(chunk: Chunk, token_ids: jax.Array, options: Options) -> Drawn:
    if chunk.accepted is not None:
        token_ids = jnp.where(chunk.accepted >= 0, chunk.accepted, token_ids)
    token_ids = jnp.where(adjust.history_overflowed(chunk.meta), -Status.HISTORY_FULL, token_ids)
    wanted, width = settings_of(chunk.meta).num_logprobs, chunk.meta.capacities.max_logprobs

    def with_logprobs() -> Logprobs:
        if options.logprobs_mode == "raw":
            return compute_logprobs(chunk.raw.astype(jnp.float32), None, token_ids, wanted, width)
        return compute_logprobs(chunk.adjusted, chunk.rows.params, token_ids, wanted, width)

    logprobs = lax.cond(jnp.any(wanted >= 0), with_logprobs, lambda: Logprobs.empty(wanted.shape, width))
    return Drawn(token_ids, logprobs, jnp.zeros_like(token_ids))


def prepare_drafts(batch: Batch, options: Options) -> tuple[jax.Array, DrawParams]:  # f32[B, V]
    """A drafter has no grammar and no logprobs."""
    logits = lax.cond(
        adjust.needs_adjusting(settings_of(batch.meta), None),
        lambda x: adjust.adjust_logits(x, batch.meta, None),
        lambda x: x,
        batch.logits.astype(jnp.float32),
    )
    params = batch.rows.params
    if not options.keeps_logits:
        return logits, params
    # Filter first and draw without filters, so that the stored logits are the very ones drawn from.
    logits = jnp.where(filters.kept_scores(logits, params) > -jnp.inf, logits, -jnp.inf)
    return logits, params.unfiltered()._replace(scale=params.scale)


def finish_drafts(batch: Batch, logits: jax.Array, token_ids: jax.Array, options: Options) -> Answer:
    nothing = batch.nothing_drawn()
    output = SampleOutput(jnp.maximum(token_ids, -1), jnp.maximum(-token_ids, 0), nothing.logprobs)
    return Answer(output, nothing.is_fallback, logits if options.keeps_logits else None)


def _softmax(scores: jax.Array) -> jax.Array:
    masses = jnp.exp(scores)
    return masses / row_sums(masses)[:, None]
