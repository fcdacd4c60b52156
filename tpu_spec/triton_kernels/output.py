"""Where a call's results go."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tpu_spec.triton_kernels.batch import Batch, Slot, output_index
from tpu_spec.triton_kernels.logprobs import LogprobsOutput, write_logprobs
from tpu_spec.triton_kernels.sampling_mask import clear_mask


class Output(NamedTuple):
    token_ids: Any  # i32[B * (K + 1)]
    status: Any  # i32[B]
    logprobs: LogprobsOutput
    num_sampled: Any  # i32[B]; like the next, None for `sample`
    num_rejected: Any


@triton.jit
def write_token(batch: Batch, slot: Slot, output: Output, token_id: tl.tensor) -> None:
    """Writes the slot's token, or -1, and its logprobs. A slot without a token loses its mask."""
    index = output_index(batch, slot)
    tl.store(output.token_ids + index, token_id)
    if batch.masks is not None and token_id < 0:
        clear_mask(batch, slot, tl.zeros([], tl.int32))
    write_logprobs(batch, slot, output.logprobs, index, token_id)
