"""`InputBatch.add_request` raises on `allowed_token_ids`, and restarts a resumed prompt's logprobs."""

import copy
from collections.abc import Callable
from typing import Any

from tpu_inference.runner.input_batch import InputBatch

from tpu_spec.integrations.vllm.hooks import around


def install() -> None:
    around(InputBatch, "add_request", _add_request)


def _add_request(add: Callable[..., None], batch: Any, state: Any, *args: Any, **kwargs: Any) -> None:
    params, partial_logprobs = state.sampling_params, state.in_progress_prompt_logprobs_cpu
    if params is not None and (params.allowed_token_ids or params.prompt_logprobs is not None):
        state.sampling_params = copy.copy(params)
        state.sampling_params.allowed_token_ids = None  # for a mask that nothing reads
        if state.output_token_ids:  # they went out with the first token
            state.sampling_params.prompt_logprobs = None
    add(batch, state, *args, **kwargs)
    state.sampling_params = params
    if partial_logprobs is not None:
        state.in_progress_prompt_logprobs_cpu = partial_logprobs
