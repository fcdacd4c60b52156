"""In a speculative step with no drafts, the runner reads the logprobs of the empty draft places."""

from collections.abc import Callable
from typing import Any

import jax
from tpu_inference.runner import tpu_runner
from tpu_inference.spec_decode.jax.utils import filter_speculative_logprobs
from vllm.v1.outputs import LogprobsLists

from tpu_spec.integrations.vllm.hooks import around


def install() -> None:
    around(tpu_runner, "_jax_logprobs_materialize", _materialize)


def _materialize(materialize: Callable[..., Any], tensors: Any, *args: Any, **given: Any) -> Any:
    spec_metadata = given.get("spec_decode_metadata")
    if spec_metadata is None or spec_metadata.draft_lengths_cpu.any():
        return materialize(tensors, *args, **given)
    arrays = jax.device_get((tensors.logprob_token_ids, tensors.logprobs, tensors.selected_token_ranks))
    runner = given["runner"]
    return LogprobsLists(
        *filter_speculative_logprobs(
            *arrays, spec_metadata, runner.input_batch.vocab_size, runner.dp_size, given["num_reqs"]
        )
    )
