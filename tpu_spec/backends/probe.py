"""Tries a kernel on a known input before it is picked automatically."""

import concurrent.futures
import functools
import warnings
from typing import Any

import jax
import numpy as np

from tpu_spec.backends import reference
from tpu_spec.backends.interface import Backend
from tpu_spec.call import Call, Options
from tpu_spec.metadata.params import SamplingParams
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata

# Greedy, and each way that a kernel has of changing the logits and of finding the kept set.
_REQUESTS: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"repetition_penalty": 1.5, "logit_bias": {0: 9.0}},
    {"temperature": 0.8, "top_p": 0.93, "top_k": 50, "presence_penalty": 1.0, "logprobs": 1},
    {"temperature": 2, "top_k": 5, "bad_words_token_ids": [[0]]},
    {"temperature": 2, "top_p": 0.31},
    {"temperature": 2, "min_p": 0.27, "allowed_token_ids": [0]},
    {"temperature": 4, "top_p": 0.61, "top_k": 1000},
)
# A TPU's kernel works on the caller's own buffer for up to 8 rows, and on a copy for more.
_BATCH_SIZES = (8, 20)


@functools.cache
def passes(kernel: Backend, dtype: np.dtype, vocab_size: int) -> bool:
    """Returns whether the kernel gives the reference's tokens on this machine, and warns if it does not.

    A kernel is compiled for one dtype and vocabulary, so each pair is tried, once in a process.
    """
    # A new thread is outside the caller's trace, mesh and transfer guard, which are all thread-local.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        faults = (
            thread.submit(_find_fault, kernel, dtype, vocab_size, size).result() for size in _BATCH_SIZES
        )
        fault = next(filter(None, faults), None)
    if fault:
        warnings.warn(
            f"The {kernel.name} kernel failed its trial on {vocab_size} {dtype} logits, so the slower 'xla' "
            f"draws them instead. Please report this, with the output of `tpu-spec check`. {fault}",
            RuntimeWarning,
            stacklevel=2,
        )
    return not fault


def known_case(dtype: Any, vocab_size: int, num_rows: int = 20) -> tuple[Any, dict[str, Any], Any, Any]:
    """Returns logits, the arguments of `from_params`, positions, and the reference's tokens."""
    logits = np.random.default_rng(0).normal(0, 3, (num_rows, vocab_size)).astype(dtype)
    logits[-1, -1] = np.nan
    history = logits.astype(np.float32).argmax(axis=1)[:, None].tolist()
    requests: dict[str, Any] = {
        "params": [SamplingParams(**_REQUESTS[row % len(_REQUESTS)], seed=row) for row in range(num_rows)],
        "padded_num_reqs": num_rows,
        "vocab_size": vocab_size,
        "output_token_ids": history,
    }
    call = Call(
        logits, TPUSupportedSamplingMetadata.from_params(**requests), np.arange(num_rows, dtype=np.int32)
    )
    return (
        logits,
        requests,
        call.positions,
        reference.run_on_host(call, Options.of(call, vocab_size))[0].token_ids,
    )


def describe(error: Exception) -> str:
    """Returns one line. A compiler's error may hold the whole program."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _find_fault(kernel: Backend, dtype: np.dtype, vocab_size: int, num_rows: int) -> str | None:
    logits, requests, positions, expected = known_case(dtype, vocab_size, num_rows)
    call = Call(logits, TPUSupportedSamplingMetadata.from_params(**requests), positions)
    try:
        with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
            answer = jax.jit(kernel.run, static_argnums=1)(call, Options.of(call, vocab_size))
        drawn = np.asarray(answer.output.token_ids).tolist()
    except Exception as error:  # the compilers raise many kinds
        return f"It raised {describe(error)}"
    return None if drawn == expected.tolist() else f"It drew {drawn} in place of {expected.tolist()}."
