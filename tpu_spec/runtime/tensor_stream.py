"""Makes a Llama's arrays from a checkpoint's tensors, which come one at a time and in any order."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from tpu_spec.models.checkpoint import TensorsInMemory
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.parallel import Split
from tpu_spec.models.weights import LlamaWeights, WeightReader, read_llama
from tpu_spec.runtime.parked import Parked, Weight, is_discarded, on_devices, parts_of
from tpu_spec.torch.devices import is_tensor

_TIED = ("model.embed_tokens.weight", "lm_head.weight")


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """One array: the arguments of `WeightReader._joined`, kept until its tensors have come."""

    reader: WeightReader
    lengths: Mapping[str, int | Split]
    rest: tuple[int | Split, ...]
    transpose: bool

    def make(self, tensors: Mapping[str, np.ndarray], old: Weight) -> Weight:
        """A tensor that is not given keeps its columns of `old`."""
        is_given = [name in tensors for name in self.lengths]
        if not all(is_given) and isinstance(old, Parked) and is_discarded(old):
            return dataclasses.replace(old, tensors=tensors)
        zeros = {
            name: np.broadcast_to(np.float32(0), [getattr(x, "size", x) for x in (length, *self.rest)])
            for name, length in self.lengths.items()
        }
        reader = dataclasses.replace(self.reader, tensors=TensorsInMemory({**zeros, **tensors}))
        new = WeightReader._joined(reader, self.lengths, *self.rest, transpose=self.transpose)
        if all(is_given):
            return new
        # On the host, since nothing may compile.
        is_new = np.repeat(is_given, [getattr(length, "width", length) for length in self.lengths.values()])
        new_parts = parts_of(new)
        parts = {device: np.where(is_new, new_parts[device], part) for device, part in parts_of(old).items()}
        return on_devices(Parked(old.shape, old.dtype, old.sharding, parts))


@dataclasses.dataclass(frozen=True)
class _Planner(WeightReader):
    """Gives recipes in place of arrays."""

    other_names: Iterable[str] = ()

    @property
    def unread(self) -> set[str]:
        return set(self.other_names)

    def _joined(self, lengths: Mapping[str, int | Split], *rest: int | Split, transpose: bool = True) -> Any:
        return _Recipe(self, lengths, rest, transpose)


def read_stream(
    pairs: Iterable[tuple[str, Any]],
    blank: WeightReader,
    config: LlamaConfig,
    old: LlamaWeights,
    *,
    partial: bool,
    keeps_others: bool,
) -> tuple[list[Weight], dict[str, Any]]:
    """Returns the leaves of the new weights, and on request the tensors of other modules, such as MTP layers.

    The host holds a tensor only until the others of its array have come. The caller may reuse its memory.
    """
    planner, untied = _Planner(**vars(blank)), dataclasses.replace(config, ties_embeddings=False)
    plan = read_llama(planner, untied)
    recipes = jax.tree.leaves(plan._replace(lm_head=old.lm_head and plan.lm_head))
    places = {name: place for place, recipe in enumerate(recipes) for name in recipe.lengths}
    arrays, others, tied, seen = jax.tree.leaves(old), {}, {}, set()
    waiting: dict[int, dict[str, np.ndarray]] = {}

    def add(name: str, tensor: np.ndarray) -> None:
        place = places[name]
        waiting.setdefault(place, {})[name] = tensor
        if len(waiting[place]) == len(recipes[place].lengths):
            arrays[place] = recipes[place].make(waiting.pop(place), arrays[place])

    for name, tensor in pairs:
        seen.add(name)
        if config.ties_embeddings and name in _TIED:
            tied[name] = _host_copy(tensor)
        elif name in places:
            add(name, _host_copy(tensor))
        else:
            others[name] = _host_copy(tensor) if keeps_others else None
    read_llama(dataclasses.replace(planner, other_names=others), untied)  # refuses those that it cannot skip
    if tied:  # either stands for both
        embedding, lm_head = (tied.get(name, next(iter(tied.values()))) for name in _TIED)
        if old.lm_head:
            add(_TIED[1], lm_head)
        elif not (lm_head is embedding or np.array_equal(lm_head, embedding)):
            raise ValueError(f"{_TIED[1]} differs from {_TIED[0]}, but the engine keeps one table for both.")
        add(_TIED[0], embedding)
        seen.update(_TIED)
    if not partial and (missing := [name for name in places if name not in seen]):
        raise ValueError(f"weights has no tensor {missing[0]}. To update only some, pass partial=True.")
    for place, tensors in waiting.items():
        earlier = arrays[place].tensors if isinstance(arrays[place], Parked) else {}
        arrays[place] = recipes[place].make({**earlier, **tensors}, arrays[place])
    return arrays, others


def _host_copy(tensor: Any) -> np.ndarray:
    return np.array(tensor.detach().cpu().float().numpy() if is_tensor(tensor) else tensor)
