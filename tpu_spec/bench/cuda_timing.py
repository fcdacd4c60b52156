"""Times samplers on torch CUDA tensors, in a CUDA graph and called one by one."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import torch
import triton
import triton.language as tl

import tpu_spec
from tpu_spec.bench import cuda_peers, jax_timing
from tpu_spec.bench.sampler_tasks import EAGER, EAGER_PEER, FLOOR, IN_JIT, OURS, SORTING, Task
from tpu_spec.torch import tensors

_CALLS, _EAGER_CALLS, _REPLAYS = 10, 100, 7
_CHUNK = tl.constexpr(4096)
_DEVICE = "cuda"


def contenders(task: Task, implementation: str | None) -> dict[str, Callable[[], float]]:
    """Returns, for each sampler that can run the task, a function that gives its seconds per call."""
    logits = tensors.from_numpy(task.logits, _DEVICE)
    drafts, draft_logits = (
        x if x is None else tensors.from_numpy(x, _DEVICE) for x in (task.drafts, task.draft_logits)
    )
    meta = tpu_spec.TPUSupportedSamplingMetadata.from_params(**task.requests, device=_DEVICE)
    positions = [
        torch.full((len(logits),), 8 * step, dtype=torch.int32, device=_DEVICE) for step in range(_CALLS)
    ]

    options = {"implementation": implementation, **task.options}

    def ours(step: int) -> Any:
        if drafts is None:
            return tpu_spec.sample(logits, meta, positions[step], **options)
        return tpu_spec.verify(logits, drafts, meta, positions[step], draft_logits=draft_logits, **options)

    timers: dict[str, Callable[[], float]] = {
        OURS: functools.partial(_in_a_graph, ours),
        EAGER: functools.partial(_eagerly, ours),
    }
    if jax.default_backend() == "gpu":
        timers[IN_JIT] = functools.partial(jax_timing.time_ours, task, implementation)
    timers[FLOOR] = functools.partial(_in_a_graph, lambda _: _read(logits))
    working_paths: list[cuda_peers.Path] = []

    def fastest(paths_of: Callable[[], list[cuda_peers.Path]], is_package: bool) -> float:
        paths = paths_of()
        seconds = min(map(_in_a_graph, paths))
        working_paths.extend(paths if is_package else [])
        return seconds

    peers = cuda_peers.installed(task, logits, positions)
    timers |= {
        name: functools.partial(fastest, paths_of, name != SORTING) for name, paths_of in peers.items()
    }
    if peers.keys() - {SORTING}:
        timers[EAGER_PEER] = lambda: min(map(_eagerly, working_paths))
    return timers


@triton.jit
def _max_and_sum(logits: tl.tensor, results: tl.tensor, count: tl.tensor) -> None:
    chunk = tl.program_id(0).to(tl.int64)
    places = chunk * _CHUNK + tl.arange(0, _CHUNK)
    values = tl.load(logits + places, places < count, 0.0).to(tl.float32)
    tl.store(results + chunk, tl.max(values) + tl.sum(values))


def _read(logits: Any) -> Any:
    results = logits.new_empty(triton.cdiv(logits.numel(), _CHUNK.value), dtype=torch.float32)
    _max_and_sum[(len(results),)](logits, results, logits.numel())
    return results


def _eagerly(call: Callable[[int], Any]) -> float:
    """Returns the seconds a call of a Python loop, which waits for the device only at its end."""
    seconds = []
    for _ in range(_REPLAYS):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for step in range(_EAGER_CALLS):
            call(step % _CALLS)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds) / _EAGER_CALLS


def _in_a_graph(call: Callable[[int], Any]) -> float:
    call(0)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            for step in range(_CALLS):
                call(step)
        finally:
            graph.capture_end()
    graph.replay()
    milliseconds = []
    for _ in range(_REPLAYS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        milliseconds.append(start.elapsed_time(end))
    return statistics.median(milliseconds) / 1e3 / _CALLS
