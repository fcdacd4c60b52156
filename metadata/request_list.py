"""Packs a caller's list of `SamplingParams`, in which a request is one row of logits."""

from collections.abc import Sequence
from typing import Any

from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.params import SamplingParams, parse_list


def add_requests(
    batch: HostBatch, params: Sequence[SamplingParams], eos: Sequence[int], prompts: Any, outputs: Any
) -> None:
    """Fills the first rows. `prompts` and `outputs` are None, or hold a list or None for each request."""
    prompts = _per_request("prompt_token_ids", prompts, len(params))
    outputs = _per_request("output_token_ids", outputs, len(params))
    for row, (request, prompt, output) in enumerate(zip(params, prompts, outputs, strict=True)):
        try:
            add_request(batch, row, request, eos, prompt, output)
        except ValueError as error:
            raise ValueError(f"Request {row}: {error}") from None


def add_request(
    batch: HostBatch, row: int, params: SamplingParams, eos: Sequence[int], prompt: Any, output: Any
) -> None:
    if isinstance(params, SamplingParams) and (params.n != 1 or params.prompt_logprobs is not None):
        name = "n" if params.n != 1 else "prompt_logprobs"
        raise ValueError(
            f"{name}={getattr(params, name)} needs an Engine. Here a request is one row of logits."
        )
    prompt = None if prompt is None else parse_list("prompt_token_ids", prompt)
    output = () if output is None else output
    batch.add(row, params, eos_token_ids=eos, prompt_token_ids=prompt, output_token_ids=output)


def _per_request(name: str, lists: Sequence[Any] | None, num_reqs: int) -> Sequence[Any]:
    if lists is None:
        return [None] * num_reqs
    if len(lists) != num_reqs:
        raise ValueError(f"{name} has {len(lists)} lists, but there are {num_reqs} requests.")
    return lists
