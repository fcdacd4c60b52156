"""The path that `sample` and `verify` share: flat rows of logits to a token and logprobs each."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.backends import choice, probe
from tpu_spec.metadata.draw_params import Status
from tpu_spec.metadata.layout import Settings
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, settings_of
from tpu_spec.results import Logprobs
from tpu_spec.sampling import adjust, chunks, tpu_rows
from tpu_spec.sampling.described_rows import Options, RatioTest, Rows, history_of_rows
from tpu_spec.sampling.logprobs import compute_logprobs
from tpu_spec.sampling.row_blocks import slice_rows
from tpu_spec.sampling.whole_rows import WholeRows

_SMALL_CHUNK_ROWS = 8


def key_words(settings: Settings, stream: jax.Array, positions: jax.Array) -> list[jax.Array]:
    """Returns the arguments of `noise.row_key`."""
    words = (settings.seed_low, settings.seed_high, stream, positions)
    return [lax.bitcast_convert_type(word.astype(jnp.int32), jnp.uint32) for word in words]


def draw_rows(
    logits: jax.Array,  # [R, >=V] or [B, K + 1, >=V]
    rows: Rows,
    cu_num_logits: jax.Array,  # i32[B + 1]
    meta: TPUSupportedSamplingMetadata,
    draft_token_ids: jax.Array,  # i32[B, K]
    grammar_bitmask: jax.Array | None,  # one mask per row of logits
    options: Options,
    ratio_test: RatioTest | None = None,
) -> tuple[jax.Array, Logprobs]:
    """Returns each row's token, or minus its `Status`, and its logprobs."""
    batch = _Batch(logits, rows, cu_num_logits, meta, draft_token_ids, grammar_bitmask, options, ratio_test)
    name, draw = options.implementation, choice.resolve(options.implementation)
    if name == "xla":
        return batch.with_extras_in_xla(draw)

    def in_pallas(*, interpret: bool) -> tuple[jax.Array, Logprobs]:
        process, size = functools.partial(batch.process, draw), batch.chunk_rows(small=True)
        if ratio_test is not None and not tpu_rows.can_test(logits, ratio_test.draft_logits, options):
            return chunks.map_chunks(process, batch.nothing(), cu_num_logits, size)
        tokens, logprobs, is_open = tpu_rows.draw_rows(
            logits, rows, meta, draft_token_ids, grammar_bitmask, options, ratio_test, interpret=interpret
        )
        return chunks.map_chunks(process, (tokens, logprobs), cu_num_logits, size, only=is_open)

    elsewhere = functools.partial(in_pallas, interpret=True)
    if name is None:
        if choice.kernel_of_device() == "pallas" and not probe.draw_passes(
            "pallas (with extras)", tpu_rows.draw_on_trial, logits.dtype, options.vocab_size
        ):
            return batch.with_extras_in_xla(draw)
        # Naming XLA saves tracing the TPU's kernel again, for a branch that no TPU takes.
        elsewhere = functools.partial(batch.with_extras_in_xla, choice.resolve("xla"))
    return lax.platform_dependent(tpu=functools.partial(in_pallas, interpret=False), default=elsewhere)


class _Batch(NamedTuple):
    """The arguments of `draw_rows`."""

    logits: jax.Array
    rows: Rows
    cu_num_logits: jax.Array
    meta: TPUSupportedSamplingMetadata
    draft_token_ids: jax.Array
    grammar_bitmask: jax.Array | None
    options: Options
    ratio_test: RatioTest | None

    def nothing(self) -> tuple[jax.Array, Logprobs]:
        shape = self.rows.request.shape
        return jnp.zeros(shape, jnp.int32), Logprobs.empty(shape, self.meta.capacities.max_logprobs)

    def chunk_rows(self, *, small: bool) -> int:
        """Small chunks suit the few rows that the TPU's kernel leaves, and compile several times faster."""
        options, per_request = self.options, self.draft_token_ids.shape[1] + 1
        most = chunks.rows_per_chunk(options.max_chunk_bytes, options.vocab_size, self.meta, per_request)
        return min(most, max(_SMALL_CHUNK_ROWS // per_request, 1) * per_request) if small else most

    def process(self, draw: choice.Draw, start: Any, size: int) -> tuple[jax.Array, Logprobs]:
        """Works out one chunk, with every extra, in float32."""
        vocab_size, width = self.options.vocab_size, self.meta.capacities.max_logprobs
        raw, grammar = jax.tree.map(
            lambda x: chunks.flat_rows(x, start, size), (self.logits, self.grammar_bitmask)
        )
        chunk = jax.tree.map(lambda x: slice_rows(x, start, size), self.rows)
        row_meta = history_of_rows(self.meta, chunk, self.draft_token_ids)
        adjusted = adjust.adjust_logits(raw[:, :vocab_size].astype(jnp.float32), row_meta, grammar)
        if self.ratio_test is None:
            tokens = draw(adjusted, chunk.params, vocab_size)
        else:
            redirected, params, decided = self.ratio_test.redirect(adjusted, chunk, WholeRows(vocab_size))
            tokens = jnp.where(decided >= 0, decided, draw(redirected, params, vocab_size))
        tokens = jnp.where(adjust.history_overflowed(row_meta), -Status.HISTORY_FULL, tokens)
        wanted = settings_of(row_meta).num_logprobs

        def logprobs() -> Logprobs:
            if self.options.logprobs_mode == "raw":
                return compute_logprobs(raw[:, :vocab_size].astype(jnp.float32), None, tokens, wanted, width)
            return compute_logprobs(adjusted, chunk.params, tokens, wanted, width)

        return tokens, lax.cond(jnp.any(wanted >= 0), logprobs, lambda: Logprobs.empty((size,), width))

    def with_extras_in_xla(self, draw: choice.Draw) -> tuple[jax.Array, Logprobs]:
        num_rows = len(self.rows.request)
        nothing = no_tokens, no_logprobs = self.nothing()

        def with_extras() -> tuple[jax.Array, Logprobs]:
            process = functools.partial(self.process, draw)
            return chunks.map_chunks(process, nothing, self.cu_num_logits, self.chunk_rows(small=False))

        def draw_as_they_are(start: Any, size: int) -> jax.Array:
            params = jax.tree.map(lambda x: slice_rows(x, start, size), self.rows.params)
            return draw(chunks.flat_rows(self.logits, start, size), params, self.options.vocab_size)

        def without_extras() -> tuple[jax.Array, Logprobs]:
            size = self.chunk_rows(small=False)
            if self.logits.ndim == 2 or num_rows <= size:
                return draw_as_they_are(0, num_rows), no_logprobs
            return lax.platform_dependent(
                tpu=lambda: chunks.map_chunks(draw_as_they_are, no_tokens, self.cu_num_logits, size),
                default=lambda: draw_as_they_are(0, num_rows),
            ), no_logprobs

        if self.ratio_test is not None:
            return with_extras()
        # A batch with nothing but temperature and filters goes straight to the back end, in its own dtype.
        settings = settings_of(self.meta)
        has_extras = adjust.needs_adjusting(settings, self.grammar_bitmask) | jnp.any(
            settings.num_logprobs >= 0
        )
        # On CUDA a condition makes the host wait for the device. A draw launched before it is not held up.
        early = lax.platform_dependent(cuda=without_extras, default=lambda: nothing)
        return lax.cond(
            has_extras,
            with_extras,
            lambda: lax.platform_dependent(cuda=lambda: early, default=without_extras),
        )
