"""Every rule in its order, on whole rows in float32."""

from typing import Any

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
    wanted, width = settings_of(meta).num_logprobs, meta.capacities.max_logprobs

    def with_logprobs() -> Logprobs:
        if options.logprobs_mode == "raw":
            return compute_logprobs(raw.astype(jnp.float32), None, token_ids, wanted, width)
        return compute_logprobs(adjusted, rows.params, token_ids, wanted, width)

    logprobs = lax.cond(jnp.any(wanted >= 0), with_logprobs, lambda: Logprobs.empty(wanted.shape, width))
    return Drawn(token_ids, logprobs, jnp.zeros_like(token_ids))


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
