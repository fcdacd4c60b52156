"""The path for top-k: collect the few tokens that can be among the k best, and draw in registers."""

import triton
import triton.language as tl

from tpu_spec.triton_kernels.groups import append, gather
from tpu_spec.triton_kernels.noise import GROUP_SIZE, LANES, SPAN, gumbel
from tpu_spec.triton_kernels.ranking import (
    MINUS_INF,
    NO_ID,
    count_and_mass_before,
    is_outside,
    kept_mass,
    kth_largest,
    ranked_before,
    scores_of,
    winner,
)

CAPACITY = tl.constexpr(4096)
_SMALL_CAPACITY = tl.constexpr(256)
_GATHER_WIDTH = tl.constexpr(64)


@triton.jit
def draw_from_shortlist(
    row: tl.tuple,
    num_groups: tl.tensor,
    least: tl.tensor,
    list_ptr: tl.tensor,
    rule: tl.tuple,
    key: tl.tuple,
    NUM_BITS: tl.constexpr,
) -> tl.tensor:
    """Draws among the listed groups' tokens from the logit `least` up. Returns -1 if they are too many."""
    length = tl.zeros([], tl.int32)
    start = tl.zeros([], tl.int32)
    while (start < num_groups) & (length <= CAPACITY):
        logits, ids, _ = gather(row, start, num_groups, _GATHER_WIDTH)
        flat_ids = tl.reshape(
            tl.where((logits >= least) & (logits > MINUS_INF), ids, -1),
            [GROUP_SIZE * _GATHER_WIDTH],
            can_reorder=True,
        )
        length = append(list_ptr, length, CAPACITY, flat_ids, flat_ids >= 0)
        start += _GATHER_WIDTH
    tl.debug_barrier()
    token_id = tl.full([], -1, tl.int32)
    if length <= _SMALL_CAPACITY:
        token_id = _draw(row, list_ptr, length, rule, key, _SMALL_CAPACITY, NUM_BITS)
    elif length <= CAPACITY:
        token_id = _draw(row, list_ptr, length, rule, key, CAPACITY, NUM_BITS)
    return token_id


@triton.jit
def _draw(
    row: tl.tuple,
    list_ptr: tl.tensor,
    length: tl.tensor,
    rule: tl.tuple,
    key: tl.tuple,
    SIZE: tl.constexpr,
    NUM_BITS: tl.constexpr,
) -> tl.tensor:
    is_listed = tl.arange(0, SIZE) < length
    ids = tl.load(list_ptr + tl.arange(0, SIZE), mask=is_listed, other=NO_ID)
    logits = tl.load(row[0] + ids, mask=is_listed, other=MINUS_INF).to(tl.float32)
    floor = kth_largest(logits, rule[4], NUM_BITS)
    count, mass = count_and_mass_before(logits, ids, floor, 0, rule)
    total_mass = kept_mass(count, mass, floor, rule)
    perturbed = scores_of(logits, rule) + gumbel(key, ids, ids - (ids & (SPAN - LANES)))

    # Draw, then check: a winner outside the kept set rules out itself and all that rank after it.
    logit, token_id = floor, tl.full([], NO_ID, tl.int32)
    is_open = tl.full([], True, tl.int1)
    while is_open:
        _, token_id = winner(tl.where(ranked_before(logits, ids, logit, token_id), perturbed, MINUS_INF), ids)
        logit = tl.max(tl.where(ids == token_id, logits, MINUS_INF))
        count, mass = count_and_mass_before(logits, ids, logit, token_id, rule)
        is_open = is_outside(count, mass, total_mass, rule)
    return token_id
