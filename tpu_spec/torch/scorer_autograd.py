"""`sampler/scorer.py` in torch's own operators, which its autograd needs. It runs on any device."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import torch
from torch import Tensor

from tpu_spec.sampler import scorer
from tpu_spec.torch import tensors

_CHUNK_SIZE = 1 << 23  # logits that are in float32 at one time


def token_logprobs(logits: Tensor, token_ids: Any, temperature: Any, sampling_mask: Any) -> Tensor:
    if tensors.is_torchax(logits.device):
        return _ScoreInJax.apply(logits, token_ids, temperature, sampling_mask)
    if not logits.is_floating_point():
        raise ValueError(f"logits must hold floats, not {logits.dtype}.")
    token_ids = _ids("token_ids", token_ids, logits.device)
    mask = None if sampling_mask is None else _ids("sampling_mask", sampling_mask, logits.device)
    temperature = scorer.checked_temperature(temperature)
    scorer.check_shapes(logits, token_ids, temperature, mask)
    if not isinstance(temperature, Tensor):
        temperature = tensors.to_device("temperature", temperature, logits.device)
    temperature = temperature.to(logits.device, torch.float32)
    scale = (1 / torch.where(temperature > 0, temperature, 1.0)).expand(token_ids.shape)[..., None]
    columns = _Columns(logits)
    return _Score.apply(columns.own(logits), scale, token_ids[..., None], mask, columns)[..., 0]


def _ids(name: str, values: Any, device: Any) -> Tensor:
    ids = values.to(device) if isinstance(values, Tensor) else tensors.to_device(name, values, device)
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise ValueError(f"{name} must hold integers, not {ids.dtype}.")
    return ids.long()


class _Columns:
    """This process's share of the vocabulary. That is all of it, unless the logits are a `DTensor`."""

    def __init__(self, logits: Any) -> None:
        self.vocab_size, self.first, self._group = logits.shape[-1], 0, None
        for axis, placement in enumerate(getattr(logits, "placements", ())):
            if placement.is_replicate():
                continue
            if self._group is not None or not placement.is_shard(logits.ndim - 1):
                raise ValueError(f"logits has {logits.placements}, but may split only its last axis, once.")
            mesh = logits.device_mesh
            self.first = mesh.get_local_rank(axis) * math.ceil(self.vocab_size / mesh.size(axis))
            self._group = mesh.get_group(axis)

    def own(self, logits: Any) -> Tensor:
        return logits.to_local() if hasattr(logits, "placements") else logits

    def reduced(self, values: Tensor, operation: str) -> Tensor:
        if self._group is not None:
            torch.distributed.all_reduce(values, getattr(torch.distributed.ReduceOp, operation), self._group)
        return values

    def places(self, own: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a column for each id, and whether that really is its column."""
        places = (ids - self.first).clamp(0, own.shape[-1] - 1)
        return places, places == ids - self.first

    def logits_at(self, own: Tensor, ids: Tensor) -> Tensor:
        """Gives -inf for a negative id, and NaN for one past the vocabulary."""
        places, is_own = self.places(own, ids)
        found = self.reduced(torch.where(is_own, own.gather(-1, places).float(), 0.0), "SUM")
        return torch.where(ids < 0, -math.inf, torch.where(ids < self.vocab_size, found, math.nan))


class _Score(torch.autograd.Function):
    """`scale` is 1 / temperature. It, the ids and the result are [..., 1]."""

    @staticmethod
    def forward(
        context: Any, logits: Tensor, scale: Tensor, token_ids: Tensor, mask: Any, columns: _Columns
    ) -> Tensor:
        best = columns.reduced(logits.amax(-1, keepdim=True).float(), "MAX")
        mass = torch.zeros_like(best)
        for rows in _chunks(logits):
            mass[rows] = _mass(logits[rows], best[rows], scale[rows])
        mass, chosen, kept = columns.reduced(mass, "SUM"), columns.logits_at(logits, token_ids), None
        if mask is not None:
            kept, has_mask = columns.logits_at(logits, mask), (mask >= 0).any(-1, keepdim=True)
            best = torch.where(has_mask, kept.amax(-1, keepdim=True), best)
            mass = torch.where(has_mask, _mass(kept, best, scale), mass)
            chosen = torch.where(has_mask & ~(mask == token_ids).any(-1, keepdim=True), -math.inf, chosen)
        context.columns = columns
        context.save_for_backward(logits, scale, token_ids, mask, chosen, kept, best, mass)
        return torch.where(token_ids < 0, 0.0, (chosen - best) * scale - mass.log())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, weights: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        logits, scale, token_ids, mask, chosen, kept, best, mass = context.saved_tensors
        columns, counts, wants_scale = context.columns, chosen != -math.inf, context.needs_input_grad[1]

        def slopes(logits: Tensor, ids: Tensor, is_on: Tensor, rows: Any) -> tuple[Tensor, Any]:
            gaps = logits.float() - best[rows]
            excess = (ids == token_ids[rows]).float() - (gaps * scale[rows]).exp() / mass[rows]
            excess = torch.where(is_on[rows], excess * weights[rows], 0.0)
            by_scale = torch.where(excess != 0, excess * gaps, 0.0).sum(-1, True) if wants_scale else 0
            return (excess * scale[rows]).to(gradient.dtype), by_scale

        gradient, by_scale = logits.new_empty(logits.shape), torch.zeros_like(best)
        ids = torch.arange(logits.shape[-1], device=logits.device) + columns.first
        is_whole = counts if mask is None else counts & (mask < 0).all(-1, keepdim=True)
        for rows in _chunks(logits):
            gradient[rows], by_scale[rows] = slopes(logits[rows], ids, is_whole, rows)
        by_scale = columns.reduced(by_scale, "SUM") if wants_scale else by_scale
        if mask is not None:
            of_kept, kept_by_scale = slopes(kept, mask, counts & ~is_whole, ...)
            places, is_own = columns.places(logits, mask)
            gradient.scatter_add_(-1, places, torch.where(is_own, of_kept, 0.0))
            by_scale += kept_by_scale
        return gradient, by_scale if wants_scale else None, None, None, None


class _ScoreInJax(torch.autograd.Function):
    """torchax's tensors hold JAX arrays, which its trainers mostly differentiate with `jax.grad`."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        logits, token_ids, temperature, mask = (
            tensors.to_jax("Each tensor", x) if isinstance(x, Tensor) else x for x in arguments
        )
        temperature = scorer.checked_temperature(temperature)

        def score(logits: jax.Array, temperature: jax.Array) -> jax.Array:
            return scorer.token_logprobs(logits, token_ids, temperature, mask)

        if not any(context.needs_input_grad):
            return tensors.as_torchax(score(logits, temperature))
        logprobs, context.pull_back = jax.vjp(score, logits, temperature)
        return tensors.as_torchax(logprobs)

    @staticmethod
    def backward(context: Any, weights: Any) -> tuple[Tensor, None, Tensor | None, None]:
        by_logits, by_temperature = context.pull_back(weights.jax())
        by_temperature = tensors.as_torchax(by_temperature) if context.needs_input_grad[2] else None
        return tensors.as_torchax(by_logits), None, by_temperature, None


def _mass(logits: Tensor, best: Tensor, scale: Tensor) -> Tensor:
    return ((logits.float() - best) * scale).exp().sum(-1, keepdim=True)


def _chunks(logits: Tensor) -> Iterator[Any]:
    """Yields indices that cover the rows. They are views, so strided logits are not copied."""
    is_fused = logits.device.type not in ("cpu", "cuda") or torch.compiler.is_compiling()
    if is_fused or logits.ndim == 1 or logits.numel() <= _CHUNK_SIZE:
        yield ...
        return
    sizes = [math.prod(logits.shape[axis + 1 :]) for axis in range(logits.ndim - 1)]
    axis = next((axis for axis, size in enumerate(sizes) if size <= _CHUNK_SIZE), logits.ndim - 2)
    step = max(_CHUNK_SIZE // sizes[axis], 1)
    for *outer, start in itertools.product(
        *map(range, logits.shape[:axis]), range(0, logits.shape[axis], step)
    ):
        yield (*outer, slice(start, start + step))
