"""The logprobs of one slot."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tpu_spec.triton_kernels.batch import Batch, Slot, float_setting, row_of, rule_of, setting
from tpu_spec.triton_kernels.draw import noted_edge
from tpu_spec.triton_kernels.measure import measure
from tpu_spec.triton_kernels.noise import SPAN
from tpu_spec.triton_kernels.ranking import (
    INF,
    MINUS_INF,
    NO_ID,
    Cut,
    Rule,
    is_kept,
    ranked_before,
    winner,
)
from tpu_spec.triton_kernels.row import Row, best_and_mass, drawn_row, load_tokens, raw_row
from tpu_spec.triton_kernels.shortlist import (
    GROUPS_FOR_A_SEARCH,
    collect,
    load_entries,
    logit_below_top,
    put_in_order,
)

_PLACES = tl.constexpr(32)
# If the chosen token is within this many groups, one list gives both the top tokens and its rank.
_GROUPS_FOR_A_RANK = tl.constexpr(128)


class LogprobsOutput(NamedTuple):
    """Pointers to the fields of `Logprobs`, flat, and their N."""

    sampled: Any
    rank: Any
    top_token_ids: Any
    top_logprobs: Any
    width: Any


class Scored(NamedTuple):
    """The distribution that a slot's logprobs describe."""

    row: Row
    rule: Rule
    edge: Cut
    mass: Any


@triton.jit
def clear_logprobs(output: LogprobsOutput, index: tl.tensor) -> None:
    """Empties entry `index`, which a launch can do while it waits for the one before."""
    start = tl.zeros([], tl.int32)
    while start < output.width:
        places = start + tl.arange(0, _PLACES)
        tl.store(output.top_token_ids + index * output.width + places, -1, places < output.width)
        tl.store(output.top_logprobs + index * output.width + places, MINUS_INF, places < output.width)
        start += _PLACES
    tl.store(output.sampled + index, MINUS_INF)
    tl.store(output.rank + index, 0)


@triton.jit
def write_logprobs(
    batch: Batch, slot: Slot, output: LogprobsOutput, index: tl.tensor, token_id: tl.tensor
) -> None:
    """Fills the emptied entry `index`, unless the token is negative or the request wants none."""
    count = setting(slot, "num_logprobs")
    if (count >= 0) & (token_id >= 0):
        tl.debug_barrier()  # one thread has written the notes, and others the empty entries
        _write_top(batch, slot, _scored(batch, slot), output, index, token_id, count)


@triton.jit
def _scored(batch: Batch, slot: Slot) -> Scored:
    if batch.PROCESSED_LOGPROBS:
        row = drawn_row(batch, slot)
        filters = rule_of(batch, slot, tl.load(row.scratch.notes.best))
        min_score, edge, mass = filters.min_score, noted_edge(row), tl.load(row.scratch.notes.kept_mass)
        if batch.GREEDY_LOGPROBS_KEEP_ALL and filters.scale == 0:
            min_score, mass = tl.full([], MINUS_INF, tl.float32), best_and_mass(batch, row, 1.0)[1]
            edge = Cut(tl.full([], MINUS_INF, tl.float32), tl.zeros([], tl.int32))
        rule = Rule(filters.best, tl.where(filters.scale > 0, filters.scale, 1.0), min_score, 1.0, 0)
    else:
        row = raw_row(batch, slot)
        best, mass = best_and_mass(batch, row, 1.0)
        rule, edge = Rule(best, 1.0, MINUS_INF, 1.0, 0), Cut(MINUS_INF, 0)
    return Scored(row, rule, edge, mass)


@triton.jit
def _values(
    batch: Batch, slot: Slot, scored: Scored, logits: tl.tensor, ids: tl.tensor, infinite_id: tl.tensor
) -> tl.tensor:
    """Returns these kept tokens' logprobs, or their logits if the call's mode has those in their place."""
    if not batch.LOGITS_FOR_LOGPROBS:
        finite = (logits - scored.rule.best) * scored.rule.scale - tl.log(scored.mass)
        values = tl.where(scored.rule.best < INF, finite, tl.where(ids == infinite_id, 0.0, MINUS_INF))
    elif batch.PROCESSED_LOGPROBS:
        temperature = float_setting(slot, "temperature")
        values = tl.div_rn(logits, tl.where(temperature > 0, temperature, 1.0))
    else:
        values = logits
    return values


