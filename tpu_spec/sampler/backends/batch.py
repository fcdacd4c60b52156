"""A call as rows of logits, which is how the Pallas and XLA back ends take it, and back to its answer."""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core import noise
from tpu_spec.core.call import Call, Options
from tpu_spec.core.results import Answer, Logprobs, SampleOutput, VerifyOutput, empty_mask
from tpu_spec.metadata.draw_params import DrawParams, Status
from tpu_spec.metadata.layout import Settings
from tpu_spec.metadata.ragged import leading_run
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, is_stop_token, settings_of
from tpu_spec.sampler.backends import chunks


class LogitRows(NamedTuple):
    """What each row of logits stands for, all [R]. A request's rows are consecutive."""

    request: jax.Array  # i32
    offset: jax.Array  # i32: how many of the request's drafts come before this row
    draft: jax.Array  # i32: the draft that the row decides on, or -1
    is_wanted: jax.Array  # bool: its token could be emitted
    params: DrawParams


class Drawn(NamedTuple):
    token_ids: jax.Array  # i32[R]: a token, or minus a `Status`
    logprobs: Logprobs
    is_fallback: jax.Array  # i32[R]: the TPU kernel left the row to XLA
    kept_logits: jax.Array | None = None  # f32[R, V], for `Options.keeps_logits`
    sampling_mask: jax.Array | None = None  # i32[R, C]; all -1 where the row failed, or its set does not fit


