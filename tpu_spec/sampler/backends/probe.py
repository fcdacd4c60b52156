"""Tries a sampling kernel on a known input before it is picked automatically."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from tpu_spec.core.call import Call, Options
from tpu_spec.core.jax_settings import in_32_bits
from tpu_spec.metadata.params import SamplingParams
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata
from tpu_spec.sampler.backends import reference, trials
from tpu_spec.sampler.backends.interface import Backend

# Greedy, each way that a kernel has of finding the kept set, and each way of adjusting a row.
_REQUESTS: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 1, "logprobs": 2},
    {"temperature": 0.8, "top_p": 0.93, "top_k": 50, "logprobs": 2},
    {"temperature": 2, "top_k": 5},
    {"temperature": 2, "top_p": 0.31, "logprobs": 0},
    {"temperature": 2, "min_p": 0.27},
    {"temperature": 4, "top_p": 0.61, "top_k": 1000, "logprobs": 1},
    {"temperature": 0, "repetition_penalty": 1.5, "presence_penalty": 2.0, "logprobs": 1},
    {"top_k": 50, "logit_bias": {0: 50.0}},
    {"logit_bias": {0: 50.0}, "bad_words_token_ids": [[0]], "frequency_penalty": 2.0, "logprobs": 1},
    {"allowed_token_ids": [0]},
    {"top_k": 20, "repetition_penalty": 0.7, "frequency_penalty": -1.0, "logprobs": 1},
    {"temperature": 0.1, "repetition_penalty": 3.0, "presence_penalty": 2.0},
    {"top_k": 30, "logit_bias": {0: 12.0}, "logprob_token_ids": [0, 0]},
)
_NUM_DRAFTS = 2
# A v4's and a v5e's `log` is off by up to 5e-4 of its value, and a near tie may move the nucleus's edge.
_TOLERANCE = 1e-2

# Runs a function of a call on the chips. It takes and returns arrays on the host.
Runner = Callable[[Callable[..., Any], Call], Any]
other_runtime: contextvars.ContextVar[Runner | None] = contextvars.ContextVar("runtime", default=None)


class Kind(NamedTuple):
    """What a kernel is compiled for, but for its batch."""

    options: Options
    dtype: Any
    has_drafts: bool = False
    draft_dtype: Any = None  # of the draft logits

    @classmethod
    def of(cls, call: Call, options: Options) -> Self:
        draft_dtype = None if call.draft_logits is None else call.draft_logits.dtype
        # Without draft logits, every method runs the same kernel.
        method = options.method if draft_dtype is not None else "coupled" if call.num_drafts else None
        plain = dataclasses.replace(options, method=method, max_chunk_bytes=Options.max_chunk_bytes)
        return cls(plain, call.logits.dtype, call.num_drafts > 0, draft_dtype)


@contextlib.contextmanager
def through(runner: Runner) -> Iterator[None]:
    """For calls that are traced inside: another runtime than JAX's has the TPU, and runs the probe."""
    token = other_runtime.set(runner)
    try:
        yield
    finally:
        other_runtime.reset(token)


@functools.cache
def passes(
    backend: Backend,
    kind: Kind,
    batch_sizes: tuple[int, ...],
    mesh: Mesh | AbstractMesh | None = None,
    runner: Runner | None = None,
) -> bool:
    """Returns whether the back end gives the reference's results, and warns if it does not."""
    name = f"The {backend.name} kernel for {kind.options.vocab_size} {kind.dtype} logits"
    return trials.passes(name, lambda: _fault(backend, kind, batch_sizes, runner or _run_in_jax), mesh)


@functools.cache  # a second mesh asks its hosts again, but need not try again
def _fault(backend: Backend, kind: Kind, batch_sizes: tuple[int, ...], runner: Runner) -> str | None:
    @in_32_bits
    def probe(call: Call) -> Any:
        answer = backend.run(call, kind.options)
        return answer.output, answer.kept_logits

    for num_requests in batch_sizes:
        call = _known_call(kind, num_requests)
        actual, expected = runner(probe, call), reference.run_on_host(call, kind.options)
        drawn, right = actual[0].token_ids, expected[0].token_ids
        if not np.array_equal(drawn, right):
            return f"It drew {drawn.tolist()} in place of {right.tolist()}."
        for ours, theirs in zip(_figures(*actual), _figures(*expected), strict=True):
            if not np.allclose(ours, theirs, rtol=_TOLERANCE, atol=_TOLERANCE):
                return f"It drew the right tokens, but gave {ours.ravel()} in place of {theirs.ravel()}."
    return None


def _figures(output: Any, kept_logits: np.ndarray | None) -> list[np.ndarray]:
    return jax.tree.leaves((output, jax.tree.map(lambda x: np.logaddexp.reduce(x, axis=1), kept_logits)))


def _run_in_jax(function: Callable[..., Any], call: Call) -> Any:
    return jax.device_get(jax.jit(function)(jax.device_put(call)))


def _known_call(kind: Kind, num_requests: int) -> Call:
    logits, requests, positions = _known_rows(kind.dtype, kind.options.vocab_size, num_requests)
    if kind.options.is_draft:
        requests["params"] = [
            dataclasses.replace(x, logprobs=None, logprob_token_ids=None) for x in requests["params"]
        ]
    call = Call(logits, TPUSupportedSamplingMetadata.from_params(**requests), positions, stream=0 * positions)
    if not kind.has_drafts:
        return call
    # Every position has the same row, and a drafter close to it, so some drafts stand and some fall.
    target = np.repeat(logits[:, None], _NUM_DRAFTS + 1, axis=1)
    drafter = target[:, 1:].astype(np.float32) + np.random.default_rng(1).normal(0, 0.5, target[:, 1:].shape)
    draft_logits = None if kind.draft_dtype is None else drafter.astype(kind.draft_dtype)
    return call._replace(
        logits=target, drafts=drafter.argmax(axis=2).astype(np.int32), draft_logits=draft_logits
    )


def _known_rows(dtype: Any, vocab_size: int, num_rows: int) -> tuple[np.ndarray, dict[str, Any], np.ndarray]:
    logits = np.random.default_rng(0).normal(0, 3, (num_rows, vocab_size)).astype(dtype)
    logits[-1, -1] = np.nan
    best_first = np.argsort(-logits.astype(np.float32), axis=1)
    requests: dict[str, Any] = {
        "params": [SamplingParams(**_REQUESTS[row % len(_REQUESTS)], seed=row) for row in range(num_rows)],
        "padded_num_reqs": num_rows,
        "vocab_size": vocab_size,
        "prompt_token_ids": best_first[:, 1:3].tolist(),
        "output_token_ids": best_first[:, :2].tolist(),
    }
    return logits, requests, np.arange(num_rows, dtype=np.int32)


def known_case(
    dtype: Any, vocab_size: int, num_rows: int = 16
) -> tuple[np.ndarray, dict[str, Any], np.ndarray, np.ndarray]:
    """Returns logits, the arguments of `from_params`, positions, and the reference's tokens."""
    logits, requests, positions = _known_rows(dtype, vocab_size, num_rows)
    call = Call(logits, TPUSupportedSamplingMetadata.from_params(**requests), positions)
    output, _ = reference.run_on_host(call, Options(vocab_size=vocab_size))
    return logits, requests, positions, output.token_ids
