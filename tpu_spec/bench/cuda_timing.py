"""Times samplers on torch CUDA tensors: the median of 7 replays of a CUDA graph of 10 calls."""

import functools
import importlib.util
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

import tpu_spec
from tpu_spec.bench.sampler_tasks import FLOOR, OURS, SORTING, Task
from tpu_spec.metadata import tensors

_CALLS, _REPLAYS = 10, 7
_CHUNK = tl.constexpr(4096)
_DEVICE = "cuda"


class _Columns(NamedTuple):
    """Per-row tensors. As in vLLM, a filter that no row uses is None, and a top-k that is off is V."""

    temperature: Any  # 1 for a greedy row
    top_k: Any  # 1 for a greedy row among random ones
    top_p: Any
    min_p: Any
    is_greedy: bool
    zeros: Any
    rows: Any
    positions: list[Any]


def device_name() -> str:
    return torch.cuda.get_device_name()


def contenders(task: Task, implementation: str | None) -> dict[str, Callable[[], float]]:
    """Returns, for each sampler that can run the task, a function that gives its seconds per call."""
    logits = tensors.from_numpy(task.logits, _DEVICE)
    drafts, draft_logits = (
        x if x is None else tensors.from_numpy(x, _DEVICE) for x in (task.drafts, task.draft_logits)
    )
    meta = tpu_spec.TPUSupportedSamplingMetadata.from_params(**task.requests, device=_DEVICE)
    columns = _columns(task)

    def ours(step: int) -> Any:
        if drafts is None:
            return tpu_spec.sample(logits, meta, columns.positions[step], implementation=implementation)
        options: dict[str, Any] = {"draft_logits": draft_logits, "method": task.case}
        return tpu_spec.verify(
            logits, drafts, meta, columns.positions[step], implementation=implementation, **options
        )

    calls: dict[str, Callable[[int], Any]] = {OURS: ours, FLOOR: lambda _: _read(logits)}
    rivals = {
        SORTING: ("torch", _sorting),
        "FlashInfer": ("flashinfer", _flashinfer),
        "vLLM": ("vllm", _vllm),
    }
    for name, (package, rival) in rivals.items():
        if task.has_rivals and importlib.util.find_spec(package):
            calls[name] = functools.partial(rival, logits, columns)
    return {name: functools.partial(_seconds_per_call, call) for name, call in calls.items()}


def _columns(task: Task) -> _Columns:
    names = ("temperature", "top_k", "top_p", "min_p")
    temperature, top_k, top_p, min_p = (torch.tensor(task.column(name), device=_DEVICE) for name in names)
    is_greedy, rows = temperature == 0, torch.arange(len(temperature), dtype=torch.int32, device=_DEVICE)
    return _Columns(
        temperature=torch.where(is_greedy, 1.0, temperature),
        top_k=torch.where(is_greedy, 1, torch.where(top_k > 0, top_k, task.logits.shape[-1]))
        if top_k.any()
        else None,
        top_p=top_p if (top_p < 1).any() else None,
        min_p=min_p,
        is_greedy=bool(is_greedy.all()),
        zeros=torch.zeros_like(temperature),
        rows=rows,
        positions=[torch.full_like(rows, 8 * step) for step in range(_CALLS)],
    )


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


def _sorting(logits: Any, columns: _Columns, step: int) -> Any:
    ranked, ids = (logits.float() / columns.temperature[:, None]).sort(dim=1, descending=True)
    masses = (ranked - ranked[:, :1]).exp()
    masses *= masses >= columns.min_p[:, None]
    if columns.top_k is not None:
        masses *= torch.arange(logits.shape[1], device=_DEVICE) < columns.top_k[:, None]
    if columns.top_p is not None:
        running = masses.cumsum(dim=1)
        masses *= running - masses < columns.top_p[:, None] * running[:, -1:]
    scores = masses if columns.is_greedy else masses / torch.empty_like(masses).exponential_()
    return ids.gather(1, scores.argmax(dim=1, keepdim=True))


def _flashinfer(logits: Any, columns: _Columns, step: int) -> Any:
    """It has no min-p beside the other filters, and leaves it out."""
    peer, noise = importlib.import_module("flashinfer.sampling"), {"seed": step + 1, "offset": 0}
    if columns.is_greedy:
        return logits.argmax(dim=1)
    if columns.top_k is not None:
        scaled = logits / columns.temperature[:, None]
        return peer.top_k_top_p_sampling_from_logits(scaled, columns.top_k, columns.top_p, **noise)
    probabilities = peer.softmax(logits, columns.temperature)
    if columns.top_p is None:
        return peer.sampling_from_probs(probabilities, **noise)
    return peer.top_p_sampling_from_probs(probabilities, columns.top_p, **noise)


def _vllm(logits: Any, columns: _Columns, step: int) -> Any:
    """Its Triton mask, then its Gumbel kernel. Min-p is left out."""
    masks = importlib.import_module("vllm.v1.sample.ops.topk_topp_triton")
    draws = importlib.import_module("vllm.v1.worker.gpu.sample.gumbel")
    is_filtered = columns.top_k is not None or columns.top_p is not None
    if is_filtered:
        logits = masks.apply_top_k_top_p_triton(
            logits / columns.temperature[:, None], columns.top_k, columns.top_p
        )
    temperature, positions = (
        columns.zeros if columns.is_greedy else columns.temperature,
        columns.positions[step],
    )
    return draws.gumbel_sample(
        logits, columns.rows, temperature, columns.rows, positions, not is_filtered, False
    )


def _seconds_per_call(call: Callable[[int], Any]) -> float:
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
