"""The path that `sample` and `verify` share: flat rows of logits to a token and logprobs each."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.metadata.draw_params import DrawParams, Status
from tpu_spec.metadata.layout import DEFAULT_CHUNK_BYTES, Settings
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, settings_of
from tpu_spec.sampling import adjust, backends, chunks
from tpu_spec.sampling.logprobs import Logprobs, compute_logprobs
from tpu_spec.sampling.row_blocks import slice_rows
from tpu_spec.sampling.whole_rows import RowOperations, WholeRows


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """What is fixed when a program is compiled."""

    vocab_size: int
    logprobs_mode: str
    implementation: str | None
    max_chunk_bytes: int = DEFAULT_CHUNK_BYTES


class Rows(NamedTuple):
    """What each row of logits stands for, all [R]. A request's rows are consecutive."""

    request: jax.Array  # i32
    offset: jax.Array  # i32: how many of the request's drafts come before this row
    params: DrawParams


# Takes a chunk's adjusted logits and its rows. Returns the logits and parameters to draw with, and the
# tokens that need no draw (negative elsewhere).
Redirect = Callable[[jax.Array, Rows, RowOperations], tuple[jax.Array, DrawParams, jax.Array]]


def key_words(settings: Settings, stream: jax.Array, positions: jax.Array) -> list[jax.Array]:
    """Returns the arguments of `noise.row_key`."""
    words = (settings.seed_low, settings.seed_high, stream, positions)
    return [lax.bitcast_convert_type(word.astype(jnp.int32), jnp.uint32) for word in words]


def history_of_rows(
    meta: TPUSupportedSamplingMetadata, rows: Rows, draft_token_ids: jax.Array
) -> TPUSupportedSamplingMetadata:
    """Returns metadata with one entry per row, which has seen the drafts before that row."""
    row_meta = jax.tree.map(lambda x: x[rows.request], meta)
    if num_drafts := draft_token_ids.shape[1]:
        is_seen = jnp.arange(num_drafts) < rows.offset[:, None]
        return row_meta.advance(jnp.where(is_seen, draft_token_ids[rows.request], -1))
    return row_meta


def draw_rows(
    logits: jax.Array,  # [R, >=V] or [B, K + 1, >=V]
    rows: Rows,
    cu_num_logits: jax.Array,  # i32[B + 1]
    meta: TPUSupportedSamplingMetadata,
    draft_token_ids: jax.Array,  # i32[B, K]
    grammar_bitmask: jax.Array | None,  # one mask per row of logits
    options: Options,
    redirect: Redirect | None = None,
) -> tuple[jax.Array, Logprobs]:
    """Returns each row's token, or minus its `Status`, and its logprobs."""
    draw = backends.resolve(options.implementation)
    vocab_size, width, num_drafts = options.vocab_size, meta.capacities.max_logprobs, draft_token_ids.shape[1]
    num_rows = len(rows.request)
    no_tokens, no_logprobs = jnp.zeros(num_rows, jnp.int32), Logprobs.empty((num_rows,), width)
    chunk_rows = chunks.rows_per_chunk(options.max_chunk_bytes, vocab_size, meta, num_drafts + 1)

    def process(start: Any, size: int) -> tuple[jax.Array, Logprobs]:
        raw, grammar = jax.tree.map(lambda x: chunks.flat_rows(x, start, size), (logits, grammar_bitmask))
        chunk = jax.tree.map(lambda x: slice_rows(x, start, size), rows)
        row_meta = history_of_rows(meta, chunk, draft_token_ids)
        adjusted = adjust.adjust_logits(raw[:, :vocab_size].astype(jnp.float32), row_meta, grammar)
        if redirect is None:
            tokens = draw(adjusted, chunk.params, vocab_size)
        else:
            redirected, params, decided = redirect(adjusted, chunk, WholeRows(vocab_size))
            tokens = jnp.where(decided >= 0, decided, draw(redirected, params, vocab_size))
        tokens = jnp.where(adjust.history_overflowed(row_meta), -Status.HISTORY_FULL, tokens)
        wanted = settings_of(row_meta).num_logprobs

        def logprobs() -> Logprobs:
            if options.logprobs_mode == "raw":
                return compute_logprobs(raw[:, :vocab_size].astype(jnp.float32), None, tokens, wanted, width)
            return compute_logprobs(adjusted, chunk.params, tokens, wanted, width)

        return tokens, lax.cond(jnp.any(wanted >= 0), logprobs, lambda: Logprobs.empty((size,), width))

    def with_extras() -> tuple[jax.Array, Logprobs]:
        return chunks.map_chunks(process, (no_tokens, no_logprobs), cu_num_logits, chunk_rows)

    def draw_as_they_are(start: Any, size: int) -> jax.Array:
        params = jax.tree.map(lambda x: slice_rows(x, start, size), rows.params)
        return draw(chunks.flat_rows(logits, start, size), params, vocab_size)

    def without_extras() -> tuple[jax.Array, Logprobs]:
        if logits.ndim == 2 or num_rows <= chunk_rows:
            return draw_as_they_are(0, num_rows), no_logprobs
        return lax.platform_dependent(
            tpu=lambda: chunks.map_chunks(draw_as_they_are, no_tokens, cu_num_logits, chunk_rows),
            default=lambda: draw_as_they_are(0, num_rows),
        ), no_logprobs

    if redirect is not None:
        return with_extras()
    # A batch with nothing but temperature and filters goes straight to the kernel, in its own dtype.
    settings = settings_of(meta)
    has_extras = adjust.needs_adjusting(settings, grammar_bitmask) | jnp.any(settings.num_logprobs >= 0)
    # On CUDA a condition makes the host wait for the device. Launched before it, the draw costs no idle time.
    early = lax.platform_dependent(cuda=without_extras, default=lambda: (no_tokens, no_logprobs))
    return lax.cond(
        has_extras, with_extras, lambda: lax.platform_dependent(cuda=lambda: early, default=without_extras)
    )
