"""The perturbed argmax of a row, with noise made only for the groups whose bound can win."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tpu_spec.triton_kernels.groups import (
    GATHER_WIDTH,
    SCAN_WIDTH,
    THREADS,
    gather,
    list_groups,
    lowest_id,
    scan,
    scanned,
)
from tpu_spec.triton_kernels.noise import fast_log, group_minimum, group_of, gumbel
from tpu_spec.triton_kernels.ranking import (
    INF,
    LOWEST,
    MINUS_INF,
    NO_ID,
    Cut,
    Rule,
    fast_exp,
    ranked_before,
    scores_of,
    winner,
)
from tpu_spec.triton_kernels.row import Row
from tpu_spec.triton_kernels.shortlist import load_entries

# The winner's score is the log of the mass plus a Gumbel, which is below -1.2 in one draw of 28.
_FIRST_MARGIN = tl.constexpr(1.2)
_LATER_MARGIN = tl.constexpr(3.0)


class Residual(NamedTuple):
    """max(weight * p - q, 0), in the units of the target's masses."""

    weight: Any
    draft_logits: Any  # a pointer
    draft_best: Any
    draft_factor: Any


@triton.jit
def residual_masses(row: Row, scores: tl.tensor, ids: tl.tensor, rule: Rule, residual: Residual) -> tl.tensor:
    is_wanted = (scores > MINUS_INF) & (ids < row.vocab_size)
    drafter = tl.load(residual.draft_logits + ids, is_wanted, MINUS_INF).to(tl.float32)
    drafted = residual.draft_factor * fast_exp((drafter - residual.draft_best) * rule.scale)
    return tl.maximum(residual.weight * fast_exp(scores) - drafted, 0.0)


@triton.jit(noinline=True)
def best_before(row: Row, cut: Cut, rule: Rule, key: tl.tuple, residual: Residual) -> tl.tensor:
    """Returns the winner among the tokens before `cut`, or `NO_ID` if none of them has any mass.

    With a `residual` of None, the masses are the tokens' own.
    """
    low, high = _write_bounds(row, cut, rule, key) - _FIRST_MARGIN, tl.full([], INF, tl.float32)
    best_score, best_id = tl.full([], MINUS_INF, tl.float32), tl.full([], NO_ID, tl.int32)
    while high > best_score:
        num_groups, high = list_groups(row, row.scratch.bounds, tl.maximum(low, LOWEST), high, NO_ID)
        start = tl.zeros([], tl.int32)
        while start < num_groups:
            logits, ids, groups = gather(row, start, num_groups)
            score, score_id = _winner_of(row, logits, ids, groups[:, None], cut, rule, key, residual)
            is_better = (score > MINUS_INF) & ranked_before(score, score_id, Cut(best_score, best_id))
            best_score, best_id = (
                tl.where(is_better, score, best_score),
                tl.where(is_better, score_id, best_id),
            )
            start += GATHER_WIDTH
        low = tl.maximum(high - _LATER_MARGIN, best_score)
    return best_id


@triton.jit
def best_listed(
    row: Row, length: tl.tensor, cut: Cut, rule: Rule, key: tl.tuple, residual: Residual
) -> tl.tensor:
    """As `best_before`, for a row whose kept tokens are all on a shortlist of at most `THREADS`."""
    logits, ids = load_entries(row.scratch.listed, tl.arange(0, THREADS), length)
    score, token_id = _winner_of(row, logits, ids, group_of(ids), cut, rule, key, residual)
    return tl.where(score > MINUS_INF, token_id, NO_ID)


@triton.jit
def _winner_of(
    row: Row,
    logits: tl.tensor,
    ids: tl.tensor,
    groups: tl.tensor,
    cut: Cut,
    rule: Rule,
    key: tl.tuple,
    residual: Residual,
) -> tl.tuple:
    scores = tl.where(ranked_before(logits, ids, cut), scores_of(logits, rule), MINUS_INF)
    if residual is not None:
        scores = fast_log(residual_masses(row, scores, ids, rule, residual)) - tl.log(residual.weight)
    return winner(scores + gumbel(key, ids, groups), ids)


@triton.jit
def _write_bounds(row: Row, cut: Cut, rule: Rule, key: tl.tuple) -> tl.tensor:
    """Writes the most that each group can score. Returns the log of the mass of the groups' maxima."""
    tl.debug_barrier()
    masses, start = tl.zeros([THREADS, 4], tl.float32), tl.zeros([], tl.int32)
    following = scan(row, row.summary.maxima, start)
    while start < row.num_groups:
        maxima, groups = following, lowest_id(scanned(start))
        following = scan(row, row.summary.maxima, start + SCAN_WIDTH)
        # No member ranks before its group's largest logit at its group's lowest id.
        scores = tl.where(ranked_before(maxima, groups, cut), scores_of(maxima, rule), MINUS_INF)
        bounds = scores - fast_log(group_minimum(key, groups))
        tl.store(row.scratch.bounds + scanned(start), bounds, scanned(start) < row.num_groups)
        masses += fast_exp(scores)
        start += SCAN_WIDTH
    return fast_log(tl.sum(masses))
