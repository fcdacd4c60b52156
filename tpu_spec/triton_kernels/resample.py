"""The third launch, one program per slot: rejection sampling, for calls with draft logits."""

import triton
import triton.language as tl

from tpu_spec.triton_kernels.batch import (
    Batch,
    Slot,
    drafts_at,
    key_of,
    let_next_launch_start,
    locate,
    rule_of,
    wait_for_last_launch,
)
from tpu_spec.triton_kernels.draw import noted_edge
from tpu_spec.triton_kernels.groups import THREADS
from tpu_spec.triton_kernels.measure import LIST_WIDTH
from tpu_spec.triton_kernels.noise import row_uniform
from tpu_spec.triton_kernels.perturbed import Residual, best_before, best_listed, residual_masses
from tpu_spec.triton_kernels.ranking import MINUS_INF, NO_ID, Rule, fixed, floating, ranked_before, scores_of
from tpu_spec.triton_kernels.row import Row, draft_logits_of, drawn_row, load_tokens
from tpu_spec.triton_kernels.scratch import Notes, notes_at
from tpu_spec.triton_kernels.shortlist import load_entries


@triton.jit
def notes_of(batch: Batch, slot: Slot, offsets: tl.tensor) -> Notes:
    """Returns the notes of the same request's slots at these offsets."""
    return notes_at(slot.scratch + (offsets - slot.offset).to(tl.int64) * batch.scratch.stride)


@triton.jit
def resample(batch: Batch, first_request: tl.tensor, num_rows: tl.tensor) -> None:
    let_next_launch_start(batch)
    slot = locate(batch, first_request, num_rows, tl.program_id(0))
    wait_for_last_launch(batch)
    if slot.is_active:
        row, key = drawn_row(batch, slot), key_of(batch, slot)
        notes = row.scratch.notes
        rule, ratio, uniform = (
            rule_of(batch, slot, tl.load(notes.best)),
            tl.load(notes.ratio),
            row_uniform(key),
        )
        weight, in_block = tl.full([], 1.0, tl.float32), tl.full([], True, tl.int1)
        if batch.METHOD == "block":
            weight, in_block = _block_weight(batch, slot)
        has_q = in_block & (ratio >= 0)
        residual = Residual(
            weight, draft_logits_of(batch, slot), tl.load(notes.draft_best), tl.load(notes.draft_factor)
        )

        if batch.METHOD == "block":
            mass = weight
            if has_q & (weight < 1) & (weight > 0):
                mass = _residual_mass(row, rule, residual)
            passes = in_block & ((weight == 1) | (uniform * (mass + (1 - weight)) < mass))
            tl.store(notes.passes, passes.to(tl.int32))
            # The block ends at the last slot that passes. With a weight of 1 the next one does.
            is_redrawn = has_q & passes & (weight * ratio < 1)
        else:
            is_redrawn = has_q & (uniform >= ratio)
            tl.store(notes.result, drafts_at(batch, slot, slot.offset), has_q & ~is_redrawn)
        if is_redrawn:
            # Where rounding leaves no residual, p and q are equal and the draw from p stands.
            num_listed = tl.load(notes.num_listed)
            if (num_listed >= 0) & (num_listed <= THREADS):
                token_id = best_listed(row, num_listed, noted_edge(row), rule, key, residual)
            else:
                token_id = best_before(row, noted_edge(row), rule, key, residual)
            tl.store(notes.result, token_id, token_id != NO_ID)


@triton.jit
def _block_weight(batch: Batch, slot: Slot) -> tl.tuple:
    """Returns the weight that the earlier slots pass on, and whether they all have a q."""
    weight, in_block = tl.full([], 1.0, tl.float32), tl.full([], True, tl.int1)
    for offset in tl.static_range(batch.NUM_DRAFTS):
        ratio = tl.load(notes_of(batch, slot, offset).ratio, slot.offset > offset, 1.0)
        weight = tl.minimum(weight * ratio, 1.0)
        in_block &= ratio >= 0
    return weight, in_block


@triton.jit
def _residual_mass(row: Row, rule: Rule, residual: Residual) -> tl.tensor:
    num_listed, edge = tl.load(row.scratch.notes.num_listed), noted_edge(row)
    masses, start = tl.zeros([LIST_WIDTH], tl.int64), tl.zeros([], tl.int32)
    while start < tl.where(num_listed >= 0, num_listed, row.vocab_size):
        ids = start + tl.arange(0, LIST_WIDTH)
        if num_listed >= 0:
            logits, ids = load_entries(row.scratch.listed, ids, num_listed)
        else:
            logits = load_tokens(row, ids)
        scores = tl.where(ranked_before(logits, ids, edge), scores_of(logits, rule), MINUS_INF)
        masses += fixed(residual_masses(row, scores, ids, rule, residual))
        start += LIST_WIDTH
    return floating(tl.sum(masses)) / tl.load(row.scratch.notes.kept_mass)