class Share(NamedTuple):
    """Which of a call's flat rows one chip has. Any that it has from `end` on are padding."""

    first: jax.Array
    end: jax.Array
    total: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batch:
    rows: LogitRows
    logits: jax.Array  # [R, >=V] or [B, K + 1, >=V]
    grammar_bitmask: jax.Array | None  # one mask per row of logits
    meta: TPUSupportedSamplingMetadata
    drafts: jax.Array  # i32[B, K], -1 from the first missing draft on
    draft_logits: jax.Array | None  # [B, K, >=V]
    is_ragged: bool  # otherwise every request has K + 1 rows, as it always has with draft logits
    mask_capacity: int | None  # None gives no sampling masks
    places: jax.Array | None = None  # i32[R]: each row's index in the logits, if they are in another order

    @classmethod
    def of(cls, call: Call, options: Options, share: Share | None = None) -> Self:
        num_rows, slots = math.prod(call.logits.shape[:-1]), call.num_drafts + 1
        drafts, is_live, is_misshapen = requests_of(call, share.total if share else num_rows)
        starts, places = call.cu_num_logits, None
        is_ragged = starts is not None and call.draft_logits is None
        if is_ragged:
            row_ids = (share.first if share else 0) + jnp.arange(num_rows)
            request = jnp.sum(row_ids[:, None] >= starts[1:-1], axis=1)
            offset = row_ids - starts[request]
        else:
            request, offset = jnp.divmod(jnp.arange(call.num_requests * slots), slots)
            places = None if starts is None else starts[request] + offset
        per_request = (call.meta, call.positions, call.stream, drafts, is_live & ~is_misshapen)
        meta, first, stream, own_drafts, is_live = _for_each_row(per_request, request, is_ragged)
        if share:
            is_live &= row_ids < share.end
        settings = settings_of(meta)
        rows = LogitRows(
            request,
            offset,
            jnp.where(jnp.arange(slots - 1) == offset[:, None], own_drafts, -1).max(axis=1, initial=-1),
            is_live & (offset >= 0) & (offset <= (own_drafts >= 0).sum(axis=1)),
            DrawParams.of(settings, _key(settings, stream, first, offset, options), options.vocab_size),
        )
        return cls(
            rows=rows,
            logits=call.logits,
            grammar_bitmask=call.grammar_bitmask,
            meta=call.meta,
            drafts=drafts,
            draft_logits=call.draft_logits,
            is_ragged=is_ragged,
            mask_capacity=call.mask_capacity(options),
            places=places,
        )

    def __len__(self) -> int:
        return len(self.rows.request)

    @property
    def rows_per_request(self) -> int:
        """What the start and the size of a chunk are multiples of."""
        return 1 if self.is_ragged else self.drafts.shape[1] + 1

    def for_each_row(self, per_request: Any) -> Any:
        return _for_each_row(per_request, self.rows.request, self.is_ragged)

    def history(self, rows: LogitRows) -> TPUSupportedSamplingMetadata:
        """Returns metadata with one entry for each of these rows, which has seen the drafts before it."""
        meta = jax.tree.map(lambda x: x[rows.request], self.meta)
        if num_drafts := self.drafts.shape[1]:
            is_seen = jnp.arange(num_drafts) < rows.offset[:, None]
            return meta.advance(jnp.where(is_seen, self.drafts[rows.request], -1))
        return meta

    def chunk(self, start: Any, size: int) -> tuple[LogitRows, jax.Array, jax.Array | None]:
        """Returns some rows, their logits [size, >=V] and their grammar masks."""

        def read(array: jax.Array) -> jax.Array:
            if self.places is None:
                return chunks.flat_rows(array, start, size)
            return chunks.gather_rows(array, chunks.slice_rows(self.places, start, size))

        rows = jax.tree.map(lambda x: chunks.slice_rows(x, start, size), self.rows)
        return rows, *jax.tree.map(read, (self.logits, self.grammar_bitmask))

    def part(self, start: Any, size: int, *, of_requests: bool) -> Self:
        """Returns `size` rows, or the rows of `size` requests. The logits stay whole."""
        multiple = self.rows_per_request if of_requests else 1
        rows, places = jax.tree.map(
            lambda x: chunks.slice_rows(x, start * multiple, size * multiple), (self.rows, self.places)
        )
        if not of_requests:
            bitmask = self.grammar_bitmask
            bitmask = (
                None if bitmask is None else chunks.slice_rows(bitmask.reshape(len(self), -1), start, size)
            )
            return dataclasses.replace(self, rows=rows, grammar_bitmask=bitmask, is_ragged=True)
        meta, drafts = jax.tree.map(lambda x: chunks.slice_rows(x, start, size), (self.meta, self.drafts))
        bitmask = jax.tree.map(
            lambda x: chunks.slice_rows(x, start, size) if places is None else chunks.gather_rows(x, places),
            self.grammar_bitmask,
        )
        rows = rows._replace(request=rows.request - start)
        return dataclasses.replace(
            self, rows=rows, grammar_bitmask=bitmask, meta=meta, drafts=drafts, places=places
        )

    def nothing_drawn(self) -> Drawn:
        zeros = jnp.zeros(len(self), jnp.int32)
        logprobs = Logprobs.empty(zeros.shape, self.meta.capacities.max_logprobs)
        return Drawn(zeros, logprobs, zeros, sampling_mask=empty_mask(zeros.shape, self.mask_capacity))

    def rows_per_chunk(self, options: Options) -> int:
        width = options.vocab_size + (self.mask_capacity or 0)
        return chunks.rows_per_chunk(options.max_chunk_bytes, width, self.meta, self.rows_per_request)


