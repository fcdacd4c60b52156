"""Collects a row's best tokens, from a logit that the groups' maxima show to be low enough."""

import triton
import triton.language as tl

from tpu_spec.triton_kernels.groups import (
    GATHER_WIDTH,
    MEMBERS_PER_THREAD,
    SCAN_UNROLL,
    SCAN_WIDTH,
    THREADS,
    first_members,
    gather,
    list_groups,
    scan,
    take_lowest_bit,
)
from tpu_spec.triton_kernels.noise import LANES
from tpu_spec.triton_kernels.ranking import (
    INF,
    LOWEST,
    MINUS_INF,
    NO_ID,
    Cut,
    Rule,
    float_of_rank,
    kth_largest,
    masses_of,
    ranked_before,
)
from tpu_spec.triton_kernels.row import Row, load_tokens
from tpu_spec.triton_kernels.scratch import LIST_CAPACITY, TokenList

# Gathering this many groups costs about as much as one pass over the row, or as the passes of a search.
GROUPS_FOR_A_PASS = tl.constexpr(256)
GROUPS_FOR_A_SEARCH = tl.constexpr(2048)
SMALL_K = tl.constexpr(THREADS.value // 2)
RANK_WIDTH = tl.constexpr(128)
RANK_HEIGHT = tl.constexpr(32)


@triton.jit(noinline=True)
def logit_below_top(row: Row, k: tl.tensor, best: tl.tensor) -> tl.tensor:
    """Returns a logit that k groups reach, so that the k-th token does too, or -inf."""
    if k <= SMALL_K:
        columns, start = tl.full([THREADS, 4], MINUS_INF, tl.float32), tl.zeros([], tl.int32)
        while start < row.num_groups:
            for part in tl.static_range(SCAN_UNROLL):
                columns = tl.maximum(columns, scan(row, row.summary.maxima, start + part * SCAN_WIDTH))
            start += SCAN_UNROLL * SCAN_WIDTH
        least = kth_largest(tl.max(columns, axis=1), k, best)
    else:
        least = logit_reaching(row, k.to(tl.float32), None)
    return least


@triton.jit(noinline=True)
def logit_reaching(row: Row, limit: tl.tensor, rule: Rule) -> tl.tensor:
    """Returns a logit at or above which the groups' maxima alone have this mass, or -inf.

    With a `rule` of None, each has a mass of 1.
    """
    rank, step = tl.full([], -(2**31), tl.int32), tl.zeros([], tl.int32)
    while step < 16:
        trial = rank + (1 << (31 - step))
        weights, start = tl.zeros([THREADS, 4], tl.float32), tl.zeros([], tl.int32)
        while start < row.num_groups:
            for part in tl.static_range(SCAN_UNROLL):
                maxima = scan(row, row.summary.maxima, start + part * SCAN_WIDTH)
                weight = 1.0 if rule is None else masses_of(maxima, rule)
                weights += tl.where(maxima >= float_of_rank(trial, 16), weight, 0.0)
            start += SCAN_UNROLL * SCAN_WIDTH
        rank = tl.where(tl.sum(weights) >= limit, trial, rank)
        step += 1
    return float_of_rank(rank, 16)


@triton.jit
def collect(row: Row, least: tl.tensor, max_groups: tl.tensor) -> tl.tensor:
    """Fills `scratch.listed` with the tokens from `least` up. Returns their number, or -1 for too many."""
    return _collect(row, tl.maximum(least, LOWEST), tl.full([], max_groups, tl.int32))


@triton.jit(noinline=True)
def _collect(row: Row, least: tl.tensor, max_groups: tl.tensor) -> tl.tensor:
    num_groups = list_groups(row, row.summary.maxima, least, INF, max_groups)[0]
    length, start = tl.where(num_groups > max_groups, LIST_CAPACITY + 1, 0), tl.zeros([], tl.int32)
    while (start < num_groups) & (length <= LIST_CAPACITY):
        logits, _ids, groups = gather(row, start, num_groups)
        is_chosen = (logits >= least).to(tl.int32)
        bits = tl.sum(is_chosen << tl.arange(0, MEMBERS_PER_THREAD)[None, :], axis=1)
        count = tl.sum(is_chosen, axis=1)
        places = length + tl.cumsum(count, axis=0) - count
        length += tl.sum(count)
        most = tl.max(count)
        while most > 0:
            bit, rest = take_lowest_bit(bits)
            is_stored = (bits != 0) & (places < LIST_CAPACITY)
            ids = tl.where(is_stored, first_members(groups) + bit * LANES, NO_ID)
            tl.store(row.scratch.listed.logits + places, load_tokens(row, ids), is_stored)
            tl.store(row.scratch.listed.ids + places, ids, is_stored)
            bits, places, most = rest, places + 1, most - 1
        start += GATHER_WIDTH
    tl.debug_barrier()
    return tl.where(length <= LIST_CAPACITY, length, -1)


@triton.jit
def load_entries(tokens: TokenList, entries: tl.tensor, length: tl.tensor) -> tl.tuple:
    is_listed = entries < length
    return tl.load(tokens.logits + entries, is_listed, MINUS_INF), tl.load(
        tokens.ids + entries, is_listed, NO_ID
    )


@triton.jit(noinline=True)
def put_in_order(row: Row, length: tl.tensor) -> None:
    """Copies `scratch.listed` to `scratch.ranked`, best first, by comparing every pair."""
    start = tl.zeros([], tl.int32)
    while start < length:
        entries = start + tl.arange(0, RANK_WIDTH)
        logits, ids = load_entries(row.scratch.listed, entries, length)
        counts, first_rival = tl.zeros([RANK_HEIGHT, RANK_WIDTH], tl.int32), tl.zeros([], tl.int32)
        while first_rival < length:
            rivals = load_entries(
                row.scratch.listed, first_rival + tl.arange(0, RANK_HEIGHT)[:, None], length
            )
            counts += ranked_before(rivals[0], rivals[1], Cut(logits[None, :], ids[None, :])).to(tl.int32)
            first_rival += RANK_HEIGHT
        places = tl.sum(counts, axis=0)
        tl.store(row.scratch.ranked.logits + places, logits, entries < length)
        tl.store(row.scratch.ranked.ids + places, ids, entries < length)
        start += RANK_WIDTH
    tl.debug_barrier()
