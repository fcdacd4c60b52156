"""`sampling.rows.draw_rows` for one chip's part of the logits."""

from typing import Any

import jax
import jax.numpy as jnp

from tpu_spec.metadata.draw_params import Status
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, settings_of
from tpu_spec.results import Logprobs
from tpu_spec.sampling import adjust, chunks, rows
from tpu_spec.sampling.described_rows import Options, RatioTest, Rows, history_of_rows
from tpu_spec.sampling.row_blocks import slice_rows
from tpu_spec.sampling.sharded.draw import draw, filter_logits
from tpu_spec.sampling.sharded.logprobs import compute_logprobs
from tpu_spec.sampling.sharded.placement import Placement
from tpu_spec.sampling.sharded.shard import Shard


def draw_rows(
    placement: Placement | None,
    logits: jax.Array,  # [R, W] or [B, K + 1, W]
    described: Rows,
    cu_num_logits: jax.Array,  # i32[B + 1]
    meta: TPUSupportedSamplingMetadata,
    draft_token_ids: jax.Array,  # i32[B, K]
    grammar_bitmask: jax.Array | None,  # one mask, for the whole vocabulary, per row of logits
    options: Options,
    ratio_test: RatioTest | None = None,
) -> tuple[jax.Array, Logprobs]:
    """Returns each row's token, or minus its `Status`, and its logprobs."""
    if placement is None or not placement.vocab_axes:
        return rows.draw_rows(
            logits, described, cu_num_logits, meta, draft_token_ids, grammar_bitmask, options, ratio_test
        )
    shard = Shard(placement.vocab_axes, placement.batch_axes, logits.shape[-1], options.vocab_size)
    width, num_rows = meta.capacities.max_logprobs, len(described.request)
    needs = [
        described.params.top_k > 0,
        described.params.top_p < 1,
        settings_of(meta).num_logprobs[described.request],
    ]
    *uses_filter, most_wanted = shard.largest_in_mesh(jnp.stack(needs))

    def process(start: Any, size: int) -> tuple[jax.Array, Logprobs]:
        raw, grammar = jax.tree.map(lambda x: chunks.flat_rows(x, start, size), (logits, grammar_bitmask))
        raw, chunk = shard.without_padding(raw), jax.tree.map(lambda x: slice_rows(x, start, size), described)
        row_meta = history_of_rows(meta, chunk, draft_token_ids)
        adjusted = adjust.adjust_columns(raw, row_meta, grammar, shard.first_id)
        without_stops = adjust.ban_early_stops(adjusted, row_meta, shard.first_id)
        kept, best = filter_logits(shard, adjusted, without_stops, chunk.params, jnp.stack(uses_filter) > 0)
        if ratio_test is None:
            tokens = draw(shard, kept, best, chunk.params)
        else:
            redirected, params, decided = ratio_test.redirect(kept, chunk, shard)
            redirected_best = jnp.where(jnp.isnan(best), best, shard.max(redirected))
            tokens = jnp.where(decided >= 0, decided, draw(shard, redirected, redirected_best, params))
        tokens = jnp.where(adjust.history_overflowed(row_meta), -Status.HISTORY_FULL, tokens)

        is_raw, wanted = options.logprobs_mode == "raw", settings_of(row_meta).num_logprobs
        scale = jnp.where(is_raw | (chunk.params.scale == 0), 1.0, chunk.params.scale)[:, None]
        return tokens, compute_logprobs(
            shard, raw if is_raw else kept, scale, tokens, wanted, most_wanted, width
        )

    chunk_rows = chunks.rows_per_chunk(
        options.max_chunk_bytes, shard.width, meta, draft_token_ids.shape[1] + 1
    )
    unprocessed = jnp.zeros(num_rows, jnp.int32), Logprobs.empty((num_rows,), width)
    return chunks.map_chunks(process, unprocessed, cu_num_logits, chunk_rows)