def answer_of(drawn: Drawn, call: Call) -> Answer:
    """Emits each request's tokens as far as they match its drafts."""
    if drawn.sampling_mask is not None:
        is_too_large = (drawn.token_ids >= 0) & (drawn.sampling_mask[:, 0] < 0)
        drawn = drawn._replace(
            token_ids=jnp.where(is_too_large, -Status.SAMPLING_MASK_FULL, drawn.token_ids),
            logprobs=drawn.logprobs.only_where(~is_too_large),
        )
    if call.drafts is None:
        token_ids, status = jnp.maximum(drawn.token_ids, -1), jnp.maximum(-drawn.token_ids, 0)
        output = SampleOutput(token_ids, status, drawn.logprobs, drawn.sampling_mask)
        return Answer(output, drawn.is_fallback, drawn.kept_logits)
    is_ragged = call.cu_num_logits is not None and call.draft_logits is None
    drafts, is_live, is_misshapen = requests_of(call, len(drawn.token_ids if is_ragged else call.logits))
    slots, num_drafts = jnp.arange(call.num_drafts + 1), (drafts >= 0).sum(axis=1)

    def by_slot(values: jax.Array) -> jax.Array:  # [R, ...] -> [B, K + 1, ...]
        if is_ragged:
            return jnp.take(values, call.cu_num_logits[:-1, None] + slots, axis=0, mode="clip")
        return values.reshape(len(drafts), len(slots), *values.shape[1:])

    token_ids, logprobs, is_fallback, _, mask = jax.tree.map(by_slot, drawn)
    token_ids = jnp.where(is_misshapen[:, None], -Status.TOO_MANY_ROWS, token_ids)
    goes_on = (drafts >= 0) & (token_ids[:, :-1] == drafts) & ~is_stop_token(call.meta, drafts)
    is_reached = leading_run(jnp.concatenate([is_live[:, None], goes_on], axis=1))
    is_reached &= slots < settings_of(call.meta).max_tokens_left[:, None]
    is_emitted = is_reached & (token_ids >= 0)
    num_sampled = is_emitted.sum(axis=1)
    verified = VerifyOutput(
        token_ids=jnp.where(is_emitted, token_ids, -1),
        logprobs=logprobs.only_where(is_emitted),
        num_sampled=num_sampled,
        num_rejected=jnp.where(is_live, num_drafts + 1 - num_sampled, 0),
        status=jnp.where(is_reached, jnp.maximum(-token_ids, 0), 0).max(axis=1),
        sampling_mask=None if mask is None else jnp.where(is_emitted[:, :, None], mask, -1),
    )
    is_own = (is_live & ~is_misshapen)[:, None] & (slots <= num_drafts[:, None])
    return Answer(verified, jnp.where(is_own, is_fallback, 0).sum(axis=1))


def requests_of(call: Call, num_rows: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns each request's real drafts, whether it emits, and whether its rows are out of bounds."""
    is_misshapen = jnp.zeros(call.num_requests, bool)
    if call.drafts is None:
        return jnp.zeros((call.num_requests, 0), jnp.int32), ~is_misshapen, is_misshapen
    is_draft, is_live = leading_run(call.drafts >= 0), settings_of(call.meta).is_request != 0
    if call.cu_num_logits is not None:
        counts = jnp.diff(call.cu_num_logits)
        is_draft &= jnp.arange(1, call.num_drafts + 1) < counts[:, None]
        is_live &= counts != 0
        is_misshapen = (counts < 0) | (counts > call.num_drafts + 1) | (call.cu_num_logits[1:] > num_rows)
    if call.in_prefill is not None:
        is_live &= ~call.in_prefill.astype(bool)
    return jnp.where(is_draft, call.drafts, -1), is_live, is_misshapen


def _for_each_row(per_request: Any, request: jax.Array, is_ragged: bool) -> Any:
    """Returns `x[request]` of each array in a pytree. A TPU gathers slowly."""
    if is_ragged:
        return jax.tree.map(lambda x: x[request], per_request)
    return jax.tree.map(lambda x: jnp.repeat(x, len(request) // len(x), axis=0), per_request)


def _key(
    settings: Settings, stream: jax.Array | None, first: jax.Array, offset: jax.Array, options: Options
) -> noise.Key:
    stream = jnp.zeros_like(offset) if stream is None else stream
    words = (settings.seed_low, settings.seed_high, stream, first, first + offset)
    low, high, stream, first, position = (lax.bitcast_convert_type(word, jnp.uint32) for word in words)
    if options.method in (None, "coupled"):
        return noise.row_key(low, high, stream, position)
    # The drafter must not share this noise. And `block` looks at positions that it does not reach, so a
    # later round must not see the same noise there: the round's first position selects it.
    # Without draft logits q is one-hot, and both tests come down to comparing with such a draw.
    return noise.private_key(low, high, first ^ noise.mix(stream), position)
