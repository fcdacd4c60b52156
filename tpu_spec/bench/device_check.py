"""Runs a back end on this machine's device against the reference on its host, and times it."""

import dataclasses
import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpu_spec.bench import workloads
from tpu_spec.core.call import METHODS, Call, Options
from tpu_spec.metadata.layout import bitmask_words
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata
from tpu_spec.models import attention_probe
from tpu_spec.models.attention import PagedAttention
from tpu_spec.models.dflash_attention import ContextAttention
from tpu_spec.sampler.api import sample, verify
from tpu_spec.sampler.backends import reference
from tpu_spec.sampler.backends.trials import describe, fault_of

_NUM_POSITIONS, _NUM_DRAFTS = 4, 3
_MOST_TIMED_CALLS, _SECONDS_PER_CASE = 50, 0.25
# A v4's and a v5e's `log` is off by up to 5e-4 of its value.
_LOGPROB_TOLERANCE = 1e-3


class Trial(NamedTuple):
    """One call, with the arrays still on the host."""

    name: str
    call: Call
    method: str | None = None  # None for `sample`
    logprobs_mode: str = "raw"


class Outcome(NamedTuple):
    num_draws: int = 0
    num_different: int = 0
    microseconds: float = 0.0  # the median call, dispatch included
    error: str | None = None


def trials(batch_sizes: Sequence[int], vocab_size: int) -> Iterator[Trial]:
    """Every parameter and method at each size, and the benchmark's cases at the largest."""
    largest = max(batch_sizes)
    logits = workloads.widen(workloads.synthetic_rows(largest), largest, vocab_size)
    for name, case in workloads.CASES.items():
        rows = case.reshape(logits)
        yield Trial(name, Call(rows, TPUSupportedSamplingMetadata.from_params(**case.requests(rows)), None))
    for size in batch_sizes:
        rows, rng = logits[:size], np.random.default_rng(size)
        meta, grammar = _every_parameter(rows), np.full((size, bitmask_words(vocab_size)), -1, np.int32)
        grammar[::3] = rng.integers(-(2**31), 2**31, grammar[::3].shape)
        yield Trial("everything", Call(rows, meta, None, grammar))
        if size == largest:
            yield Trial("processed", Call(rows, meta, None, grammar), logprobs_mode="processed")
        # Every position has the same row, and a drafter close to it, so some drafts stand and some fall.
        target = np.repeat(rows[:, None], _NUM_DRAFTS + 1, axis=1)
        drafter = (target[:, 1:] + rng.normal(0, 0.5, target[:, 1:].shape)).astype(rows.dtype)
        drafts = drafter.astype(np.float32).argmax(axis=2).astype(np.int32)
        for method in METHODS:
            draft_logits = None if method == "coupled" else drafter
            yield Trial(method, Call(target, meta, None, drafts=drafts, draft_logits=draft_logits), method)


def reference_outputs(trial: Trial) -> list[Any]:
    options = Options(
        vocab_size=trial.call.logits.shape[-1], method=trial.method, logprobs_mode=trial.logprobs_mode
    )
    return [reference.run_on_host(call, options)[0] for call in _at_each_position(trial.call)]


def compile_and_expect(listed: Sequence[Trial], runs: Collection[tuple[str, Mesh | None]]) -> list[list[Any]]:
    """Compiles what these back ends and meshes need, and returns each trial's `reference_outputs`.

    One after another they would take minutes. A compiler's error comes up again in `run_trial`.
    """

    def compile_one(trial: Trial, implementation: str, mesh: Mesh | None) -> None:
        _run.lower(_placed_calls(trial, mesh)[0], **_options(trial, implementation, mesh)).compile()

    kinds = {
        (x.method, x.logprobs_mode, len(x.call.logits), x.call.grammar_bitmask is None): x for x in listed
    }
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for run, trial in itertools.product(runs, kinds.values()):
            pool.submit(compile_one, trial, *run)
        return list(pool.map(reference_outputs, listed))


def run_trial(trial: Trial, implementation: str, expected: list[Any], mesh: Mesh | None = None) -> Outcome:
    """Every axis of a `mesh` splits the vocabulary."""
    try:
        options, calls = _options(trial, implementation, mesh), _placed_calls(trial, mesh)
        runs = [functools.partial(_run, call, **options) for call in calls]
        outputs, are_intact = zip(*jax.device_get([run() for run in runs]), strict=True)
        if not all(are_intact):
            return Outcome(error="It changed the logits that it was given.")
        # After its first wrong token a request's others follow from that one.
        num_different = sum(map(_count_different_requests, outputs, expected))
        num_draws = sum(int((output.token_ids >= 0).sum()) for output in expected)
        return Outcome(num_draws, num_different, _median_microseconds(runs))
    except Exception as error:  # the compilers raise many kinds, and each belongs in the report
        return Outcome(error=describe(error))


