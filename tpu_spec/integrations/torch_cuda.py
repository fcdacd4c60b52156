"""Runs a call on torch CUDA tensors in Triton, on the current stream, so that a CUDA graph can capture it.

JAX runs nothing here. It traces each shape of call once, which checks the arguments and shapes the results.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import torch

from tpu_spec.metadata import tensors
from tpu_spec.metadata.layout import DEFAULT_CHUNK_BYTES
from tpu_spec.metadata.ragged import GatheredDrafts
from tpu_spec.triton_kernels import history
from tpu_spec.triton_kernels.launch import Inputs, Plan, launch, scratch_shape


def call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    if (implementation := arguments.get("implementation")) not in (None, "triton"):
        raise ValueError(f"{implementation=} cannot run on torch CUDA tensors. Use None or 'triton'.")
    leaves, structure = jax.tree.flatten(arguments)
    described = tuple((leaf.shape, leaf.dtype) if tensors.is_tensor(leaf) else leaf for leaf in leaves)
    shapes = _result_shapes(function, structure, described)
    first = next(iter(arguments.values()))
    with torch.cuda.device_of(first):
        if function.__name__ == "append_tokens":
            return history.append_tokens(**arguments)
        if function.__name__ == "gather_drafts":
            return _gather_drafts(**arguments)
        inputs, plan = _describe(first, arguments)
        results = jax.tree.map(lambda x: first.new_empty(x.shape, dtype=getattr(torch, x.dtype.name)), shapes)
        launch(inputs, plan, results, first.new_empty(scratch_shape(inputs, plan), dtype=torch.int32))
        return results


@functools.lru_cache(maxsize=1024)
def _result_shapes(function: Callable[..., Any], structure: Any, described: tuple[Any, ...]) -> Any:
    def of_arrays(*arrays: jax.Array) -> Any:
        supply = iter(arrays)
        arguments = structure.unflatten([next(supply) if type(leaf) is tuple else leaf for leaf in described])
        return function(**arguments | ({"implementation": "xla"} if "implementation" in arguments else {}))

    arrays = (leaf for leaf in described if type(leaf) is tuple)
    shapes = [jax.ShapeDtypeStruct(shape, str(dtype).removeprefix("torch.")) for shape, dtype in arrays]
    return jax.eval_shape(of_arrays, *shapes)


def _describe(logits: torch.Tensor, arguments: dict[str, Any]) -> tuple[Inputs, Plan]:
    drafts, method = arguments.get("draft_token_ids"), arguments.get("method")
    fields = {name: arguments.get(name) for name in Inputs._fields} | {"logits": logits, "drafts": drafts}
    if method == "coupled" or (drafts is not None and not drafts.numel()):
        fields["draft_logits"] = None
    if keeps_logits := "positions" not in arguments:
        fields["positions"] = fields["stream"] = logits.new_zeros(len(logits), dtype=torch.int32)
    plan = Plan(
        vocab_size=arguments["meta"].vocab_size or logits.shape[-1],
        logprobs_mode=arguments.get("logprobs_mode", "processed"),
        max_chunk_bytes=arguments.get("max_chunk_bytes", DEFAULT_CHUNK_BYTES),
        method=method,
        gives_logits=keeps_logits,
    )
    return Inputs(**fields), plan


def _gather_drafts(
    input_ids: torch.Tensor,
    positions: torch.Tensor,
    logits_indices: torch.Tensor,
    cu_num_logits: torch.Tensor,
    prefill_lens: torch.Tensor,
    num_speculative_tokens: int,
) -> GatheredDrafts:
    rows = cu_num_logits[:-1, None] + torch.arange(num_speculative_tokens + 1, device=input_ids.device)
    tokens = logits_indices[rows.clamp(0, len(logits_indices) - 1)].clamp(0, len(input_ids) - 1)
    first_position = positions[tokens[:, 0]].int()
    is_draft = (rows[:, 1:] < cu_num_logits[1:, None]) & (first_position >= prefill_lens)[:, None]
    drafts = torch.where(is_draft, input_ids[tokens[:, 1:]], -1)
    return GatheredDrafts(drafts, first_position + 1, first_position + 1 < prefill_lens)
