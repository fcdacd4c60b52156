"""The back end for a TPU. It hands rows to the kernel, and has XLA adjust those that fall back."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.backends import chunks, pallas_masks
from tpu_spec.backends.batch import Batch, Drawn, answer_of
from tpu_spec.backends.interface import Backend
from tpu_spec.backends.xla import whole_rows
from tpu_spec.backends.xla.rejection_sampling import is_before_last_to_pass
from tpu_spec.call import Call, Options
from tpu_spec.metadata.layout import Settings
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, settings_of, tables_of
from tpu_spec.noise import LANES
from tpu_spec.pallas_kernels.block import ROWS
from tpu_spec.pallas_kernels.dense import draw_dense
from tpu_spec.pallas_kernels.draw import draw, draw_with_extras
from tpu_spec.pallas_kernels.kernel import Work
from tpu_spec.pallas_kernels.list_adjust import Adjustments, Lists
from tpu_spec.results import Answer, Logprobs

_MAX_BLOCK_BYTES = 12 << 20  # of a v4's 16 MiB of VMEM


def _run(call: Call, options: Options, *, interpret: bool) -> Answer:
    batch = Batch.of(call, options)
    if options.is_draft:
        logits, params = whole_rows.prepare_drafts(batch, options)
        token_ids = draw(logits, params, options.vocab_size, interpret=interpret)
        return whole_rows.finish_drafts(batch, logits, token_ids, options)
    return answer_of(_draw_rows(batch, options, interpret=interpret), call)


def _draw_rows(batch: Batch, options: Options, *, interpret: bool) -> Drawn:
    if not _fits_vmem(batch, options):
        drawn = batch.nothing_drawn()._replace(is_fallback=batch.rows.is_wanted.astype(jnp.int32))
    elif batch.places is None:
        drawn = _launch(batch, options, interpret)
    else:  # flat logits are lined up with the drafter's, eight requests at a time
        requests = jnp.arange(len(batch.drafts) + -len(batch.drafts) % ROWS).reshape(-1, ROWS)
        pieces = lax.map(lambda some: _launch(batch.take(some), options, interpret), requests)
        drawn = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(batch)], pieces)

    def draw_fallbacks(start: Any, size: int) -> Drawn:
        chunk = whole_rows.prepare(batch, start, size, options)
        token_ids = draw(chunk.logits, chunk.params, options.vocab_size, interpret=interpret)
        return whole_rows.finish(chunk, token_ids, options)

    # Small chunks suit the few rows that fall back, and compile several times faster.
    multiple = batch.rows_per_request
    most = chunks.rows_per_chunk(options.max_chunk_bytes, options.vocab_size, batch.meta, multiple)
    size = min(most, max(ROWS // multiple, 1) * multiple)
    finished = chunks.map_chunks(draw_fallbacks, drawn, drawn.is_fallback != 0, size, multiple)
    return finished._replace(is_fallback=drawn.is_fallback)


def _fits_vmem(batch: Batch, options: Options) -> bool:
    """A ratio test needs room for a block of the target's rows and one of the drafter's."""
    if batch.draft_logits is None:
        return True
    sizes = [2 if array.dtype == jnp.bfloat16 else 4 for array in (batch.logits, batch.draft_logits)]
    return ROWS * options.vocab_size * sum(sizes) <= _MAX_BLOCK_BYTES


def _launch(batch: Batch, options: Options, interpret: bool) -> Drawn:
    """The results mean nothing in a fallback row."""
    logits, rows, meta, num_drafts = batch.logits, batch.rows, batch.meta, batch.drafts.shape[1]
    has_ratio_test = batch.draft_logits is not None
    # Whole blocks of positions flatten for free, and fewer requests than a block are worth the copy.
    is_flattened = len(logits) < ROWS or (num_drafts + 1) % ROWS == 0 or not num_drafts
    is_by_position = logits.ndim == 3 and (has_ratio_test or not is_flattened)
    is_block = has_ratio_test and options.method == "block"
    row_meta, drafts = batch.for_each_row((meta, batch.drafts))
    settings = settings_of(row_meta)

    is_earlier = (jnp.arange(num_drafts) < rows.offset[:, None]) & (settings.has_penalties != 0)[:, None]
    adjustments = Adjustments(
        **{name: getattr(settings, name) for name in Adjustments._fields[:-1]},
        earlier_drafts=tuple(jnp.where(is_earlier, drafts, -1).T),
    )
    # A row whose history overflowed falls back, but its block still walks as far as its count says.
    num_listed = jnp.minimum(settings.num_distinct_outputs, tables_of(meta).output_ids.shape[1])
    adjustments = adjustments._replace(num_distinct_outputs=num_listed)
    lists: Lists | None = Lists(*(getattr(tables_of(meta), name) for name in Lists._fields))
    if batch.is_ragged or (num_drafts and not is_by_position):
        lists = _lists_of_rows(lists, batch, adjustments, options)
    is_masked = pallas_masks.is_masked(row_meta, rows, batch.grammar_bitmask)
    num_positions = num_drafts + 1 if is_by_position else 1
    banned = pallas_masks.banned_bits(batch, options, is_needed=is_masked.any(), num_positions=num_positions)

    # A mask overwrites the raw logits, and with `block` a row's token waits for the rows after it.
    gives_logprobs = ~is_masked & (options.logprobs_mode == "raw" and not is_block)
    is_wanted = (
        (settings.num_logprobs <= jnp.where(gives_logprobs, LANES, -1))
        & _has_usual_penalties(settings, rows.offset, meta)
        & (~adjustments.are_on() | (lists is not None))
        & (~is_masked | (banned is not None))
    )
    work = Work(
        rows.params,
        is_wanted.astype(jnp.int32),
        settings.num_logprobs,
        adjustments=None if lists is None else adjustments,
        is_masked=None if banned is None else is_masked.astype(jnp.int32),
        draft=jnp.where(rows.draft < options.vocab_size, rows.draft, -1) if has_ratio_test else None,
    )
    fixed = {"vocab_size": options.vocab_size, "is_block": is_block, "interpret": interpret}
    if is_by_position:
        results = draw_dense(
            logits,
            work,
            lists,
            banned,
            batch.draft_logits,
            max_copy_bytes=options.max_chunk_bytes // 4,
            **fixed,
        )
    else:
        results = draw_with_extras(logits.reshape(1, len(batch), -1), work, lists, banned, **fixed)

    token_ids = results.token_ids
    # `min_tokens` gives way if it would leave no token.
    is_fallback = results.is_fallback | ((token_ids < 0) & (settings.min_tokens_left > rows.offset))
    if has_ratio_test:  # each position's test rests on those before it
        is_fallback = jnp.repeat(is_fallback.reshape(len(logits), -1).any(axis=1), num_drafts + 1)
    if is_block:
        token_ids = jnp.where(
            is_before_last_to_pass(results.passes, rows, num_drafts + 1), rows.draft, token_ids
        )
    logprobs = _fit(Logprobs(*results.logprobs), meta)
    return Drawn(token_ids, logprobs, (is_fallback & rows.is_wanted).astype(jnp.int32))


def _has_usual_penalties(
    settings: Settings, offset: jax.Array, meta: TPUSupportedSamplingMetadata
) -> jax.Array:
    least_subtracted = jnp.minimum(settings.frequency_penalty, settings.presence_penalty)
    only_lower = (settings.repetition_penalty >= 1) & (least_subtracted >= 0)
    history_fits = settings.num_distinct_outputs + offset <= tables_of(meta).output_ids.shape[1]
    return (settings.has_penalties == 0) | (only_lower & history_fits)


def _lists_of_rows(lists: Any, batch: Batch, adjustments: Adjustments, options: Options) -> Lists | None:
    """Gives each row its request's lists, unless they would outgrow their share of the temporaries."""
    shapes = [(len(batch), x.shape[1]) for x in lists]
    if sum(4 * num_rows * width for num_rows, width in shapes) > options.max_chunk_bytes // 2:
        return None
    return lax.cond(
        jnp.any(adjustments.are_on()),
        lambda: batch.for_each_row(lists),
        lambda: Lists(*(lax.empty(shape, x.dtype) for shape, x in zip(shapes, lists, strict=True))),
    )


def _fit(logprobs: Logprobs, meta: TPUSupportedSamplingMetadata) -> Logprobs:
    """Cuts or pads the kernel's 128 top logprobs to the capacity."""
    padding = ((0, 0, 0), (0, meta.capacities.max_logprobs - LANES, 0))
    return logprobs._replace(
        top_token_ids=lax.pad(logprobs.top_token_ids, jnp.int32(-1), padding),
        top_logprobs=lax.pad(logprobs.top_logprobs, jnp.float32(-jnp.inf), padding),
    )


def _backend(*, interpret: bool) -> Backend:
    return Backend(
        name="pallas",
        parameters=frozenset(
            {"temperature", "top_k", "top_p", "min_p", "seed", "logprobs", "logit_bias", "allowed_token_ids"}
            | {"repetition_penalty", "frequency_penalty", "presence_penalty", "bad_words_token_ids"}
            | {"min_tokens", "max_tokens", "stop_token_ids", "ignore_eos"}
        ),
        run=functools.partial(_run, interpret=interpret),
        draw_rows=functools.partial(_draw_rows, interpret=interpret),
    )


COMPILED, INTERPRETED = _backend(interpret=False), _backend(interpret=True)
