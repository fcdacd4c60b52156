"""`verify`: draws a token at every draft position, and emits them as far as the drafts agree."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from tpu_spec import arguments, noise
from tpu_spec.backends import choice
from tpu_spec.call import METHODS
from tpu_spec.jax_settings import in_32_bits
from tpu_spec.metadata.draw_params import DrawParams, Status
from tpu_spec.metadata.layout import DEFAULT_CHUNK_BYTES
from tpu_spec.metadata.params import parse_integer
from tpu_spec.metadata.ragged import leading_run
from tpu_spec.metadata.sampling_metadata import (
    TPUSupportedSamplingMetadata,
    as_integers,
    is_stop_token,
    settings_of,
)
from tpu_spec.results import Logprobs, VerifyOutput
from tpu_spec.sampling.described_rows import Options, Rows, for_each_row
from tpu_spec.sampling.logprobs import only_where
from tpu_spec.sampling.rows import key_words
from tpu_spec.sampling.sharded.placement import (
    Placement,
    VocabAxis,
    all_rows,
    num_row_shards,
    own_rows,
    run_placed,
)
from tpu_spec.sampling.sharded.rows import draw_rows
from tpu_spec.sampling.whole_call import or_whole_call
from tpu_spec.verification.ratio_tests import DraftsWithLogits


def verify(
    target_logits: jax.Array,  # [B, K + 1, >=V], or with `cu_num_logits` [R, >=V]
    draft_token_ids: jax.Array,  # i32[B, K]
    meta: TPUSupportedSamplingMetadata,
    positions: jax.Array,  # i32[B]
    *,
    draft_logits: jax.Array | None = None,  # [B, K, >=V]
    method: str = "coupled",
    grammar_bitmask: jax.Array | None = None,  # i32[B, K + 1, V / 32], or i32[R, V / 32]
    logprobs_mode: str = "raw",
    implementation: str | None = None,
    cu_num_logits: jax.Array | None = None,  # i32[B + 1]
    in_prefill: jax.Array | np.ndarray | None = None,  # bool[B]
    max_chunk_bytes: int = DEFAULT_CHUNK_BYTES,
    mesh: jax.sharding.Mesh | None = None,
    vocab_axis: VocabAxis = None,
    stream: int | jax.Array = 0,
) -> VerifyOutput:
    """Emits each request's accepted drafts and one more token. It works bare and inside `jax.jit`.

    Args:
        target_logits: a request's row i follows its drafts 0 to i - 1.
        draft_token_ids: a request's drafts end at its first -1.
        meta: the requests, without this step's drafts. Call `meta.advance(res.token_ids)` afterwards.
        positions: the index in its sequence of each request's first token being drawn.
        draft_logits: for "rejection" and "block", the logits that the drafts were really drawn from:
            before the temperature, in target ids, and -inf where filtered. "coupled" has no need of them.
        method: "coupled" emits the tokens that `sample` would. "rejection" and "block" emit the same
            distribution. For "block" with `draft_logits`, draft with a `stream` that is new in each round.
        grammar_bitmask: one mask per row of `target_logits`, as for `sample`.
        logprobs_mode: as for `sample`.
        implementation: as for `sample`.
        cu_num_logits: for flat logits, where request b owns at most K + 1 rows, from [b] up to [b + 1].
        in_prefill: requests that emit nothing yet. See `gather_drafts`.
        max_chunk_bytes: a bound on the temporaries. At least one whole request is processed at a time.
        mesh: as for `sample`.
        vocab_axis: as for `sample`.
        stream: as for `sample`. Under "coupled", the tokens are those that `sample` draws with this stream.
    """
    num_reqs = arguments.check_meta(meta)
    arguments.check_choice("method", method, METHODS)
    arguments.check_logprobs_mode(logprobs_mode)
    choice.check_implementation(implementation)
    draft_token_ids = as_integers("draft_token_ids", draft_token_ids)
    if draft_token_ids.ndim != 2 or len(draft_token_ids) != num_reqs:
        raise ValueError(f"draft_token_ids has shape {draft_token_ids.shape}, but must be ({num_reqs}, K).")
    num_drafts = draft_token_ids.shape[1]
    leading = (num_reqs, num_drafts + 1) if cu_num_logits is None else (None,)
    vocab_size = arguments.check_logits("target_logits", target_logits, leading, meta.vocab_size)
    if draft_logits is not None:
        arguments.check_logits("draft_logits", draft_logits, (num_reqs, num_drafts), vocab_size)
    if cu_num_logits is not None:
        cu_num_logits = arguments.integers("cu_num_logits", cu_num_logits, (num_reqs + 1,))
    if in_prefill is not None:
        in_prefill = in_prefill if isinstance(in_prefill, jax.Array) else np.asarray(in_prefill)
        if in_prefill.shape != (num_reqs,):
            raise ValueError(f"in_prefill has shape {in_prefill.shape}, but must be ({num_reqs},).")
    options = Options(
        vocab_size=vocab_size,
        logprobs_mode=logprobs_mode,
        implementation=implementation,
        max_chunk_bytes=parse_integer("max_chunk_bytes", max_chunk_bytes, low=1),
        is_ragged=cu_num_logits is not None,
    )
    if method == "coupled" or not num_drafts:
        draft_logits = None
    # Flat rows do not line up with their requests' draft logits, so the two cannot be split alike.
    needs_whole_requests = draft_logits is not None or implementation in choice.WHOLE_CALLS
    num_rows_to_split = 1 if cu_num_logits is not None and needs_whole_requests else len(target_logits)
    return _verify(
        target_logits,
        draft_token_ids,
        meta,
        arguments.integers("positions", positions, (num_reqs,)),
        draft_logits,
        arguments.check_grammar_bitmask(grammar_bitmask, target_logits.shape[:-1], vocab_size),
        cu_num_logits,
        in_prefill,
        None if type(stream) is int and stream == 0 else arguments.one_or_per_row("stream", stream, num_reqs),
        method,
        options,
        Placement.of(mesh, vocab_axis, (target_logits, positions, meta), num_rows_to_split, implementation),
    )


@functools.partial(jax.jit, static_argnames=("method", "options", "placement"))
@in_32_bits
def _verify(
    logits: jax.Array,
    drafts: jax.Array,
    meta: TPUSupportedSamplingMetadata,
    positions: jax.Array,
    draft_logits: jax.Array | None,
    grammar_bitmask: jax.Array | None,
    cu_num_logits: jax.Array | None,
    in_prefill: jax.Array | None,
    stream: jax.Array | None,
    method: str,
    options: Options,
    placement: Placement | None,
) -> VerifyOutput:
    requests = {"drafts": drafts, "meta": meta, "positions": positions, "in_prefill": in_prefill}
    requests["stream"] = None if stream is None else jnp.broadcast_to(stream, len(positions))
    is_flat = cu_num_logits is not None
    in_jax = functools.partial(_verify_part, method=method, options=options, placement=placement)
    return run_placed(
        placement,
        or_whole_call(in_jax, options, placement, method),
        {"logits": logits, "draft_logits": draft_logits},
        {"grammar_bitmask": grammar_bitmask, **({} if is_flat else requests)},
        {"cu_num_logits": cu_num_logits, **(requests if is_flat else {})},
    )


def _verify_part(
    logits: jax.Array,
    drafts: jax.Array,
    meta: TPUSupportedSamplingMetadata,
    positions: jax.Array,
    draft_logits: jax.Array | None,
    grammar_bitmask: jax.Array | None,
    cu_num_logits: jax.Array | None,
    in_prefill: jax.Array | None,
    stream: jax.Array | None,
    method: str,
    options: Options,
    placement: Placement | None,
) -> VerifyOutput:
    """On a mesh, dense logits are split by request. Flat ones are split by row, and every request is here."""
    by_request, by_row = (placement, None) if cu_num_logits is None else (None, placement)
    num_reqs, num_drafts = drafts.shape
    row_ids = jnp.arange(math.prod(logits.shape[:-1]) * num_row_shards(by_row))
    slots = jnp.arange(num_drafts + 1)
    if cu_num_logits is None:
        cu_num_logits = jnp.arange(num_reqs + 1) * (num_drafts + 1)
        request, offset = jnp.divmod(row_ids, num_drafts + 1)
    else:
        cu_num_logits = cu_num_logits.astype(jnp.int32)
        request = jnp.sum(row_ids[:, None] >= cu_num_logits[1:-1], axis=1)
        offset = row_ids - cu_num_logits[request]
    num_rows = jnp.diff(cu_num_logits)
    is_draft = leading_run(drafts >= 0) & (slots[1:] < num_rows[:, None])
    drafts = jnp.where(is_draft, drafts.astype(jnp.int32), -1)

    ratio_test = None if draft_logits is None else DraftsWithLogits(drafts, draft_logits, method == "block")
    rows = _describe_rows(meta, positions, stream, request, offset, method, options)
    runs = cu_num_logits if num_row_shards(by_row) == 1 else jnp.arange(len(logits) + 1)
    per_row = draw_rows(
        placement, logits, own_rows(by_row, rows), runs, meta, drafts, grammar_bitmask, options, ratio_test
    )
    per_row = all_rows(by_row, per_row)

    def by_slot(values: jax.Array) -> jax.Array:  # [R, ...] -> [B, K + 1, ...]
        if options.is_ragged:
            return jnp.take(values, cu_num_logits[:-1, None] + slots, axis=0, mode="clip")
        return values.reshape(num_reqs, len(slots), *values.shape[1:])

    results, logprobs = jax.tree.map(by_slot, per_row)

    is_misshapen = (num_rows < 0) | (num_rows > num_drafts + 1) | (cu_num_logits[1:] > len(row_ids))
    results = jnp.where(is_misshapen[:, None], -Status.TOO_MANY_ROWS, results)
    is_live = (settings_of(meta).is_request != 0) & (num_rows != 0)
    if in_prefill is not None:
        is_live &= ~jnp.asarray(in_prefill, bool)
    return all_rows(by_request, _emit(results, logprobs, drafts, meta, is_live))


def _describe_rows(
    meta: TPUSupportedSamplingMetadata,
    positions: jax.Array,  # i32[B]
    stream: jax.Array | None,  # i32[B]
    request: jax.Array,  # i32[R]
    offset: jax.Array,  # i32[R]
    method: str,
    options: Options,
) -> Rows:
    row_meta, first_position, stream = for_each_row((meta, positions, stream), request, options)
    settings = settings_of(row_meta)
    if method == "coupled":
        stream = jnp.zeros_like(offset) if stream is None else stream
        key = noise.row_key(*key_words(settings, stream, first_position + offset))
    else:
        # The drafter must not share this noise. And `block` looks at positions that it does not reach,
        # so a later round must not see the same noise there: the round's first position selects it.
        # Without draft logits q is one-hot, and both tests come down to comparing with such a draw.
        low, high, first, position = key_words(settings, first_position, first_position + offset)
        first = first if stream is None else first ^ noise.mix(stream.view(jnp.uint32))
        key = noise.private_key(low, high, first, position)
    return Rows(request, offset, DrawParams.of(settings, key, options.vocab_size))


def _emit(
    results: jax.Array,  # i32[B, K + 1]: a token, or minus a status
    logprobs: Logprobs,
    drafts: jax.Array,  # i32[B, K]
    meta: TPUSupportedSamplingMetadata,
    is_live: jax.Array,  # bool[B]
) -> VerifyOutput:
    goes_on = (drafts >= 0) & (results[:, :-1] == drafts) & ~is_stop_token(meta, drafts)
    is_reached = leading_run(jnp.concatenate([is_live[:, None], goes_on], axis=1))
    is_reached &= jnp.arange(results.shape[1]) < settings_of(meta).max_tokens_left[:, None]
    is_emitted = is_reached & (results >= 0)
    num_sampled = is_emitted.sum(axis=1, dtype=jnp.int32)
    return VerifyOutput(
        token_ids=jnp.where(is_emitted, results, -1),
        logprobs=only_where(is_emitted, logprobs),
        num_sampled=num_sampled,
        num_rejected=jnp.where(is_live, (drafts >= 0).sum(axis=1, dtype=jnp.int32) + 1 - num_sampled, 0),
        status=jnp.where(is_reached, jnp.maximum(-results, 0), 0).max(axis=1),
    )
