"""Runs a back end on this machine's device against the reference on its CPU, and times it."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from tpu_spec.api import sample, verify
from tpu_spec.backends.probe import describe
from tpu_spec.bench import workloads
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata

_NUM_POSITIONS, _NUM_DRAFTS = 4, 3
_MOST_TIMED_CALLS, _SECONDS_PER_CASE = 50, 0.25


class Trial(NamedTuple):
    """One call, with the arrays still on the host."""

    name: str
    function: Callable[..., Any]  # `sample` or `verify`
    arrays: tuple[np.ndarray, ...]  # the arguments before `meta`
    requests: dict[str, Any]  # for `from_params`


class Outcome(NamedTuple):
    num_draws: int = 0
    num_different: int = 0
    microseconds: float = 0.0  # the median call, dispatch included
    error: str | None = None


def trials(num_rows: int, vocab_size: int) -> Iterator[Trial]:
    logits = workloads.widen(workloads.synthetic_rows(num_rows), num_rows, vocab_size)
    for name, case in workloads.CASES.items():
        rows = case.reshape(logits)
        yield Trial(name, sample, (rows,), case.requests(rows))
    mixed = workloads.CASES["mixed"].requests(logits)
    # Every slot has the same row, and drafts its best token, so some drafts stand and some fall.
    drafts = np.repeat(logits.astype(np.float32).argmax(axis=1)[:, None], _NUM_DRAFTS, axis=1)
    yield Trial("verify", verify, (np.repeat(logits[:, None], _NUM_DRAFTS + 1, axis=1), drafts), mixed)


def reference_tokens(trial: Trial) -> np.ndarray:
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        raise ValueError("The reference runs on JAX's CPU back end. Add cpu to JAX_PLATFORMS.") from None
    return _tokens(_calls(trial, "reference", cpu))


def run_trial(trial: Trial, implementation: str, expected: np.ndarray) -> Outcome:
    try:
        calls = _calls(trial, implementation, jax.local_devices()[0])
        differs = (_tokens(calls) != expected).reshape(len(calls), expected.shape[1], -1)
        # After its first wrong token a request's others follow from that one.
        return Outcome(
            int((expected >= 0).sum()), int(differs.any(axis=2).sum()), _median_microseconds(calls)
        )
    except Exception as error:  # the compilers raise many kinds, and each belongs in the report
        return Outcome(error=describe(error))


def is_sound(outcomes: list[Outcome]) -> bool:
    """float32 may decide a near tie the other way, in far fewer than one draw in a thousand."""
    allowed = max(1, sum(outcome.num_draws for outcome in outcomes) // 1000)
    return not any(o.error for o in outcomes) and sum(o.num_different for o in outcomes) <= allowed


def _calls(trial: Trial, implementation: str, device: jax.Device) -> list[Callable[[], Any]]:
    """Returns the call at several positions, each with noise of its own."""
    meta = TPUSupportedSamplingMetadata.from_params(**trial.requests, device=device)
    positions = [np.full(meta.padded_num_reqs, 100 * step, np.int32) for step in range(_NUM_POSITIONS)]
    arrays, placed = jax.device_put((trial.arrays, positions), device)
    return [
        functools.partial(trial.function, *arrays, meta, at, implementation=implementation) for at in placed
    ]


def _tokens(calls: list[Callable[[], Any]]) -> np.ndarray:  # i32[positions, B] or i32[positions, B, K + 1]
    return np.stack([jax.device_get(call().token_ids) for call in calls])


def _median_microseconds(calls: list[Callable[[], Any]]) -> float:
    seconds: list[float] = []
    while len(seconds) < len(calls) or (
        len(seconds) < _MOST_TIMED_CALLS and sum(seconds) < _SECONDS_PER_CASE
    ):
        started = time.perf_counter()
        jax.block_until_ready(calls[len(seconds) % len(calls)]())
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds) * 1e6
