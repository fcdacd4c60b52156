"""Tries a kernel on a known input before it is picked automatically."""

import concurrent.futures
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from tpu_spec import noise
from tpu_spec.backends import reference
from tpu_spec.call import Call, Options
from tpu_spec.jax_settings import in_32_bits
from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.metadata.params import SamplingParams
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, settings_of

# Greedy, and each way that a kernel has of finding the kept set.
_FILTERS: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.8, "top_p": 0.93, "top_k": 50},
    {"temperature": 2, "top_k": 5},
    {"temperature": 2, "top_p": 0.31},
    {"temperature": 2, "min_p": 0.27},
    {"temperature": 4, "top_p": 0.61, "top_k": 1000},
)
_EVERY_KIND = (
    *_FILTERS,
    {"temperature": 0, "repetition_penalty": 1.5, "presence_penalty": 2.0, "logprobs": 1},
    {"top_k": 50, "logit_bias": {0: 50.0}},
    {"logit_bias": {0: 50.0}, "bad_words_token_ids": [[0]]},
    {"allowed_token_ids": [0]},
)


@functools.cache
def draw_passes(name: str, draw: Callable[..., jax.Array], dtype: np.dtype, vocab_size: int) -> bool:
    """Returns whether a `choice.Draw` gives the reference's tokens here, and warns if it does not.

    A kernel is compiled for one dtype and vocabulary, so each pair is tried, once in a process.
    """

    def tokens(call: Call) -> jax.Array:
        settings = settings_of(call.meta)
        words = (settings.seed_low, settings.seed_high, 0 * call.positions, call.positions)
        key = noise.row_key(*(word.view(np.uint32) for word in words))
        return draw(call.logits, DrawParams.of(settings, key, vocab_size), vocab_size)

    # A TPU's kernel may work on the caller's own buffer for up to 8 rows, and works on a copy for more.
    return all(_passes(name, tokens, dtype, vocab_size, num_rows, _FILTERS) for num_rows in (8, 16))


@functools.cache
def call_passes(name: str, run: Callable[..., Any], dtype: np.dtype, vocab_size: int) -> bool:
    """As `draw_passes`, for a `choice.WholeCall`."""
    options = Options(vocab_size=vocab_size)
    return _passes(name, lambda call: run(call, options)[0].token_ids, dtype, vocab_size, 16, _EVERY_KIND)


def known_case(
    dtype: Any, vocab_size: int, num_rows: int = 16, kinds: Sequence[dict[str, Any]] = _EVERY_KIND
) -> tuple[np.ndarray, dict[str, Any], np.ndarray, np.ndarray]:
    """Returns logits, the arguments of `from_params`, positions, and the reference's tokens."""
    logits = np.random.default_rng(0).normal(0, 3, (num_rows, vocab_size)).astype(dtype)
    logits[-1, -1] = np.nan
    requests: dict[str, Any] = {
        "params": [SamplingParams(**kinds[row % len(kinds)], seed=row) for row in range(num_rows)],
        "padded_num_reqs": num_rows,
        "vocab_size": vocab_size,
        "output_token_ids": logits.astype(np.float32).argmax(axis=1)[:, None].tolist(),
    }
    positions = np.arange(num_rows, dtype=np.int32)
    call = Call(logits, TPUSupportedSamplingMetadata.from_params(**requests), positions)
    output, _ = reference.run_on_host(call, Options(vocab_size=vocab_size))
    return logits, requests, positions, output.token_ids


def describe(error: Exception) -> str:
    """Returns one line. A compiler's error may hold the whole program."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _passes(
    name: str,
    tokens: Callable[[Call], jax.Array],
    dtype: np.dtype,
    vocab_size: int,
    num_rows: int,
    kinds: Sequence[dict[str, Any]],
) -> bool:
    def find_fault() -> str | None:
        logits, requests, positions, expected = known_case(dtype, vocab_size, num_rows, kinds)
        call = Call(logits, TPUSupportedSamplingMetadata.from_params(**requests), positions)
        try:
            drawn = np.maximum(np.asarray(in_32_bits(tokens)(jax.device_put(call))), -1).tolist()
        except Exception as error:  # the compilers raise many kinds
            return f"It raised {describe(error)}"
        return None if drawn == expected.tolist() else f"It drew {drawn} in place of {expected.tolist()}."

    # A new thread is outside the caller's trace, mesh and transfer guard, which are all thread-local.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        fault = thread.submit(find_fault).result()
    if fault:
        warnings.warn(
            f"The {name} kernel failed its trial on {vocab_size} {dtype} logits, so the slower 'xla' "
            f"draws them instead. Please report this, with the output of `tpu-spec check`. {fault}",
            RuntimeWarning,
            stacklevel=3,
        )
    return not fault
