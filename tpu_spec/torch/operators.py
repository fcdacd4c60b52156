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
from tpu_spec.torch.arguments import run

# The parameters that an operator takes. "meta" travels as its tensors, vocabulary size and capacities.
_KINDS = {
    **dict.fromkeys(("logits", "target_logits", "draft_token_ids", "stream"), "Tensor"),
    **dict.fromkeys(("input_ids", "logits_indices", "prefill_lens"), "Tensor"),
    **dict.fromkeys(("grammar_bitmask", "draft_logits", "cu_num_logits", "in_prefill"), "Tensor?"),
    **dict.fromkeys(("max_chunk_bytes", "num_speculative_tokens"), "int"),
    **dict.fromkeys(("method", "logprobs_mode"), "str"),
    "positions": "Tensor?",
    "implementation": "str?",
}
_ARGUMENTS = {
    function.__name__: {key: _KINDS[key] for key in inspect.signature(function).parameters if key in _KINDS}
    for function in (api.sample, api.verify, api.processed_logits, ragged.gather_drafts)
}
_TYPES = {"Tensor": torch.Tensor, "str": str, "int": int}


def call(name: str, arguments: dict[str, Any]) -> Any:
    """Returns the call's results, or None if an argument has no place in the operator, as a list has none."""
    first, meta = next(iter(arguments.values())), arguments.get("meta")
    described: tuple[Any, ...] = ()
    if "meta" in arguments:
        if not isinstance(meta, TPUSupportedSamplingMetadata) or not isinstance(
            packed_of(meta), torch.Tensor
        ):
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
        return SampleOutput(results[0], results[1], Logprobs(*results[2:]))
    if name == "verify":
        return VerifyOutput(results[0], Logprobs(*results[1:5]), *results[5:])
    return GatheredDrafts(*results) if name == "gather_drafts" else results[0]


def _fits(value: Any, kind: str | None) -> bool:
    if kind is None:  # the operator lacks this argument, so it must be off
        return value is None or value is False
    return kind.endswith("?") if value is None else isinstance(value, _TYPES[kind.removesuffix("?")])


def _register(function: Callable[..., Any], empty_results: Callable[[dict[str, Any]], Any]) -> None:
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
    operator.register_fake(lambda *values: jax.tree.leaves(empty_results(named(values))))


# The shape functions. They are written out, as a trace by JAX would fix every dynamic size.


def _integers(like: torch.Tensor, *shape: int) -> Any:
    return like.new_empty(shape, dtype=torch.int32)


def _empty_logprobs(token_ids: Any, meta: TPUSupportedSamplingMetadata) -> Logprobs:
    top_ids = _integers(token_ids, *token_ids.shape, meta.capacities.max_logprobs)
    return Logprobs(token_ids.float(), token_ids.clone(), top_ids, top_ids.float())


def _empty_sample(arguments: dict[str, Any]) -> SampleOutput:
    token_ids = _integers(arguments["logits"], arguments["meta"].padded_num_reqs)
    return SampleOutput(token_ids, token_ids.clone(), _empty_logprobs(token_ids, arguments["meta"]))


def _empty_verify(arguments: dict[str, Any]) -> VerifyOutput:
    logits, meta = arguments["target_logits"], arguments["meta"]
    token_ids = _integers(logits, meta.padded_num_reqs, arguments["draft_token_ids"].shape[-1] + 1)
    counts = [_integers(logits, meta.padded_num_reqs) for _ in range(3)]
    return VerifyOutput(token_ids, _empty_logprobs(token_ids, meta), *counts)


def _empty_processed(arguments: dict[str, Any]) -> torch.Tensor:
    logits, meta = arguments["logits"], arguments["meta"]
    return logits.new_empty((meta.padded_num_reqs, meta.vocab_size or logits.shape[-1]), dtype=torch.float32)


def _empty_drafts(arguments: dict[str, Any]) -> GatheredDrafts:
    positions = _integers(arguments["input_ids"], arguments["prefill_lens"].shape[0])
    drafts = _integers(positions, positions.shape[0], arguments["num_speculative_tokens"])
    return GatheredDrafts(drafts, positions, positions.bool())


_register(api.sample, _empty_sample)
_register(api.verify, _empty_verify)
_register(api.processed_logits, _empty_processed)
_register(ragged.gather_drafts, _empty_drafts)


@torch.library.custom_op("tpu_spec::append_tokens", mutates_args=())
def append_tokens(changing: list[torch.Tensor], token_ids: torch.Tensor) -> list[torch.Tensor]:
    """Keeps the metadata's `advance` in the graph."""
    token_ids = tensors.to_device("token_ids", token_ids, changing[0].device)
    return metadata_arrays.append_tokens(changing, token_ids)


append_tokens.register_fake(lambda changing, token_ids: [table.new_empty(table.shape) for table in changing])
