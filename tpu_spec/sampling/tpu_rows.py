"""Hands rows to the TPU kernel together with their extras, and marks those that it cannot take."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.metadata.layout import Settings
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, settings_of, tables_of
from tpu_spec.noise import LANES, SPAN
from tpu_spec.pallas_kernels.block import ROWS
from tpu_spec.pallas_kernels.dense import draw_dense
from tpu_spec.pallas_kernels.draw import draw, draw_with_extras
from tpu_spec.pallas_kernels.kernel import Work
from tpu_spec.pallas_kernels.list_adjust import Adjustments, Lists
from tpu_spec.results import Logprobs
from tpu_spec.sampling import tpu_masks
from tpu_spec.sampling.described_rows import Options, RatioTest, Rows, for_each_row

_MAX_BLOCK_BYTES = 12 << 20  # of a v4's 16 MiB of VMEM


def can_test(logits: jax.Array, draft_logits: jax.Array, options: Options) -> bool:
    """A ratio test needs rows that line up with the drafter's, and room for a block of each."""
    sizes = [2 if array.dtype == jnp.bfloat16 else 4 for array in (logits, draft_logits)]
    return not options.is_ragged and ROWS * options.vocab_size * sum(sizes) <= _MAX_BLOCK_BYTES


def draw_rows(
    logits: jax.Array,  # [R, >=V] or [B, K + 1, >=V]
    rows: Rows,
    meta: TPUSupportedSamplingMetadata,
    draft_token_ids: jax.Array,  # i32[B, K]
    grammar_bitmask: jax.Array | None,
    options: Options,
    ratio_test: RatioTest | None,
    *,
    interpret: Any,
) -> tuple[jax.Array, Logprobs, jax.Array]:  # [R] each
    """Returns tokens and logprobs, and which rows are still open."""
    num_drafts, num_rows = draft_token_ids.shape[1], len(rows.request)
    # Whole blocks of positions flatten for free, and fewer requests than a block are worth the copy.
    is_flattened = len(logits) < ROWS or (num_drafts + 1) % ROWS == 0 or not num_drafts
    is_by_position = logits.ndim == 3 and (ratio_test is not None or not is_flattened)
    is_block = ratio_test is not None and ratio_test.is_block
    row_meta, drafts = for_each_row((meta, draft_token_ids), rows.request, options)
    settings = settings_of(row_meta)

    is_earlier = (jnp.arange(num_drafts) < rows.offset[:, None]) & (settings.has_penalties != 0)[:, None]
    adjustments = Adjustments(
        **{name: getattr(settings, name) for name in Adjustments._fields[:-1]},
        earlier_drafts=tuple(jnp.where(is_earlier, drafts, -1).T),
    )
    # A row whose history overflowed is left open, but its block still walks as far as its count says.
    num_listed = jnp.minimum(settings.num_distinct_outputs, tables_of(meta).output_ids.shape[1])
    adjustments = adjustments._replace(num_distinct_outputs=num_listed)
    lists: Lists | None = Lists(*(getattr(tables_of(meta), name) for name in Lists._fields))
    if options.is_ragged or (num_drafts and not is_by_position):
        lists = _lists_of_rows(lists, rows, adjustments, options)
    is_masked = tpu_masks.is_masked(row_meta, rows, grammar_bitmask)
    num_positions = num_drafts + 1 if is_by_position else 1
    banned = tpu_masks.banned_bits(
        meta,
        rows,
        draft_token_ids,
        grammar_bitmask,
        options,
        is_needed=is_masked.any(),
        num_positions=num_positions,
    )
    draft = jnp.where(jnp.arange(num_drafts) == rows.offset[:, None], drafts, -1).max(axis=1, initial=-1)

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
        draft=None if ratio_test is None else jnp.where(draft < options.vocab_size, draft, -1),
    )
    fixed = {"vocab_size": options.vocab_size, "is_block": is_block, "interpret": interpret}
    if is_by_position:
        drafter = None if ratio_test is None else ratio_test.draft_logits
        results = draw_dense(
            logits, work, lists, banned, drafter, max_copy_bytes=options.max_chunk_bytes // 4, **fixed
        )
    else:
        results = draw_with_extras(logits.reshape(1, num_rows, -1), work, lists, banned, **fixed)

    tokens = results.token_ids
    is_open = results.is_open | ((tokens < 0) & (settings.min_tokens_left > rows.offset))  # it may yield
    if ratio_test is not None:  # each position's test rests on those before it
        is_open = jnp.repeat(is_open.reshape(len(logits), -1).any(axis=1), num_drafts + 1)
    if is_block:
        last_to_pass = jnp.where(results.passes, rows.offset, 0).reshape(len(logits), -1).max(axis=1)
        tokens = jnp.where(rows.offset < jnp.repeat(last_to_pass, num_drafts + 1), draft, tokens)
    return tokens, _fit(Logprobs(*results.logprobs), meta), is_open


