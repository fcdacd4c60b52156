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
from tpu_spec.jax_settings import in_32_bits
from tpu_spec.metadata.params import SamplingParams
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata

# Greedy, each way that a kernel has of finding the kept set, and each kind of adjustment.
_KINDS: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.8, "top_p": 0.93, "top_k": 50},
    {"temperature": 2, "top_k": 5},
    {"temperature": 2, "top_p": 0.31},
    {"temperature": 2, "min_p": 0.27},
    {"temperature": 4, "top_p": 0.61, "top_k": 1000},
    {"temperature": 0, "repetition_penalty": 1.5, "presence_penalty": 2.0, "logprobs": 1},
    {"top_k": 50, "logit_bias": {0: 50.0}},
    {"logit_bias": {0: 50.0}, "bad_words_token_ids": [[0]]},
    {"allowed_token_ids": [0]},
)


@functools.cache
def passes(backend: Backend, dtype: np.dtype, vocab_size: int, batch_sizes: tuple[int, ...]) -> bool:
    """Returns whether the back end gives the reference's tokens here, and warns if it does not.

    A kernel is compiled for one dtype and vocabulary, so each pair is tried, once in a process.
    """

    @jax.jit
    @in_32_bits
    def tokens(call: Call) -> jax.Array:
        return backend.run(call, Options(vocab_size=vocab_size)).output.token_ids

    def find_fault() -> str | None:
        for num_rows in batch_sizes:
            logits, requests, positions, expected = known_case(dtype, vocab_size, num_rows)
            call = Call(
                logits, TPUSupportedSamplingMetadata.from_params(**requests), positions, stream=0 * positions
            )
            try:
                drawn = tokens(jax.device_put(call)).tolist()
            except Exception as error:  # the compilers raise many kinds
                return f"It raised {describe(error)}"
            if drawn != expected.tolist():
                return f"It drew {drawn} in place of {expected.tolist()}."
        return None

    # A new thread is outside the caller's trace, mesh and transfer guard, which are all thread-local.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        fault = thread.submit(find_fault).result()
    if fault:
        warnings.warn(
            f"The {backend.name} kernel failed its trial on {vocab_size} {dtype} logits, so the slower 'xla' "
            f"draws them instead. Please report this, with the output of `tpu-spec check`. {fault}",
            RuntimeWarning,
            stacklevel=3,
        )
    return not fault


def known_case(
    dtype: Any, vocab_size: int, num_rows: int = 16
) -> tuple[np.ndarray, dict[str, Any], np.ndarray, np.ndarray]:
    """Returns logits, the arguments of `from_params`, positions, and the reference's tokens."""
    logits = np.random.default_rng(0).normal(0, 3, (num_rows, vocab_size)).astype(dtype)
    logits[-1, -1] = np.nan
    requests: dict[str, Any] = {
        "params": [SamplingParams(**_KINDS[row % len(_KINDS)], seed=row) for row in range(num_rows)],
        "padded_num_reqs": num_rows,
        "vocab_size": vocab_size,
        "prompt_token_ids": [[]] * num_rows,
        "output_token_ids": logits.astype(np.float32).argmax(axis=1)[:, None].tolist(),
    }
    positions = np.arange(num_rows, dtype=np.int32)
    call = Call(logits, TPUSupportedSamplingMetadata.from_params(**requests), positions)
    output, _ = reference.run_on_host(call, Options(vocab_size=vocab_size))
    return logits, requests, positions, output.token_ids


def describe(error: Exception) -> str:
    """Returns one line. A compiler's error may hold the whole program."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
