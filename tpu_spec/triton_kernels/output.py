"""Where a call's results go."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tpu_spec.triton_kernels.batch import Batch, Slot
from tpu_spec.triton_kernels.logprobs import LogprobsOutput, write_logprobs


class Output(NamedTuple):
    token_ids: Any  # i32[B * (K + 1)]
    status: Any  # i32[B]
    logprobs: LogprobsOutput
    num_sampled: Any  # i32[B]; like the next, None for `sample`
    num_rejected: Any


@triton.jit
def write_token(batch: Batch, slot: Slot, output: Output, token_id: tl.tensor) -> None:
    """Writes the slot's token, or -1, and its logprobs."""
    index = slot.request * (batch.NUM_DRAFTS + 1) + slot.offset
    tl.store(output.token_ids + index, token_id)
    write_logprobs(batch, slot, output.logprobs, index, token_id)
