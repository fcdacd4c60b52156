"""Turns a call into rows of logits to draw from, and their tokens into its result."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec import noise
from tpu_spec.backends.batch import Batch, Drawn, Rows
from tpu_spec.backends.interface import Answer
from tpu_spec.call import Call, Options
from tpu_spec.metadata import layout
from tpu_spec.metadata.draw_params import DrawParams, Status
from tpu_spec.metadata.layout import Settings, Tables
from tpu_spec.metadata.ragged import leading_run
from tpu_spec.metadata.sampling_metadata import is_stop_token, packed_of, settings_of, tables_of
from tpu_spec.results import Logprobs, SampleOutput, VerifyOutput


def describe(call: Call, options: Options, num_row_shards: int = 1) -> Batch:
    """The batch has the rows of all `num_row_shards`, although `call.logits` may be one of them."""
    num_requests, slots = call.num_requests, call.num_drafts + 1
    num_rows = math.prod(call.logits.shape[:-1]) * num_row_shards
    drafts, is_live, is_misshapen = _requests(call, num_rows)
    stream = jnp.broadcast_to(0 if call.stream is None else call.stream, num_requests)
    per_request = (packed_of(call.meta), drafts, call.positions, stream, is_live & ~is_misshapen)
    is_by_row = call.cu_num_logits is not None and call.draft_logits is None
    if is_by_row:
        request = jnp.sum(jnp.arange(num_rows)[:, None] >= call.cu_num_logits[1:-1], axis=1)
        offset = jnp.arange(num_rows) - call.cu_num_logits[request]
        packed, drafts, position, stream, is_live = (x[request] for x in per_request)
    else:  # a TPU gathers slowly
        request, offset = jnp.divmod(jnp.arange(num_requests * slots), slots)
        packed, drafts, position, stream, is_live = (jnp.repeat(x, slots, axis=0) for x in per_request)
    settings = layout.unpack_settings(packed)
    params = DrawParams.of(settings, _key(settings, stream, position, offset, options), options.vocab_size)
    is_wanted = is_live & (offset >= 0) & (offset <= (drafts >= 0).sum(axis=1))
    is_gathered = call.cu_num_logits is not None and not is_by_row
    logits, grammar = call.logits, call.grammar_bitmask
    if logits.ndim == 3 and slots == 1:
        logits, grammar = jax.tree.map(lambda x: x[:, 0], (logits, grammar))
    return Batch(
        Rows(request, offset, packed, drafts, params, is_wanted),
        1 if is_by_row else slots,
        _covering(tables_of(call.meta), settings_of(call.meta), options.vocab_size),
        logits.dtype,
        logits,
        call.draft_logits,
        grammar,
        first_rows=call.cu_num_logits[:-1] if is_gathered else None,
        first_request=None if is_by_row else 0,
    )


def answer(drawn: Drawn, batch: Batch, call: Call, options: Options) -> Answer:
    kept = kept_logits(batch, drawn) if options.keeps_logits else None
    return Answer(emit(drawn, call, options), drawn.is_fallback.sum(), kept)


def kept_logits(batch: Batch, drawn: Drawn) -> jax.Array:  # f32[R, columns]
    """Returns adjusted logits with -inf outside the kept set, of which the drawn token is always part."""
    token_id, (best, last, last_id), params = jax.tree.map(
        lambda x: x[:, None], (drawn.token_ids, drawn.cutoff, batch.rows.params)
    )
    logits = batch.logits
    ids = jnp.arange(logits.shape[1]) + (batch.shard.first_id if batch.shard else 0)
    is_kept = (logits > last) | ((logits == last) & (ids <= last_id))
    is_kept &= (params.scale > 0) & (best < jnp.inf) & ((logits - best) * params.scale >= params.min_score)
    return jnp.where((is_kept & (token_id >= 0)) | (ids == token_id), logits, -jnp.inf)


def emit(drawn: Drawn, call: Call, options: Options, num_row_shards: int = 1) -> SampleOutput | VerifyOutput:
    if options.method is None:
        return SampleOutput(
            jnp.maximum(drawn.token_ids, -1), jnp.maximum(-drawn.token_ids, 0), drawn.logprobs
        )
    drafts, is_live, is_misshapen = _requests(call, len(call.logits) * num_row_shards)
    slots = jnp.arange(call.num_drafts + 1)

    def by_slot(values: jax.Array) -> jax.Array:  # [R, ...] -> [B, K + 1, ...]
        if call.cu_num_logits is not None and call.draft_logits is None:
            return jnp.take(values, call.cu_num_logits[:-1, None] + slots, axis=0, mode="clip")
        return values.reshape(-1, len(slots), *values.shape[1:])

    token_ids, logprobs = jax.tree.map(by_slot, (drawn.token_ids, drawn.logprobs))
    token_ids = jnp.where(is_misshapen[:, None], -Status.TOO_MANY_ROWS, token_ids)
    goes_on = (drafts >= 0) & (token_ids[:, :-1] == drafts) & ~is_stop_token(call.meta, drafts)
    is_reached = leading_run(jnp.concatenate([is_live[:, None], goes_on], axis=1))
    is_reached &= slots < settings_of(call.meta).max_tokens_left[:, None]
    is_emitted = is_reached & (token_ids >= 0)
    num_sampled = is_emitted.sum(axis=1)
    return VerifyOutput(
        token_ids=jnp.where(is_emitted, token_ids, -1),
        logprobs=only_where(is_emitted, logprobs),
        num_sampled=num_sampled,
        num_rejected=jnp.where(is_live, (drafts >= 0).sum(axis=1) + 1 - num_sampled, 0),
        status=jnp.where(is_reached, jnp.maximum(-token_ids, 0), 0).max(axis=1),
    )


def only_where(is_wanted: jax.Array, logprobs: Logprobs) -> Logprobs:
    """Empties the other entries."""
    empty = Logprobs.empty(is_wanted.shape, logprobs.top_logprobs.shape[-1])
    masks = (is_wanted, is_wanted, is_wanted[..., None], is_wanted[..., None])
    return Logprobs(*map(jnp.where, masks, logprobs, empty))


def _requests(call: Call, num_rows: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns each request's real drafts, whether it emits, and whether its rows are out of bounds."""
    no_request = jnp.zeros(call.num_requests, bool)
    if call.drafts is None:
        return jnp.zeros((call.num_requests, 0), jnp.int32), ~no_request, no_request
    is_draft, is_live, is_misshapen = (
        leading_run(call.drafts >= 0),
        settings_of(call.meta).is_request != 0,
        no_request,
    )
    if call.cu_num_logits is not None:
        counts = jnp.diff(call.cu_num_logits)
        is_draft &= jnp.arange(1, call.num_drafts + 1) < counts[:, None]
        is_live &= counts != 0
        is_misshapen = (counts < 0) | (counts > call.num_drafts + 1) | (call.cu_num_logits[1:] > num_rows)
    if call.in_prefill is not None:
        is_live &= ~call.in_prefill.astype(bool)
    return jnp.where(is_draft, call.drafts, -1), is_live, is_misshapen


def _key(
    settings: Settings, stream: jax.Array, first: jax.Array, offset: jax.Array, options: Options
) -> noise.Key:
    words = (settings.seed_low, settings.seed_high, stream, first, first + offset)
    low, high, stream, first, position = (lax.bitcast_convert_type(word, jnp.uint32) for word in words)
    if options.method in (None, "coupled"):
        return noise.row_key(low, high, stream, position)
    # The drafter must not share this noise. And `block` looks at positions that it does not reach, so a later
    # round must not see the same noise there: the round's first position selects it.
    return noise.private_key(low, high, first ^ noise.mix(stream), position)


def _covering(tables: Tables, settings: Settings, vocab_size: int) -> Tables:
    """Widens bitmasks that were packed with no vocabulary size, and end before this one."""
    missing = layout.bitmask_words(vocab_size) - tables.in_prompt.shape[1]
    if missing <= 0:
        return tables
    beyond = jnp.repeat(-settings.has_allowed_ids[:, None], missing, axis=1)
    return tables._replace(
        disallowed=jnp.concatenate([tables.disallowed, beyond], axis=1),
        in_prompt=jnp.pad(tables.in_prompt, ((0, 0), (0, missing))),
    )
