"""Every rule in its order, on whole rows in float32."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core.call import Options
from tpu_spec.core.results import Logprobs
from tpu_spec.metadata.draw_params import Status
from tpu_spec.metadata.sampling_metadata import settings_of
from tpu_spec.sampler.backends.batch import Batch, Drawn, LogitRows
from tpu_spec.sampler.backends.xla import adjust, filters, rejection_sampling
from tpu_spec.sampler.backends.xla.draw import draw
from tpu_spec.sampler.backends.xla.logprobs import compute_logprobs
from tpu_spec.sampler.backends.xla.row_blocks import row_sums


def draw_chunk(batch: Batch, options: Options, start: Any, size: int) -> Drawn:
    rows, raw, grammar_bitmask = batch.chunk(start, size)
    raw, meta = raw[:, : options.vocab_size], batch.history(rows)
    adjusted = adjust.adjust_logits(raw.astype(jnp.float32), meta, grammar_bitmask)
    has_overflowed = adjust.history_overflowed(meta)
    if batch.draft_logits is None:
        token_ids = draw(adjusted, rows.params, options.vocab_size)
    else:
        token_ids = _tested_tokens(adjusted, batch.draft_logits, rows, has_overflowed, options)
    token_ids = jnp.where(has_overflowed, -Status.HISTORY_FULL, token_ids)
    wanted, width = settings_of(meta).num_logprobs, meta.capacities.max_logprobs

    def with_logprobs() -> Logprobs:
        if options.logprobs_mode == "raw":
            return compute_logprobs(raw.astype(jnp.float32), None, token_ids, wanted, width)
        return compute_logprobs(adjusted, rows.params, token_ids, wanted, width)

    logprobs = lax.cond(jnp.any(wanted >= 0), with_logprobs, lambda: Logprobs.empty(wanted.shape, width))
    return Drawn(token_ids, logprobs, jnp.zeros_like(token_ids))


def _tested_tokens(
    adjusted: jax.Array,  # f32[R, V]
    draft_logits: jax.Array,  # [B, K, >=V]
    rows: LogitRows,
    has_failed: jax.Array,  # bool[R]
    options: Options,
) -> jax.Array:  # i32[R]
    drafter = rejection_sampling.drafter_rows(draft_logits, rows)[:, : options.vocab_size]
    p = _softmax(filters.kept_scores(adjusted, rows.params))
    q = _softmax((drafter - drafter.max(axis=1, keepdims=True)) * rows.params.scale[:, None])
    p_draft = jnp.where(has_failed, jnp.nan, filters.value_at(p, rows.draft))
    q_draft, rows_per_request = filters.value_at(q, rows.draft), draft_logits.shape[1] + 1
    tested = rejection_sampling.test_drafts(
        p, q, p_draft, q_draft, rows, rows_per_request, options.method == "block"
    )
    logits = jnp.where(tested.is_redrawn[:, None], tested.log_residual, adjusted)
    params = jax.tree.map(
        lambda a, b: jnp.where(tested.is_redrawn, a, b), rows.params.unfiltered(), rows.params
    )
    return jnp.where(tested.is_accepted, rows.draft, draw(logits, params, options.vocab_size))


def draw_drafts(batch: Batch, options: Options) -> Drawn:
    """A drafter has no grammar and no logprobs."""
    logits = lax.cond(
        adjust.needs_adjusting(batch),
        lambda x: adjust.adjust_logits(x, batch.meta, None),
        lambda x: x,
        batch.logits.astype(jnp.float32),
    )
    params = batch.rows.params
    if options.keeps_logits:
        # Filter first and draw without filters, so that the stored logits are the very ones drawn from.
        logits = jnp.where(filters.kept_scores(logits, params) > -jnp.inf, logits, -jnp.inf)
        params = params.unfiltered()._replace(scale=params.scale)
    token_ids = draw(logits, params, options.vocab_size)
    return batch.nothing_drawn()._replace(
        token_ids=token_ids, kept_logits=logits if options.keeps_logits else None
    )


def _softmax(scores: jax.Array) -> jax.Array:
    masses = jnp.exp(scores)
    return masses / row_sums(masses)[:, None]
