"""The back end in plain XLA, for any device. Each rule has a file, and `whole_rows` applies them in order."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core.call import Options
from tpu_spec.metadata.sampling_metadata import settings_of
from tpu_spec.sampler.backends import chunks
from tpu_spec.sampler.backends.batch import Batch, Drawn
from tpu_spec.sampler.backends.interface import Backend
from tpu_spec.sampler.backends.xla import adjust, whole_rows
from tpu_spec.sampler.backends.xla.draw import draw


def draw_rows(batch: Batch, options: Options) -> Drawn:
    if options.is_draft:
        return whole_rows.draw_drafts(batch, options)
    vocab_size, multiple, nothing = options.vocab_size, batch.rows_per_request, batch.nothing_drawn()
    size = batch.rows_per_chunk(options)

    def with_every_rule() -> Drawn:
        draw_chunk = functools.partial(whole_rows.draw_chunk, batch, options)
        return chunks.map_chunks(draw_chunk, nothing, batch.rows.is_wanted, size, multiple)

    def draw_as_they_are(start: Any, size: int) -> jax.Array:
        rows, logits, _ = batch.chunk(start, size)
        return draw(logits, rows.params, vocab_size)

    def with_filters_only() -> Drawn:
        if batch.logits.ndim == 2 or len(batch) <= size:
            return nothing._replace(token_ids=draw_as_they_are(0, len(batch)))
        token_ids = lax.platform_dependent(
            tpu=lambda: chunks.map_chunks(
                draw_as_they_are, nothing.token_ids, batch.rows.is_wanted, size, multiple
            ),
            default=lambda: draw_as_they_are(0, len(batch)),
        )
        return nothing._replace(token_ids=token_ids)

    if batch.draft_logits is not None or options.return_sampling_mask:
        return with_every_rule()
    # A batch with nothing but temperature and filters is drawn from in its own dtype.
    needs_more = adjust.needs_adjusting(batch) | jnp.any(settings_of(batch.meta).num_logprobs >= 0)
    # On CUDA a condition makes the host wait for the device. A draw launched before it is not held up.
    early = lax.platform_dependent(cuda=with_filters_only, default=lambda: nothing)
    return lax.cond(
        needs_more,
        with_every_rule,
        lambda: lax.platform_dependent(cuda=lambda: early, default=with_filters_only),
    )


BACKEND = Backend.of_rows("xla", draw_rows)
