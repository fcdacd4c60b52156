"""Bias and penalties of any sign, applied to the whole row in VMEM. It is then drawn from like any other.

The prompt's tokens take one pass. Biased tokens and outputs are edited one at a time.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from tpu_spec.core.noise import LANES
from tpu_spec.pallas_kernels import block, masks
from tpu_spec.pallas_kernels.adjustments import Adjustments, Lists, fold_entries, num_tiles
from tpu_spec.pallas_kernels.logits import Logits, columns_of

_EDITS_PER_BATCH = 16


def adjust(row: Logits, adjustments: Adjustments, lists: Lists, is_masked: jax.Array) -> None:
    """This overwrites the lists too."""
    has_repetition, num_outputs = adjustments.repetition_penalty != 1, adjustments.num_distinct_outputs
    outputs = lists.output_ids, lists.output_counts
    # Reading the source is faster, as no load then waits for a store. But it has neither masks nor bias.
    must_read_copy = block.any_row((num_outputs > 0) & (is_masked | (adjustments.num_biases > 0)))

    def biased(logit: jax.Array, bias: jax.Array) -> jax.Array:
        return jnp.where(bias == -jnp.inf, masks.banned(logit), logit + bias)

    def negate_counts_in_prompt(tile: jax.Array, _: None) -> None:
        columns = columns_of(tile, LANES)
        counts = lists.output_counts[:, columns]
        in_prompt = masks.is_marked(row, lists.in_prompt, lists.output_ids[:, columns])
        lists.output_counts[:, columns] = jnp.where(in_prompt, 0 - counts, counts)

    def from_copy(logit: jax.Array, count: jax.Array) -> jax.Array:
        # A negative count marks an output that the prompt's pass has divided already.
        repeated = jnp.where(count < 0, logit, adjustments.repeated(logit))
        return adjustments.generated(repeated, jnp.maximum(count, 0 - count))

    def from_source(logit: jax.Array, count: jax.Array) -> jax.Array:
        return adjustments.generated(adjustments.repeated(logit), count)

    _edit(row, row, adjustments.num_biases, (lists.bias_ids, lists.bias_values), biased)

    @pl.when(block.any_row(has_repetition))
    def _penalise_prompt() -> None:
        lax.fori_loop(0, jnp.where(must_read_copy, num_tiles(num_outputs), 0), negate_counts_in_prompt, None)
        masks.change_marked(row, lists.in_prompt, has_repetition, adjustments.repeated)

    lax.cond(
        must_read_copy,
        lambda: _edit(row, row, num_outputs, outputs, from_copy),
        lambda: _edit(row, dataclasses.replace(row, ref=row.source), num_outputs, outputs, from_source),
    )


def _edit(
    row: Logits,
    original: Logits,
    num_entries: jax.Array,
    refs: tuple[Any, Any],  # the ids, which are distinct within a row, and their values
    change: Callable[[jax.Array, jax.Array], jax.Array],
) -> None:
    """Stores `change(original logit, value)` for each listed token, one entry of every row at a time."""

    def visit_batch(read: Callable[[Any], tuple[jax.Array, jax.Array]], _: None) -> None:
        def compute(index: Any) -> tuple[list[jax.Array], jax.Array, jax.Array]:
            token_id, value = read(index)
            start = jnp.maximum(token_id, 0) & -LANES
            starts, is_token = block.scalars(start), start + block.lanes() == token_id
            return starts, is_token, change(original.columns_of_each_row(starts, LANES), value)

        def store(_: Any, edit: tuple[list[jax.Array], jax.Array, jax.Array]) -> None:
            starts, is_token, changed = edit
            for index, start in enumerate(starts):
                row.store_where(is_token & (block.sublanes() == index), start, changed)

        if original is row:
            row.update(_EDITS_PER_BATCH, compute, store, batch=4)
        else:
            row.loop(_EDITS_PER_BATCH, lambda i, _: store(i, compute(i)), None, unroll=_EDITS_PER_BATCH)

    fold_entries(row.vocab_size, num_entries, refs, visit_batch, None, _EDITS_PER_BATCH)