@triton.jit(noinline=True)
def _write_top(
    batch: Batch,
    slot: Slot,
    scored: Scored,
    output: LogprobsOutput,
    index: tl.tensor,
    token_id: tl.tensor,
    count: tl.tensor,
) -> None:
    """Writes the `count` best kept tokens, or those asked for, and the chosen one's logprob and rank."""
    row, rule, edge = scored.row, scored.rule, scored.edge
    has_ids = setting(slot, "has_logprob_token_ids") != 0
    num_best = tl.where(has_ids, 0, count)
    chosen = load_tokens(row, token_id)
    least = rule.best
    if num_best > 1:
        least = logit_below_top(row, num_best, rule.best)
    num_listed = collect(row, tl.minimum(least, chosen), _GROUPS_FOR_A_RANK)
    num_for_rank = num_listed
    if num_listed < 0:
        num_listed = collect(row, least, GROUPS_FOR_A_SEARCH)
        num_for_rank = tl.where(chosen >= least, num_listed, -1)
    if (num_listed >= 0) & ((num_best > 0) | (rule.best == INF)):
        put_in_order(row, num_listed)
    last_logit, last_id = tl.full([], INF, tl.float32), tl.full([], -1, tl.int32)
    infinite_id = tl.load(row.scratch.ranked.ids, (rule.best == INF) & (num_listed > 0), NO_ID)
    if (rule.best == INF) & (num_listed < 0):
        infinite_id = _best_after(row, Cut(last_logit, last_id + 1))[1]
    start = tl.zeros([], tl.int32)
    while start < count:
        places = start + tl.arange(0, _PLACES)
        if has_ids:
            ids = tl.load(row_of(batch.tables.logprob_token_ids, slot.request) + places, places < count, 0)
            logits = load_tokens(row, ids)
        else:
            logits, ids = load_entries(row.scratch.ranked, places, num_listed)
        place = start
        while (num_listed < 0) & (place < tl.minimum(start + _PLACES, num_best)):
            last_logit, last_id = _best_after(row, Cut(last_logit, last_id + 1))
            logits = tl.where(places == place, last_logit, logits)
            ids = tl.where(places == place, last_id, ids)
            place += 1
        is_scored = (places < count) & is_kept(logits, ids, edge, rule)
        is_named = tl.where(has_ids, places < count, is_scored)
        tl.store(output.top_token_ids + index * output.width + places, ids, is_named)
        values = _values(batch, slot, scored, logits, ids, infinite_id)
        tl.store(output.top_logprobs + index * output.width + places, values, is_scored)
        start += _PLACES
    ties_end = Cut(chosen, tl.where(chosen == edge.logit, edge.id, NO_ID))
    tl.store(output.rank + index, measure(row, num_for_rank, ties_end, rule)[0])
    tl.store(output.sampled + index, _values(batch, slot, scored, chosen, token_id, infinite_id))


@triton.jit(noinline=True)
def _best_after(row: Row, cut: Cut) -> tl.tuple:
    """Reads the whole row, for one whose ties are too many to list."""
    best_logits, best_ids = tl.full([SPAN], MINUS_INF, tl.float32), tl.full([SPAN], NO_ID, tl.int32)
    start = tl.zeros([], tl.int32)
    while start < row.vocab_size:
        ids = tl.multiple_of(start, SPAN) + tl.arange(0, SPAN)
        logits = load_tokens(row, ids)
        is_better = (logits > best_logits) & ~ranked_before(logits, ids, cut)
        best_logits, best_ids = tl.where(is_better, logits, best_logits), tl.where(is_better, ids, best_ids)
        start += SPAN
    return winner(best_logits, best_ids)