def draw_on_trial(
    logits: jax.Array, params: DrawParams, vocab_size: int, *, interpret: Any = False
) -> jax.Array:
    """A `backends.Draw` for `probe`. Each row asks for extras that leave its token as it is."""
    ones, has_extras = jnp.ones_like(params.top_k), jnp.arange(len(logits)) % 2 == 0
    count = has_extras.astype(jnp.int32)
    adjustments = Adjustments(count, count, count, 1.0 * ones, 0.0 * ones, 0.0 * ones, earlier_drafts=())
    ids = jnp.zeros((len(logits), LANES), jnp.int32)
    results = draw_with_extras(
        logits[None],
        Work(params, ones, 2 * count - 1, adjustments, is_masked=1 - count),
        Lists(bias_ids=ids, bias_values=0.0 * ids, in_prompt=ids, output_ids=ids, output_counts=ids + 1),
        jnp.zeros((1, len(logits), -(-vocab_size // SPAN) * LANES), jnp.int32),
        vocab_size=vocab_size,
        interpret=interpret,
    )
    plain = draw(logits, params, vocab_size, interpret=interpret)
    return jnp.where(results.is_open & has_extras, plain, results.token_ids)


def _has_usual_penalties(
    settings: Settings, offset: jax.Array, meta: TPUSupportedSamplingMetadata
) -> jax.Array:
    least_subtracted = jnp.minimum(settings.frequency_penalty, settings.presence_penalty)
    only_lower = (settings.repetition_penalty >= 1) & (least_subtracted >= 0)
    history_fits = settings.num_distinct_outputs + offset <= tables_of(meta).output_ids.shape[1]
    return (settings.has_penalties == 0) | (only_lower & history_fits)


def _lists_of_rows(lists: Any, rows: Rows, adjustments: Adjustments, options: Options) -> Lists | None:
    """Gives each row its request's lists, unless they would outgrow their share of the temporaries."""
    shapes = [(len(rows.request), x.shape[1]) for x in lists]
    if sum(4 * num_rows * width for num_rows, width in shapes) > options.max_chunk_bytes // 2:
        return None
    return lax.cond(
        jnp.any(adjustments.are_on()),
        lambda: for_each_row(lists, rows.request, options),
        lambda: Lists(*(lax.empty(shape, x.dtype) for shape, x in zip(shapes, lists, strict=True))),
    )


def _fit(logprobs: Logprobs, meta: TPUSupportedSamplingMetadata) -> Logprobs:
    """Cuts or pads the kernel's 128 top logprobs to the capacity."""
    padding = ((0, 0, 0), (0, meta.capacities.max_logprobs - LANES, 0))
    return logprobs._replace(
        top_token_ids=lax.pad(logprobs.top_token_ids, jnp.int32(-1), padding),
        top_logprobs=lax.pad(logprobs.top_logprobs, jnp.float32(-jnp.inf), padding),
    )
