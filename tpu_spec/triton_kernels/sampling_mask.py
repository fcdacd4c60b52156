"""Writes a slot's kept set as ascending ids, once its edge is noted. Nothing sorts the row."""

import triton
import triton.language as tl

from tpu_spec.metadata.draw_params import Status
from tpu_spec.triton_kernels.batch import Batch, Slot, output_index, row_of
from tpu_spec.triton_kernels.draw import noted_edge
from tpu_spec.triton_kernels.groups import THREADS
from tpu_spec.triton_kernels.noise import SPAN
from tpu_spec.triton_kernels.ranking import NO_ID, Cut, Rule, is_kept, ranked_before
from tpu_spec.triton_kernels.row import Row, load_tokens, span_bests
from tpu_spec.triton_kernels.shortlist import RANK_HEIGHT, RANK_WIDTH, load_entries

MASK_FULL = tl.constexpr(-int(Status.SAMPLING_MASK_FULL))
# The pairs of a list grow with its square, so a longer one is dropped for a pass over the row.
_MAX_PAIRED = tl.constexpr(512)


@triton.jit
def write_mask(batch: Batch, slot: Slot, row: Row, rule: Rule, token_id: tl.tensor) -> tl.tensor:
    """Returns whether the kept set is too large. The mask must then be cleared."""
    tl.debug_barrier()  # one thread wrote the notes
    edge, drawn = noted_edge(row), load_tokens(row, token_id)
    # The draw and the search for the edge may add the same masses in different orders. The draw decides.
    is_inside = ranked_before(drawn, token_id, edge)
    edge = Cut(tl.where(is_inside, edge.logit, drawn), tl.where(is_inside, edge.id, token_id + 1))
    mask, capacity = row_of(batch.masks, output_index(batch, slot)), batch.masks.stride
    num_listed = tl.load(row.scratch.notes.num_listed)
    if (num_listed >= 0) & (num_listed <= _MAX_PAIRED):
        size = _write_listed(row, num_listed, edge, rule, mask, capacity)
    else:
        size = _write_spans(batch, row, edge, rule, mask, capacity)
    clear_mask(batch, slot, size)
    tl.debug_barrier()  # before the list is used again, or other threads clear the mask
    return size > capacity


@triton.jit
def clear_mask(batch: Batch, slot: Slot, start: tl.tensor) -> None:
    mask, capacity = row_of(batch.masks, output_index(batch, slot)), batch.masks.stride
    while start < capacity:
        places = start + tl.arange(0, THREADS)
        tl.store(mask + places, -1, places < capacity)
        start += THREADS


@triton.jit
def _write_listed(
    row: Row, length: tl.tensor, edge: Cut, rule: Rule, mask: tl.tensor, capacity: tl.tensor
) -> tl.tensor:
    """A kept token's place is the number of those with lower ids. Returns the kept set's size."""
    size, start = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    while start < length:
        ids = _kept_entries(row, start + tl.arange(0, RANK_WIDTH), length, edge, rule)
        counts, first_rival = tl.zeros([RANK_HEIGHT, RANK_WIDTH], tl.int32), tl.zeros([], tl.int32)
        while first_rival < length:
            rivals = _kept_entries(row, first_rival + tl.arange(0, RANK_HEIGHT)[:, None], length, edge, rule)
            counts += (rivals < ids[None, :]).to(tl.int32)
            first_rival += RANK_HEIGHT
        places = tl.sum(counts, axis=0)
        tl.store(mask + places, ids, (ids < NO_ID) & (places < capacity))
        size += tl.sum((ids < NO_ID).to(tl.int32))
        start += RANK_WIDTH
    return size


@triton.jit
def _kept_entries(row: Row, entries: tl.tensor, length: tl.tensor, edge: Cut, rule: Rule) -> tl.tensor:
    logits, ids = load_entries(row.scratch.listed, entries, length)
    return tl.where(is_kept(logits, ids, edge, rule), ids, NO_ID)


@triton.jit
def _write_spans(
    batch: Batch, row: Row, edge: Cut, rule: Rule, mask: tl.tensor, capacity: tl.tensor
) -> tl.tensor:
    """Reads the spans that may hold a kept token, in order. Returns the size, or one past the capacity."""
    starts = tl.arange(0, batch.PADDED_SPANS) * SPAN
    starts = tl.where(is_kept(span_bests(batch, row), starts, edge, rule), starts, NO_ID)
    size, start = tl.zeros([], tl.int32), tl.min(starts)
    while (start < NO_ID) & (size <= capacity):
        ids = tl.multiple_of(start, SPAN) + tl.arange(0, SPAN)
        flags = is_kept(load_tokens(row, ids), ids, edge, rule).to(tl.int32)
        places = size + tl.cumsum(flags, axis=0) - 1
        tl.store(mask + places, ids, (flags != 0) & (places < capacity))
        size += tl.sum(flags)
        start = tl.min(tl.where(starts > start, starts, NO_ID))
    return size