def is_sound(outcomes: list[Outcome]) -> bool:
    """float32 may decide a near tie the other way, in far fewer than one draw in a thousand."""
    allowed = max(1, sum(outcome.num_draws for outcome in outcomes) // 1000)
    return not any(o.error for o in outcomes) and sum(o.num_different for o in outcomes) <= allowed


def attention_faults(platform: str) -> dict[str, str | None]:
    """Compares the platform's attention kernels with plain XLA."""
    faults = {}
    for name, kind in (("attention", PagedAttention), ("block drafter's attention", ContextAttention)):
        for dtype in ("bfloat16", "float32"):
            xla = kind(num_kv_heads=2, head_dim=64, dtype=jnp.dtype(dtype))
            faults[f"{dtype} {name}"] = fault_of(
                functools.partial(attention_probe.fault, xla, platform, 3, None, 7)
            )
    return faults


def _every_parameter(logits: np.ndarray) -> TPUSupportedSamplingMetadata:
    case = dataclasses.replace(workloads.CASES["mixed"], num_outputs=128, has_bias=True, has_bad_words=True)
    case = case.with_fields(logprobs=5)
    requests, rng = case.requests(logits), np.random.default_rng(0)
    for row in range(0, len(logits), 2):
        num_outputs, best = len(requests["output_token_ids"][row]), logits[row].astype(np.float32).argmax()
        requests["params"][row] = dataclasses.replace(
            requests["params"][row],
            allowed_token_ids=[best, *rng.integers(logits.shape[1], size=logits.shape[1] // 2)],
            stop_token_ids=[best],
            min_tokens=num_outputs + 1,
            max_tokens=num_outputs + _NUM_DRAFTS,
        )
    return TPUSupportedSamplingMetadata.from_params(**requests)


def _options(trial: Trial, implementation: str, mesh: Mesh | None) -> dict[str, Any]:
    modes = {"method": trial.method, "logprobs_mode": trial.logprobs_mode}
    return {"implementation": implementation, "mesh": mesh, **modes}


def _placed_calls(trial: Trial, mesh: Mesh | None) -> list[Call]:
    where = NamedSharding(mesh, PartitionSpec()) if mesh else jax.local_devices()[0]
    return jax.device_put(_at_each_position(trial.call), where)


def _at_each_position(call: Call) -> list[Call]:
    """Each position has noise of its own."""
    size = len(call.logits)
    return [call._replace(positions=np.full(size, 100 * step, np.int32)) for step in range(_NUM_POSITIONS)]


@functools.partial(jax.jit, static_argnames=("implementation", "method", "logprobs_mode", "mesh"))
def _run(call: Call, *, method: str | None, mesh: Mesh | None, **options: Any) -> tuple[Any, jax.Array]:
    """Returns the output, and whether the logits are as they were.

    They come from a product, as a model's do, which a TPU may leave in the memory that its kernel works in.
    """
    given = call.logits.reshape(-1, call.logits.shape[-1])
    identity = lax.optimization_barrier(jnp.eye(len(given), dtype=given.dtype))
    logits = (identity @ given).reshape(call.logits.shape)
    options |= {"grammar_bitmask": call.grammar_bitmask, "mesh": mesh, "vocab_axis": mesh and mesh.axis_names}
    output: Any
    if method is None:
        output = sample(logits, call.meta, call.positions, **options)
    else:
        options |= {"draft_logits": call.draft_logits, "method": method}
        output = verify(logits, call.drafts, call.meta, call.positions, **options)
    logits, output = lax.optimization_barrier((logits, output))
    return output, jnp.all(logits == call.logits)


def _count_different_requests(actual: Any, expected: Any) -> int:
    def differs(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:  # bool[B]
        tolerance = _LOGPROB_TOLERANCE if ours.dtype.kind == "f" else 0
        is_same = np.isclose(ours, theirs, rtol=tolerance, atol=tolerance)
        return ~is_same.reshape(len(is_same), -1).all(axis=1)

    return int(np.any(jax.tree.leaves(jax.tree.map(differs, actual, expected)), axis=0).sum())


def _median_microseconds(calls: Sequence[Callable[[], Any]]) -> float:
    seconds: list[float] = []
    while len(seconds) < len(calls) or (
        len(seconds) < _MOST_TIMED_CALLS and sum(seconds) < _SECONDS_PER_CASE
    ):
        started = time.perf_counter()
        jax.block_until_ready(calls[len(seconds) % len(calls)]())
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds) * 1e6
