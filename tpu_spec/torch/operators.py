"""The calls as torch operators, so that `torch.compile` keeps them in its graph.

Importing this registers them. An operator gives a flat list of tensors, from the code of an uncompiled call.
"""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import torch

from tpu_spec.core.results import GatheredDrafts, Logprobs, SampleOutput, VerifyOutput
from tpu_spec.metadata import ragged
from tpu_spec.metadata.layout import Tables
from tpu_spec.metadata.sampling_metadata import (
    TPUSupportedSamplingMetadata,
    capacity_sizes_of,
    packed_of,
    tables_of,
)
from tpu_spec.sampler import api
from tpu_spec.torch import metadata_arrays, tensors
from tpu_spec.torch.tensor_calls import holds_tensors, run

_FUNCTIONS = (api.sample, api.verify, api.processed_logits, ragged.gather_drafts)
# The parameters that an operator takes. "meta" travels as its tensors, vocabulary size and capacities.
_KINDS = {
    **dict.fromkeys(("logits", "target_logits", "draft_token_ids", "stream"), "Tensor"),
    **dict.fromkeys(("input_ids", "logits_indices", "prefill_lens"), "Tensor"),
    **dict.fromkeys(("grammar_bitmask", "draft_logits", "cu_num_logits", "in_prefill"), "Tensor?"),
    **dict.fromkeys(("max_chunk_bytes", "num_speculative_tokens"), "int"),
    **dict.fromkeys(("method", "logprobs_mode"), "str"),
    "positions": "Tensor?",
    "implementation": "str?",
    "return_sampling_mask": "bool",
}
_ARGUMENTS = {
    function.__name__: {key: _KINDS[key] for key in inspect.signature(function).parameters if key in _KINDS}
    for function in _FUNCTIONS
}
_TYPES = {"Tensor": torch.Tensor, "str": str, "int": int, "bool": bool}


def call(name: str, arguments: dict[str, Any]) -> Any:
    """Returns the call's results, or None if an argument has no place in the operator, as a list has none."""
    first, meta = next(iter(arguments.values())), arguments.get("meta")
    described: tuple[Any, ...] = ()
    if "meta" in arguments:
        if not isinstance(meta, TPUSupportedSamplingMetadata) or not holds_tensors(meta):
            return None
        described = ([packed_of(meta), *tables_of(meta)], meta.vocab_size, [*capacity_sizes_of(meta)])
    for key in ("positions", "stream"):
        number = arguments.get(key)
        if isinstance(number, int) and -(2**31) <= number < 2**32:
            arguments = arguments | {key: first.new_full((), number, dtype=torch.int64)}
    kinds = _ARGUMENTS[name]
    if not all(_fits(value, kinds.get(key)) for key, value in arguments.items() if key != "meta"):
        return None
    values = [arguments[key] for key in kinds]
    values = [value.detach() if isinstance(value, torch.Tensor) else value for value in values]
    results = getattr(torch.ops.tpu_spec, name)(*values, *described)
    if name == "sample":
        return SampleOutput(results[0], results[1], Logprobs(*results[2:6]), *results[6:])
    if name == "verify":
        return VerifyOutput(results[0], Logprobs(*results[1:5]), *results[5:])
    return GatheredDrafts(*results) if name == "gather_drafts" else results[0]


def _fits(value: Any, kind: str | None) -> bool:
    if kind is None:  # the operator lacks this argument, so it must be off
        return value is None or value is False
    return kind.endswith("?") if value is None else isinstance(value, _TYPES[kind.removesuffix("?")])


def _register(function: Callable[..., Any]) -> None:
    kinds = _ARGUMENTS[function.__name__]
    schema = ", ".join(f"{kind} {key}" for key, kind in kinds.items())
    if function is not ragged.gather_drafts:
        schema += ", Tensor[] meta, int? vocab_size, int[] capacities"

    def named(values: tuple[Any, ...]) -> dict[str, Any]:
        arguments = dict(zip(kinds, values, strict=False))
        if len(values) > len(kinds):
            (packed, *tables), vocab_size, capacities = values[len(kinds) :]
            arguments["meta"] = TPUSupportedSamplingMetadata(
                packed, Tables(*tables), vocab_size, tuple(capacities)
            )
        return arguments

    def compute(*values: Any) -> list[torch.Tensor]:
        return jax.tree.leaves(run(function, named(values)))

    operator = torch.library.custom_op(
        f"tpu_spec::{function.__name__}", compute, mutates_args=(), schema=f"({schema}) -> Tensor[]"
    )
    operator.register_fake(lambda *values: jax.tree.leaves(_empty_results(function.__name__, named(values))))


def _empty_results(name: str, arguments: dict[str, Any]) -> Any:
    """The operators' shape function. It is written out, as a trace by JAX would fix every dynamic size."""
    first = next(iter(arguments.values()))

    def integers(*shape: int) -> Any:
        return first.new_empty(shape, dtype=torch.int32)

    if name == "gather_drafts":
        rows, num_drafts = arguments["prefill_lens"].shape[0], arguments["num_speculative_tokens"]
        return GatheredDrafts(integers(rows, num_drafts), integers(rows), integers(rows).bool())
    meta = arguments["meta"]
    rows = meta.padded_num_reqs
    if name == "processed_logits":
        return integers(rows, meta.vocab_size or first.shape[-1]).float()
    slots = (rows,) if name == "sample" else (rows, arguments["draft_token_ids"].shape[-1] + 1)
    top = (*slots, meta.capacities.max_logprobs)
    logprobs = Logprobs(integers(*slots).float(), integers(*slots), integers(*top), integers(*top).float())
    mask = integers(*slots, meta.capacities.max_sampling_mask) if arguments["return_sampling_mask"] else None
    if name == "sample":
        return SampleOutput(integers(rows), integers(rows), logprobs, mask)
    return VerifyOutput(integers(*slots), logprobs, integers(rows), integers(rows), integers(rows), mask)


for _function in _FUNCTIONS:
    _register(_function)


@torch.library.custom_op("tpu_spec::append_tokens", mutates_args=())
def append_tokens(
    changing: list[torch.Tensor], token_ids: torch.Tensor, tags: torch.Tensor
) -> list[torch.Tensor]:
    """Keeps the metadata's `advance` in the graph."""
    token_ids = tensors.to_device("token_ids", token_ids, changing[0].device)
    return metadata_arrays.append_tokens(changing, token_ids, tags)


append_tokens.register_fake(lambda changing, *_: [table.new_empty(table.shape) for table in changing])
