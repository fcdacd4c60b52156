"""The sampler's calls. Each checks its arguments, has the back end chosen, and runs it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tpu_spec.core.call import DEFAULT_CHUNK_BYTES, METHODS, Call, Options
from tpu_spec.core.jax_settings import in_32_bits
from tpu_spec.core.results import Answer, SampleOutput, VerifyOutput
from tpu_spec.metadata.jax_arrays import as_integers, as_numpy
from tpu_spec.metadata.params import parse_integer
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, settings_of, with_settings
from tpu_spec.sampler import arguments
from tpu_spec.sampler.backends import choice
from tpu_spec.sampler.backends.interface import Backend
from tpu_spec.sampler.backends.mesh import run as run_on_mesh
from tpu_spec.sampler.backends.placement import Placement, VocabAxis
from tpu_spec.sampler.backends.xla import processed


def sample(
    logits: jax.Array,  # f32, bf16 or f16 [B, >=V]
    meta: TPUSupportedSamplingMetadata,
    positions: int | jax.Array | None = None,  # i32[B]
    *,
    grammar_bitmask: jax.Array | None = None,  # i32[B, V / 32]
    stream: int | jax.Array = 0,
    logprobs_mode: str = "raw",
    implementation: str | None = None,
    mesh: jax.sharding.Mesh | None = None,
    vocab_axis: VocabAxis = None,
    count_fallbacks: bool = False,
    return_sampling_mask: bool = False,
) -> SampleOutput | Any:
    """Draws one token per row. It works bare and inside `jax.jit`.

    Args:
        logits: one row per padded request. Padding rows are greedy.
        meta: the requests. Call `meta.advance(out.token_ids)` before the next step.
        positions: the index in its sequence of each token being drawn; one int, or one per row. It only
            keys the noise. By default it is the length of the prompt and output that `meta` has been given.
        grammar_bitmask: token t is allowed if bit t % 32 of word t // 32 is set.
        stream: selects independent noise; one int, or one per row.
        logprobs_mode: "raw" for the model's own distribution, "processed" for the one drawn from; or vLLM's
            "processed_logprobs", "raw_logits" or "processed_logits".
        implementation: "pallas", "triton", "xla", "reference", or None for the device's fastest.
        mesh: for sharded logits, which are then not gathered. The results are replicated.
        vocab_axis: the axis or axes of `mesh` that split the vocabulary. The others split the batch.
        count_fallbacks: returns a pair: the usual result, and how many rows of each request took the slow
            path, i32[B].
        return_sampling_mask: also gives the ids of each token's kept set, as `sampling_mask`. A row that
            keeps more than `Capacities.max_sampling_mask` fails with `Status.SAMPLING_MASK_FULL`.
    """
    num_rows = arguments.check_meta(meta)
    vocab_size = arguments.check_logits("logits", logits, (num_rows,), meta.vocab_size)
    arguments.check_logprobs_mode(logprobs_mode)
    call = Call(
        logits,
        meta,
        None if positions is None else arguments.one_or_per_row("positions", positions, num_rows),
        arguments.check_grammar_bitmask(grammar_bitmask, (num_rows,), vocab_size),
        arguments.one_or_per_row("stream", stream, num_rows),
    )
    options = Options(
        vocab_size=vocab_size,
        logprobs_mode=logprobs_mode,
        return_sampling_mask=arguments.check_flag("return_sampling_mask", return_sampling_mask),
    )
    options, placement = arguments.interned((options, Placement.of(call, mesh, vocab_axis)))
    return _output(call, options, implementation, placement, count_fallbacks)


def verify(
    target_logits: jax.Array,  # [B, K + 1, >=V], or with `cu_num_logits` [R, >=V]
    draft_token_ids: jax.Array,  # i32[B, K]
    meta: TPUSupportedSamplingMetadata,
    positions: int | jax.Array | None = None,  # i32[B]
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
    count_fallbacks: bool = False,
    return_sampling_mask: bool = False,
) -> VerifyOutput | Any:
    """Emits each request's accepted drafts and one more token. It works bare and inside `jax.jit`.

    Args:
        target_logits: a request's row i follows its drafts 0 to i - 1.
        draft_token_ids: a request's drafts end at its first -1.
        meta: the requests, without this step's drafts. Call `meta.advance(res.token_ids)` afterwards.
        positions: the index in its sequence of each request's first token being drawn, as for `sample`.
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
        count_fallbacks: as for `sample`.
        return_sampling_mask: as for `sample`. Under every method it is the target's kept set.
    """
    num_reqs = arguments.check_meta(meta)
    arguments.check_choice("method", method, METHODS)
    arguments.check_logprobs_mode(logprobs_mode)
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
        in_prefill = in_prefill if isinstance(in_prefill, jax.Array) else as_numpy("in_prefill", in_prefill)
        if in_prefill.shape != (num_reqs,):
            raise ValueError(f"in_prefill has shape {in_prefill.shape}, but must be ({num_reqs},).")
    call = Call(
        target_logits,
        meta,
        None if positions is None else arguments.one_or_per_row("positions", positions, num_reqs),
        arguments.check_grammar_bitmask(grammar_bitmask, target_logits.shape[:-1], vocab_size),
        None if type(stream) is int and stream == 0 else arguments.one_or_per_row("stream", stream, num_reqs),
        draft_token_ids,
        None if method == "coupled" or not num_drafts else draft_logits,
        cu_num_logits,
        in_prefill,
    )
    options = Options(
        vocab_size=vocab_size,
        logprobs_mode=logprobs_mode,
        return_sampling_mask=arguments.check_flag("return_sampling_mask", return_sampling_mask),
        max_chunk_bytes=parse_integer("max_chunk_bytes", max_chunk_bytes, low=1),
        method=method,
    )
    options, placement = arguments.interned((options, Placement.of(call, mesh, vocab_axis)))
    return _output(call, options, implementation, placement, count_fallbacks)


def processed_logits(
    logits: jax.Array,  # f32, bf16 or f16 [B, >=V]
    meta: TPUSupportedSamplingMetadata,
    *,
    grammar_bitmask: jax.Array | None = None,  # i32[B, V / 32]
) -> jax.Array:  # f32[B, V]
    """Returns logits whose softmax is the distribution that `sample` draws from.

    They are the logits after bias and penalties, divided by the temperature, and -inf outside the kept
    set. A greedy row keeps its best token alone, and a row that would fail keeps none. Where the quotient
    would lose precision, as at a temperature of 1e-7, the row's maximum is subtracted first.

    Under `jax.grad` the kept set is held constant.
    """
    num_rows = arguments.check_meta(meta)
    vocab_size = arguments.check_logits("logits", logits, (num_rows,), meta.vocab_size)
    grammar_bitmask = arguments.check_grammar_bitmask(grammar_bitmask, (num_rows,), vocab_size)
    return processed.processed_logits(logits, meta, grammar_bitmask, vocab_size)


def draw_draft(
    logits: jax.Array,  # [B, V], in target ids
    meta: TPUSupportedSamplingMetadata,  # advanced by the earlier drafts
    positions: jax.Array,  # i32[B]: this draft's index in its sequence
    stream: jax.Array,  # i32[B]
    *,
    keeps_logits: bool = False,
    implementation: str | None = None,
    mesh: jax.sharding.Mesh | None = None,  # its chips share out the rows
) -> tuple[jax.Array, jax.Array | None]:  # i32[B], -1 where the row failed; f32[B, V]
    """Draws `sample`'s tokens, with no logprobs. `keeps_logits` also gives `verify` its `draft_logits`."""
    meta = with_settings(meta, num_logprobs=jnp.full(len(logits), -1, jnp.int32))
    options = Options(vocab_size=logits.shape[1], is_draft=True, keeps_logits=keeps_logits)
    call = Call(logits, meta, positions, stream=stream)
    answer = _answer(call, options, implementation, Placement.of(call, mesh, None))
    return answer.output.token_ids, answer.kept_logits


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _output(
    call: Call, options: Options, implementation: str | None, placement: Placement | None, counts: bool
) -> Any:
    answer = _answer(call, options, implementation, placement)
    return (answer.output, answer.num_fallbacks) if counts else answer.output


@in_32_bits
def _answer(call: Call, options: Options, implementation: str | None, placement: Placement | None) -> Answer:
    def run(backend: Backend, call: Call) -> Answer:
        return run_on_mesh(backend, placement, call, options) if placement else backend.run(call, options)

    # The back ends take one position and one stream for each request, and integers with a sign.
    positions = settings_of(call.meta).position if call.positions is None else call.positions
    call = call._replace(positions=jnp.broadcast_to(positions, call.meta.padded_num_reqs))
    stream = None if call.stream is None else jnp.broadcast_to(call.stream, call.num_requests)
    integers = {name: getattr(call, name) for name in ("positions", "drafts", "cu_num_logits")}
    call = call._replace(**jax.tree.map(lambda x: x.astype(jnp.int32), integers | {"stream": stream}))
    backends = choice.choose(implementation, call, options, placement)
    if len(backends) == 1:
        return run(backends["default"], call)
    return lax.platform_dependent(call, **{name: functools.partial(run, x) for name, x in backends.items()})
