"""Reads only the noise groups of a row that matter: lists them in scratch memory, then gathers them."""

import triton
import triton.language as tl

from tpu_spec.triton_kernels.noise import GROUP_SIZE, LANES
from tpu_spec.triton_kernels.ranking import MINUS_INF, NO_ID
from tpu_spec.triton_kernels.row import Row, load_tokens

# A slot's program has this many threads. A tensor with that many rows gives each thread its own.
THREADS = tl.constexpr(256)
# How many groups one iteration of a loop looks at, and how many it gathers.
SCAN_WIDTH = tl.constexpr(4 * THREADS.value)
GATHER_WIDTH = tl.constexpr(64)
# Iterations of a scan that are unrolled, so that their loads overlap. Five cover a vocabulary of 163,840.
SCAN_UNROLL = tl.constexpr(5)
MEMBERS_PER_THREAD = tl.constexpr(GROUP_SIZE.value * GATHER_WIDTH.value // THREADS.value)


@triton.jit
def scan(row: Row, per_group: tl.tensor, start: tl.tensor) -> tl.tensor:  # f32[THREADS, 4]
    """Returns a float of each group from number `start` on, and -inf past the last."""
    return tl.load(per_group + scanned(start), scanned(start) < row.num_groups, MINUS_INF)


@triton.jit
def scanned(start: tl.tensor) -> tl.tensor:  # i32[THREADS, 4]
    return tl.multiple_of(start, SCAN_WIDTH) + tl.arange(0, THREADS)[:, None] * 4 + tl.arange(0, 4)[None, :]


@triton.jit
def lowest_id(numbers: tl.tensor) -> tl.tensor:
    return (numbers & -LANES) * GROUP_SIZE + (numbers & (LANES - 1))


@triton.jit
def take_lowest_bit(bits: tl.tensor) -> tl.tuple:
    """Returns the index of each word's lowest set bit, and the words without it."""
    lowest = bits & -bits
    return (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127, bits ^ lowest


@triton.jit
def list_groups(
    row: Row, per_group: tl.tensor, low: tl.tensor, high: tl.tensor, limit: tl.tensor
) -> tl.tuple:
    """Lists up to `limit` groups from `low` to `high`. Returns how many there are, and the best below.

    A scan is dear, so each thread marks its groups in the bits of one word, and only the counts are scanned.
    """
    tl.debug_barrier()  # other warps may still be reading the old list, or writing the floats
    length, start = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    below = tl.full([THREADS, 4], MINUS_INF, tl.float32)
    while start < row.num_groups:
        marks, counts = tl.zeros([THREADS, 4], tl.int32), tl.zeros([THREADS, 4], tl.int32)
        for part in tl.static_range(SCAN_UNROLL):
            values = scan(row, per_group, start + part * SCAN_WIDTH)
            is_chosen = ((values >= low) & (values <= high)).to(tl.int32)
            marks |= is_chosen << (4 * part)
            counts += is_chosen
            below = tl.maximum(below, tl.where(values < low, values, MINUS_INF))
        bits, count = tl.sum(marks << tl.arange(0, 4)[None, :], axis=1), tl.sum(counts, axis=1)
        places = length + tl.cumsum(count, axis=0) - count
        length += tl.sum(count)
        most = tl.where(length > limit, 0, tl.max(count))
        while most > 0:
            bit, rest = take_lowest_bit(bits)
            numbers = start + (bit >> 2) * SCAN_WIDTH + tl.arange(0, THREADS) * 4 + (bit & 3)
            tl.store(row.scratch.groups + places, lowest_id(numbers), bits != 0)
            bits, places, most = rest, places + 1, most - 1
        start += SCAN_UNROLL * SCAN_WIDTH
    tl.debug_barrier()
    return length, tl.max(tl.max(below, axis=1))


@triton.jit
def gather(row: Row, start: tl.tensor, length: tl.tensor) -> tl.tuple:
    """Returns the logits and ids, [THREADS, members], of listed groups from `start` on, and their groups."""
    threads = tl.arange(0, THREADS)
    entries = start + threads % GATHER_WIDTH
    groups = tl.load(row.scratch.groups + entries, entries < length, NO_ID)
    firsts, lines = first_members(groups)[:, None], tl.arange(0, MEMBERS_PER_THREAD)[None, :]
    return load_tokens(row, firsts, lines), firsts + lines * LANES, groups


@triton.jit
def first_members(groups: tl.tensor) -> tl.tensor:  # i32[THREADS]
    return groups + tl.arange(0, THREADS) // GATHER_WIDTH * (MEMBERS_PER_THREAD * LANES)
