"""Other samplers on torch CUDA tensors, from logits and per-row parameters to tokens.

Each function returns every documented way that its package has for the batch. The fastest one is reported.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from tpu_spec.bench.sampler_tasks import SORTING, Task

Path = Callable[[int], Any]  # takes the step's number
_CAKE_MAX_K = 1024


class _Columns:
    """Per-row tensors. As in vLLM, a filter that no row uses is None, and a top-k that is off is V."""

    def __init__(self, task: Task, logits: Any, positions: list[Any]) -> None:
        temperature, top_k, top_p, min_p = (torch.tensor(x, device=logits.device) for x in task.columns())
        is_greedy = temperature == 0
        kept = torch.where(is_greedy, 1, torch.where(top_k > 0, top_k, logits.shape[-1]))
        self.temperature = torch.where(is_greedy, 1.0, temperature)
        self.top_k: Any = kept if top_k.any() else None  # 1 for a greedy row among random ones
        self.top_p: Any = top_p if (top_p < 1).any() else None
        self.min_p = min_p
        self.largest_k = int(kept.max())
        self.is_greedy = bool(is_greedy.all())
        self.positions = positions  # for each step


def installed(task: Task, logits: Any, positions: list[Any]) -> dict[str, Callable[[], list[Path]]]:
    """Returns, by peer, a function that imports it and gives its paths."""
    columns = _Columns(task, logits, positions)
    peers = {SORTING: ("torch", _sorting), "FlashInfer": ("flashinfer", _flashinfer), "vLLM": ("vllm", _vllm)}
    return {
        name: functools.partial(paths, logits, columns)
        for name, (package, paths) in peers.items()
        if importlib.util.find_spec(package)
    }


def _sorting(logits: Any, columns: _Columns) -> list[Path]:
    def draw(step: int) -> Any:
        ranked, ids = (logits.float() / columns.temperature[:, None]).sort(dim=1, descending=True)
        masses = (ranked - ranked[:, :1]).exp()
        masses *= masses >= columns.min_p[:, None]
        if columns.top_k is not None:
            masses *= torch.arange(logits.shape[1], device=logits.device) < columns.top_k[:, None]
        if columns.top_p is not None:
            running = masses.cumsum(dim=1)
            masses *= running - masses < columns.top_p[:, None] * running[:, -1:]
        scores = masses if columns.is_greedy else masses / torch.empty_like(masses).exponential_()
        return ids.gather(1, scores.argmax(dim=1, keepdim=True))

    return [draw]


def _flashinfer(logits: Any, columns: _Columns) -> list[Path]:
    """It has no min-p beside the other filters, and leaves it out."""
    peer, top_k, top_p = importlib.import_module("flashinfer.sampling"), columns.top_k, columns.top_p

    def scaled() -> Any:
        return logits / columns.temperature[:, None]

    def probabilities() -> Any:
        return peer.softmax(logits, columns.temperature)

    def noise(step: int) -> dict[str, int]:
        return {"seed": step + 1, "offset": 0}

    if columns.is_greedy:
        return [lambda _: logits.argmax(dim=1)]
    if top_k is None and top_p is None:
        return [
            lambda step: peer.sampling_from_probs(probabilities(), **noise(step)),
            lambda step: peer.sampling_from_logits(scaled(), **noise(step)),
        ]
    if top_k is None:
        return [lambda step: peer.top_p_sampling_from_probs(probabilities(), top_p, **noise(step))]
    paths: list[Path] = [
        lambda step: peer.top_k_top_p_sampling_from_logits(scaled(), top_k, top_p, **noise(step))
    ]
    if columns.largest_k <= _CAKE_MAX_K and importlib.util.find_spec("flashinfer.cake_sampling"):
        cake = importlib.import_module("flashinfer.cake_sampling").top_k_top_p_sampling_from_probs
        options = {"top_k_max": columns.largest_k, "philox_offset": 0}
        paths.append(lambda step: cake(probabilities(), top_k, top_p, philox_seed=step + 1, **options))
    return paths


def _vllm(logits: Any, columns: _Columns) -> list[Path]:
    """Its Triton mask, then its Gumbel kernel. Min-p is left out."""
    mask = importlib.import_module("vllm.v1.sample.ops.topk_topp_triton").apply_top_k_top_p_triton
    gumbel_sample = importlib.import_module("vllm.v1.worker.gpu.sample.gumbel").gumbel_sample
    is_filtered = columns.top_k is not None or columns.top_p is not None
    temperature = columns.temperature * (not columns.is_greedy)
    rows = torch.arange(len(logits), dtype=torch.int32, device=logits.device)

    def draw(step: int) -> Any:
        kept = mask(logits / temperature[:, None], columns.top_k, columns.top_p) if is_filtered else logits
        return gumbel_sample(kept, rows, temperature, rows, columns.positions[step], not is_filtered, False)

    return [draw]
