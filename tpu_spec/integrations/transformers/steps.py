"""All of the decoder's step but the torch models, in JAX. It runs on the tensors' own device."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tpu_spec.core.results import VerifyOutput
from tpu_spec.integrations.transformers.causal_lm import Output, Pass
from tpu_spec.metadata.ragged import leading_run
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, settings_of
from tpu_spec.models.interface import PagedBatch
from tpu_spec.proposers import DraftSampler, Proposer, TargetStep
from tpu_spec.sampler.api import sample, verify

BLOCK_SIZE = 16  # of a proposer's cache. Each row keeps its own blocks.


class Rows(NamedTuple):
    """The requests that are running."""

    token_ids: jax.Array  # i32[B, L]
    length: jax.Array  # i32[B]
    num_cached: jax.Array  # i32[B]: the tokens that the target has seen, rejected drafts aside
    is_prefilling: jax.Array  # bool[B]
    is_decoding: jax.Array  # bool[B]
    drafts: jax.Array  # i32[B, K]
    meta: TPUSupportedSamplingMetadata


@jax.jit
def admit(rows: Rows, is_new: jax.Array, prompt: jax.Array, length: jax.Array) -> Rows:  # [B], [L], [1]
    return rows._replace(
        token_ids=jnp.where(is_new[:, None], prompt[None], rows.token_ids),
        length=jnp.where(is_new, length, rows.length),
        num_cached=jnp.where(is_new, 0, rows.num_cached),
        is_prefilling=rows.is_prefilling | is_new,
        is_decoding=rows.is_decoding & ~is_new,
    )


@functools.partial(jax.jit, static_argnames="chunk_size")
def next_pass(rows: Rows, chunk_size: int | None) -> Pass:
    """Returns the next chunk of each prompt, or without a `chunk_size` each newest token and its drafts."""
    if chunk_size is not None:
        return _known_tokens(rows, rows.num_cached, rows.is_prefilling, chunk_size)
    token_ids, starts, num_tokens = _known_tokens(rows, rows.num_cached, rows.is_decoding, 1)
    num_drafts = (rows.drafts >= 0).sum(axis=1, dtype=jnp.int32)
    token_ids = jnp.concatenate([token_ids, jnp.maximum(rows.drafts, 0)], axis=1)
    return Pass(token_ids, starts, num_tokens * (1 + num_drafts))


def _known_tokens(rows: Rows, starts: jax.Array, takes_part: jax.Array, width: int) -> Pass:
    places = starts[:, None] + jnp.arange(width)[None]
    token_ids = jnp.take_along_axis(rows.token_ids, places, axis=1, mode="clip")
    return Pass(token_ids, starts, jnp.where(takes_part, jnp.minimum(rows.length - starts, width), 0))


def finisher(proposer: Proposer | None, logprobs_mode: str) -> Callable[..., Any]:
    """Returns `_finish`, jitted. Decoders without a proposer share their programs."""
    if proposer is None:
        return _plain_finisher(logprobs_mode)
    return _jitted_finish(proposer, logprobs_mode)


def _jitted_finish(proposer: Proposer | None, logprobs_mode: str) -> Callable[..., Any]:
    def finish(**arguments: Any) -> Any:
        return _finish(proposer, logprobs_mode, **arguments)

    return jax.jit(finish, static_argnames=("is_prefill", "implementation"))


_plain_finisher = functools.cache(functools.partial(_jitted_finish, None))


def _finish(
    proposer: Proposer | None,
    logprobs_mode: str,
    *,
    rows: Rows,
    tokens: Pass,
    output: Output,
    params: Any,
    cache: Any,
    is_prefill: bool,
    implementation: str | None,
) -> tuple[VerifyOutput, Rows, Any, jax.Array]:
    """Verifies a target pass, appends what it emits, and drafts again.

    Returns the result, the rows, the proposer's cache, and how many drafts each row has room for.
    """
    (num_rows, max_length), num_drafts = rows.token_ids.shape, rows.drafts.shape[1]
    takes_part, seen = tokens.num_tokens > 0, tokens.starts + tokens.num_tokens
    result = verify(
        output.logits,
        rows.drafts[:, :0] if is_prefill else rows.drafts,
        rows.meta,
        rows.length,
        in_prefill=~takes_part | (seen < rows.length),
        logprobs_mode=logprobs_mode,
        implementation=implementation,
    )
    indices, emitted = jnp.arange(num_rows), result.token_ids
    places = jnp.where(emitted >= 0, rows.length[:, None] + jnp.arange(emitted.shape[1])[None], max_length)
    meta = rows.meta.advance(emitted)
    goes_on = (result.num_sampled > 0) & (result.status == 0) & ~meta.finished(emitted)
    rows = Rows(
        token_ids=rows.token_ids.at[indices[:, None], places].set(emitted, mode="drop"),
        length=rows.length + result.num_sampled,
        num_cached=seen - result.num_rejected,
        is_prefilling=rows.is_prefilling & (seen < rows.length),
        is_decoding=jnp.where(takes_part, goes_on, rows.is_decoding),
        drafts=jnp.where(takes_part[:, None], -1, rows.drafts),
        meta=meta,
    )
    num_blocks = -(-max_length // BLOCK_SIZE)
    block_tables = jnp.arange(num_rows * num_blocks, dtype=jnp.int32).reshape(num_rows, num_blocks)
    step = TargetStep(
        batch=PagedBatch.of(
            *tokens[1:], block_tables, width=tokens.token_ids.shape[1], block_size=BLOCK_SIZE
        ),
        input_ids=tokens.token_ids,
        last_hidden=output.hidden,
        aux_hidden=output.aux,
        num_sampled=result.num_sampled,
        num_rejected=result.num_rejected,
        last_sampled=rows.token_ids[indices, rows.length - 1],
        next_prefill_tokens=rows.token_ids[indices, seen],
        max_drafts=jnp.where(goes_on, settings_of(meta).max_tokens_left - 1, 0),
        token_ids=rows.token_ids,
        is_prefill=is_prefill,
        block_size=BLOCK_SIZE,
        max_model_len=max_length,
    )
    if proposer is not None:
        sampler = DraftSampler(
            meta=meta, positions=rows.length, num_speculative_tokens=num_drafts, implementation=implementation
        )
        drafts, cache = proposer.propose(params, cache, step, sampler)
        is_usable = (drafts.token_ids >= 0) & (drafts.token_ids < output.logits.shape[2])
        is_usable &= jnp.arange(num_drafts)[None] < step.room_for_drafts[:, None]
        rows = rows._replace(drafts=jnp.where(leading_run(is_usable), drafts.token_ids, rows.drafts))
    return result, rows, cache, step.room_for_drafts


@functools.partial(jax.jit, static_argnames="is_prefill")
def first_draft_pass(rows: Rows, tokens: Pass, is_prefill: bool) -> Pass:
    """Brings a draft model up to each row's newest token, after the target's pass of `tokens`."""
    if is_prefill:
        return _known_tokens(rows, tokens.starts, tokens.num_tokens > 0, tokens.token_ids.shape[1] + 1)
    # The last draft is never fed, so after a bonus token the cache lacks the two newest tokens.
    return _known_tokens(rows, rows.length - 2, rows.is_decoding, 2)


@functools.partial(jax.jit, static_argnames="implementation")
def add_draft(
    rows: Rows, logits: jax.Array, room: jax.Array, implementation: str | None
) -> tuple[Rows, Pass]:
    """Draws a draft from logits [B, 1, V] with the target's noise, and returns the pass that feeds it."""
    count, vocab_size = (rows.drafts >= 0).sum(axis=1, dtype=jnp.int32), rows.meta.vocab_size or 0
    # Models that share a tokenizer may pad their vocabularies differently.
    logits = jnp.pad(
        logits[:, 0], ((0, 0), (0, max(vocab_size - logits.shape[2], 0))), constant_values=-jnp.inf
    )
    drawn = sample(logits, rows.meta.advance(rows.drafts), rows.length + count, implementation=implementation)
    is_drawn = (count < room) & (drawn.token_ids >= 0)
    is_place = is_drawn[:, None] & (jnp.arange(rows.drafts.shape[1])[None] == count[:, None])
    rows = rows._replace(drafts=jnp.where(is_place, drawn.token_ids[:, None], rows.drafts))
    return rows, Pass(
        jnp.maximum(drawn.token_ids, 0)[:, None], rows.length + count, is_drawn.astype(jnp.int32)
    )
