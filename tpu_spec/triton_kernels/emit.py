"""The last launch of `verify`, one program per slot: emits tokens as far as the drafts agree."""

import triton
import triton.language as tl

from tpu_spec.metadata.draw_params import Status
from tpu_spec.triton_kernels.batch import (
    FIRST_STOP_COLUMN,
    Batch,
    Slot,
    drafts_at,
    locate,
    output_index,
    setting,
    wait_for_last_launch,
)
from tpu_spec.triton_kernels.logprobs import clear_logprobs
from tpu_spec.triton_kernels.output import Output, write_token
from tpu_spec.triton_kernels.resample import notes_of
from tpu_spec.triton_kernels.sampling_mask import MASK_FULL

_TOO_MANY_ROWS = tl.constexpr(-int(Status.TOO_MANY_ROWS))
_STOPS_AT_ONCE = tl.constexpr(64)


@triton.jit
def emit(batch: Batch, first_request: tl.tensor, num_rows: tl.tensor, output: Output) -> None:
    slot = locate(batch, first_request, num_rows, tl.program_id(0))
    clear_logprobs(output.logprobs, output_index(batch, slot))
    wait_for_last_launch(batch)
    write_token(batch, slot, output, _emitted(batch, slot, output))


@triton.jit
def _emitted(batch: Batch, slot: Slot, output: Output) -> tl.tensor:
    """Returns the slot's token, or -1. The request's first slot also writes its counts and status."""
    offsets = tl.arange(0, triton.next_power_of_2(batch.NUM_DRAFTS + 1))
    is_drawn = offsets <= tl.where(slot.is_live & ~slot.is_misshapen, slot.num_drafts, -1)
    notes, drafts = notes_of(batch, slot, offsets), drafts_at(batch, slot, offsets)
    results = tl.load(notes.result, is_drawn, _TOO_MANY_ROWS)
    if batch.draft_logits is not None and batch.METHOD == "block":
        last_to_pass = tl.max(tl.where(tl.load(notes.passes, is_drawn, 0) != 0, offsets, 0))
        results = tl.where(offsets < last_to_pass, drafts, results)
    if batch.masks is not None:
        results = tl.where(tl.load(notes.is_mask_full, results >= 0, 0) != 0, MASK_FULL, results)

    goes_on = (drafts >= 0) & (results == drafts)
    column = tl.full([], FIRST_STOP_COLUMN, tl.int32)
    while column < batch.packed.stride:
        columns = column + tl.arange(0, _STOPS_AT_ONCE)
        stops = tl.load(slot.settings + columns, columns < batch.packed.stride, -1)
        goes_on &= tl.sum((drafts[:, None] == stops[None, :]).to(tl.int32), axis=1) == 0
        column += _STOPS_AT_ONCE
    num_reached = tl.minimum(
        tl.min(tl.where(goes_on, batch.NUM_DRAFTS, offsets)) + 1, setting(slot, "max_tokens_left")
    )
    num_reached = tl.where(slot.is_live, num_reached, 0)
    status = tl.max(tl.where(offsets < num_reached, tl.maximum(-results, 0), 0))
    num_sampled = num_reached - (status > 0).to(tl.int32)
    if slot.offset == 0:
        tl.store(output.status + slot.request, status)
        tl.store(output.num_sampled + slot.request, num_sampled)
        tl.store(
            output.num_rejected + slot.request, tl.where(slot.is_live, slot.num_drafts + 1 - num_sampled, 0)
        )
    return tl.max(tl.where((offsets == slot.offset) & (offsets < num_sampled), results, -1))
