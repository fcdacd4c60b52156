"""Reads only the noise groups of a row that matter: lists them in scratch memory, then gathers them.

A `row` is the tuple (pointer to its logits, vocabulary size, pointer to its list of groups).
"""

import triton
import triton.language as tl

from tpu_spec.triton_kernels.noise import GROUP_SIZE, LANES
from tpu_spec.triton_kernels.ranking import MINUS_INF


@triton.jit
def append(
    list_ptr: tl.tensor, length: tl.tensor, capacity: tl.constexpr, ids: tl.tensor, is_chosen: tl.tensor
) -> tl.tensor:
    """Appends the chosen ids (1-D) to a list, as far as they fit. Returns the length that they need."""
    ends = length + tl.cumsum(is_chosen.to(tl.int32), axis=0)
    tl.store(list_ptr + ends - 1, ids, mask=is_chosen & (ends <= capacity))
    return length + tl.sum(is_chosen.to(tl.int32))


@triton.jit
def list_groups(row: tl.tuple, groups: tl.tensor, is_chosen: tl.tensor) -> tl.tensor:
    """Replaces the row's list of groups, and returns its length."""
    tl.debug_barrier()  # other warps may still be reading the old list
    length = append(row[2], 0, groups.shape[0], groups, is_chosen)
    tl.debug_barrier()
    return length


@triton.jit
def gather(row: tl.tuple, start: tl.tensor, length: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Returns the logits and ids, [32, WIDTH], of the listed groups from `start` on, and those groups."""
    entries = start + tl.arange(0, WIDTH)[None, :]
    groups = tl.load(row[2] + entries, mask=entries < length, other=row[1])
    ids = groups + tl.arange(0, GROUP_SIZE)[:, None] * LANES
    return tl.load(row[0] + ids, mask=ids < row[1], other=MINUS_INF).to(tl.float32), ids, groups
