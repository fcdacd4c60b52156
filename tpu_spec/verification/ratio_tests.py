"""`rejection` and `block` with draft logits: which drafts stand, and what the others are redrawn from.

With p the target's distribution and q the drafter's, `rejection` accepts a draft x with probability
min(1, p(x) / q(x)), and redraws from max(p - q, 0). `block` (Sun et al. 2024) carries those ratios forward
as a weight w, keeps the longest prefix that passes its test, and redraws from max(w p - q, 0).

A row with no usable q (greedy, past the drafts, or failed) is drawn from p itself. `verify` then keeps its
draft only if the two agree, which is exact too.
"""

import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec import noise
from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.sampling.described_rows import Rows
from tpu_spec.sampling.row_blocks import read_part
from tpu_spec.sampling.whole_rows import RowOperations


class DraftsWithLogits(NamedTuple):
    """A `sampling.described_rows.RatioTest`."""

    draft_token_ids: jax.Array  # i32[B, K], -1 from the first missing draft on
    draft_logits: jax.Array  # [B, K, >=V]
    is_block: bool

    def redirect(
        self, logits: jax.Array, rows: Rows, row: RowOperations
    ) -> tuple[jax.Array, DrawParams, jax.Array]:
        return _redirect_to_residual(logits, rows, row, **self._asdict())


def _redirect_to_residual(
    logits: jax.Array,  # f32[R, V]: a chunk's adjusted target logits
    rows: Rows,
    row: RowOperations,
    *,
    draft_token_ids: jax.Array,
    draft_logits: jax.Array,
    is_block: bool,
) -> tuple[jax.Array, DrawParams, jax.Array]:
    num_drafts, vocab_size = draft_token_ids.shape[1], row.vocab_size
    slot = (rows.request, jnp.minimum(rows.offset, num_drafts - 1))
    draft = jnp.where(rows.offset < num_drafts, draft_token_ids[slot], -1)
    # Row by row, because to gather such wide rows a TPU copies the whole array.
    drafter = row.without_padding(lax.map(lambda at: read_part(draft_logits, at, operator.getitem), slot))
    p = _normalised(row.kept_scores(logits, rows.params), row)
    q = _normalised((drafter - row.max(drafter)[:, None]) * rows.params.scale[:, None], row)
    p_draft, q_draft = row.take(p, draft), row.take(q, draft)
    # A NaN, from a failed row of either model, makes its comparison false.
    has_q = (rows.params.scale > 0) & (draft >= 0) & (draft < vocab_size) & (q_draft > 0) & (p_draft >= 0)
    ratio = p_draft / q_draft
    uniform = noise.row_uniform((rows.params.key_left, rows.params.key_right))

    weight = jnp.ones_like(ratio)
    if is_block:
        in_block, weight = _block_weights(ratio, has_q, rows.offset, num_drafts)
        has_q &= in_block
    residual = jnp.maximum(weight[:, None] * p - q, 0.0)
    residual_mass = row.sum(residual)
    if is_block:
        mass = jnp.where(has_q, residual_mass, weight)
        passes = in_block & ((weight == 1) | (uniform * (mass + (1 - weight)) < mass))
        is_accepted = _a_later_row_passes(passes, rows.offset, num_drafts)
    else:
        is_accepted = has_q & (uniform < ratio)

    # Where rounding leaves no residual, p and q are equal and a draw from p is right.
    uses_residual = has_q & (residual_mass > 0)
    return (
        jnp.where(uses_residual[:, None], jnp.log(residual), logits),
        jax.tree.map(lambda a, b: jnp.where(uses_residual, a, b), rows.params.unfiltered(), rows.params),
        jnp.where(is_accepted, draft, -1),
    )


def _normalised(scores: jax.Array, row: RowOperations) -> jax.Array:
    masses = jnp.exp(scores)
    return masses / row.sum(masses)[:, None]


def _block_weights(
    ratio: jax.Array, has_q: jax.Array, offset: jax.Array, num_drafts: int
) -> tuple[jax.Array, jax.Array]:
    """Returns whether every earlier row of the request has a q, and the weight that those rows pass on."""
    in_block, weight = offset == 0, jnp.ones_like(ratio)
    for _ in range(num_drafts):
        in_block = (offset == 0) | jnp.roll(in_block & has_q, 1)
        weight = jnp.where(offset == 0, 1.0, jnp.roll(jnp.minimum(weight * ratio, 1.0), 1))
    return in_block, weight


def _a_later_row_passes(passes: jax.Array, offset: jax.Array, num_drafts: int) -> jax.Array:
    has_next_row = jnp.roll(offset, -1) == offset + 1
    later = jnp.zeros_like(passes)
    for _ in range(num_drafts):
        later = has_next_row & jnp.roll(passes | later, -1)
    return later
