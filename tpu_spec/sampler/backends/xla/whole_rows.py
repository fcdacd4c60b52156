"""Every rule in its order, on whole rows in float32."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core.call import Options
from tpu_spec.core.results import Logprobs
from tpu_spec.metadata.draw_params import Status
from tpu_spec.metadata.sampling_metadata import settings_of
from tpu_spec.sampler.backends.batch import Batch, Drawn
from tpu_spec.sampler.backends.xla import adjust, filters
from tpu_spec.sampler.backends.xla.draw import draw
from tpu_spec.sampler.backends.xla.logprobs import compute_logprobs
from tpu_spec.sampler.backends.xla.rejection_sampling import tested_tokens


def draw_chunk(batch: Batch, options: Options, start: Any, size: int) -> Drawn:
    rows, raw, grammar_bitmask = batch.chunk(start, size)
    raw, meta = raw[:, : options.vocab_size], batch.history(rows)
    adjusted = adjust.adjust_logits(raw.astype(jnp.float32), meta, grammar_bitmask)
    has_overflowed = adjust.history_overflowed(meta)
    if batch.draft_logits is None:
        token_ids = draw(adjusted, rows.params, options.vocab_size)
    else:
        token_ids = tested_tokens(adjusted, batch.draft_logits, rows, has_overflowed, options)
    token_ids = jnp.where(has_overflowed, -Status.HISTORY_FULL, token_ids)

    def kept_tokens() -> jax.Array:
        # The draw may have rounded the nucleus's edge the other way, so its token always counts as kept.
        is_drawn = jnp.arange(options.vocab_size) == token_ids[:, None]
        return (filters.kept_scores(adjusted, rows.params) > -jnp.inf) | is_drawn

    is_kept, sampling_mask = None, None
    if batch.mask_capacity:
        is_kept = kept_tokens() & (token_ids >= 0)[:, None]
        sampling_mask = _ascending_ids(is_kept, batch.mask_capacity)

    def with_logprobs() -> Logprobs:
        logits, scale = raw.astype(jnp.float32), jnp.ones((size, 1))
        if options.logprobs_are_processed:
            is_greedy = rows.params.scale[:, None] == 0
            is_described = kept_tokens() if is_kept is None else is_kept
            is_described |= is_greedy & options.greedy_logprobs_keep_all
            logits = jnp.where(is_described, adjusted, -jnp.inf)
            scale = jnp.where(is_greedy, 1.0, rows.params.scale[:, None])
        return compute_logprobs(logits, scale, token_ids, meta, as_logits=options.logprobs_are_logits)

    logprobs = lax.cond(
        jnp.any(settings_of(meta).num_logprobs >= 0),
        with_logprobs,
        lambda: Logprobs.empty(token_ids.shape, meta.capacities.max_logprobs),
    )
    return Drawn(token_ids, logprobs, jnp.zeros_like(token_ids), sampling_mask=sampling_mask)


def _ascending_ids(is_kept: jax.Array, capacity: int) -> jax.Array:  # bool[R, V] -> i32[R, capacity]
    """The n-th id is where the running count reaches n. A row with too many gets none."""
    counts, places = jnp.cumsum(is_kept, axis=1), jnp.arange(1, capacity + 1)
    ids = jax.vmap(lambda row: jnp.searchsorted(row, places, method="scan"))(counts)
    return jnp.where((places <= counts[:, -1:]) & (counts[:, -1:] <= capacity), ids, -1)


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
