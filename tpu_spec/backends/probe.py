"""Tries a kernel on a known input before it is picked automatically."""

import concurrent.futures
import functools
import importlib
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.metadata.params import SamplingParams
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata
from tpu_spec.sampling import reference

Draw = Callable[[jax.Array, DrawParams, int], jax.Array]

# (scale, min_score, top_p, top_k): greedy, and each way that a kernel has of finding the kept set.
_FILTERS = (
    (0.0, -np.inf, 1.0, 0),
    (1.0, -np.inf, 1.0, 0),
    (1.25, -np.inf, 0.93, 50),
    (0.5, -np.inf, 1.0, 5),
    (0.5, -np.inf, 0.31, 0),
    (0.5, -1.3, 1.0, 0),
    (0.25, -np.inf, 0.61, 1000),
)
_NUM_ROWS = 16


@functools.cache
def passes(name: str, kernel: Draw, dtype: np.dtype, vocab_size: int) -> bool:
    """Returns whether the kernel gives the reference's tokens on this machine, and warns if it does not.

    A kernel is compiled for one dtype and vocabulary, so each pair is tried, once in a process.
    """
    # A new thread is outside the caller's trace, mesh and transfer guard, which are all thread-local.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        fault = thread.submit(_find_fault, kernel, dtype, vocab_size).result()
    if fault:
        warnings.warn(
            f"The {name} kernel failed its trial on {vocab_size} {dtype} logits, so the slower 'xla' "
            f"draws them instead. Please report this, with the output of `tpu-spec check`. {fault}",
            RuntimeWarning,
            stacklevel=2,
        )
    return not fault


def _find_fault(kernel: Draw, dtype: np.dtype, vocab_size: int) -> str | None:
    logits, params = _known_input(dtype, vocab_size)
    rows: Iterable[Any] = zip(logits.astype(np.float64), *params, strict=True)
    expected = [int(reference.draw_row(*row)) for row in rows]  # on the host, with no callback to go wrong
    try:
        logits, params = jax.device_put((logits, params), jax.local_devices()[0])
        drawn = jax.device_get(kernel(logits, params, vocab_size)).tolist()
    except Exception as error:  # the compilers raise many kinds
        return f"It raised {describe(error)}"
    return None if drawn == expected else f"It drew {drawn} in place of {expected}."


def describe(error: Exception) -> str:
    """Returns one line. A compiler's error may hold the whole program."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _known_input(dtype: np.dtype, vocab_size: int) -> tuple[Any, DrawParams]:
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (_NUM_ROWS, vocab_size)).astype(dtype)
    logits[-2], logits[-1, -1] = -np.inf, np.nan
    scale, min_score, top_p, top_k = np.resize(np.array(_FILTERS, np.float32), (_NUM_ROWS, 4)).T
    top_k = np.where(top_k < vocab_size, top_k, 0).astype(np.int32)
    keys = rng.integers(0, 2**32, (2, _NUM_ROWS), np.uint32)
    return logits, DrawParams._make([scale, min_score, top_p, top_k, *keys])


def known_case(dtype: Any, vocab_size: int, num_rows: int = 20) -> tuple[Any, dict[str, Any], Any, Any]:
    """Returns logits, the arguments of `from_params`, positions, and the reference's tokens."""
    logits = np.random.default_rng(0).normal(0, 3, (num_rows, vocab_size)).astype(dtype)
    params = [SamplingParams(top_k=row % 3 * 20, top_p=0.93, seed=row) for row in range(num_rows)]
    requests: dict[str, Any] = {"params": params, "padded_num_reqs": num_rows, "vocab_size": vocab_size}
    positions = np.arange(num_rows, dtype=np.int32)
    sample = importlib.import_module("tpu_spec.api").sample
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        meta = TPUSupportedSamplingMetadata.from_params(**requests)
        drawn = sample(logits, meta, positions, implementation="reference")
    return logits, requests, positions, np.asarray(drawn.token_ids)
