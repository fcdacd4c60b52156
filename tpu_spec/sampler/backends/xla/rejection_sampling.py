"""`rejection` and `block` with draft logits, as `reference.verified_tokens` defines them.

A row with no usable q (greedy, past the drafts, or failed) is drawn from p itself. `verify` then keeps its
draft only if the two agree, which is exact too.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from tpu_spec.core import noise
from tpu_spec.sampler.backends import chunks
from tpu_spec.sampler.backends.batch import LogitRows
from tpu_spec.sampler.backends.xla.row_blocks import row_sums


class Tested(NamedTuple):
    is_accepted: jax.Array  # bool[R]
    is_redrawn: jax.Array  # bool[R]: the row draws from its residual, unless its draft is accepted
    log_residual: jax.Array  # f32[R, n]


def drafter_rows(draft_logits: jax.Array, rows: LogitRows) -> jax.Array:  # [B, K, n] -> f32[R, n]
    slots = (rows.request, jnp.minimum(rows.offset, draft_logits.shape[1] - 1))
    return chunks.gather_entries(draft_logits, slots).astype(jnp.float32)


def test_drafts(
    p: jax.Array,  # f32[R, n]: the target's probabilities, of tokens that cover its kept set
    q: jax.Array,  # f32[R, n]: the drafter's, of the same tokens
    p_draft: jax.Array,  # f32[R]; NaN in a row that has failed
    q_draft: jax.Array,  # f32[R]; not positive without a draft
    rows: LogitRows,
    rows_per_request: int,
    is_block: bool,
) -> Tested:
    # A NaN, from a failed row of either model, makes its comparison false.
    has_q, ratio = (rows.params.scale > 0) & (q_draft > 0) & (p_draft >= 0), p_draft / q_draft
    uniform, weight = noise.row_uniform((rows.params.key_left, rows.params.key_right)), jnp.ones_like(ratio)
    if is_block:
        weights = [jnp.ones(len(ratio) // rows_per_request)]  # NaN after a row with no usable q
        for earlier in jnp.where(has_q, ratio, jnp.nan).reshape(-1, rows_per_request).T[:-1]:
            weights.append(jnp.minimum(weights[-1] * earlier, 1.0))
        weight = jnp.stack(weights, axis=1).reshape(-1)
        has_q &= weight >= 0
    residual = jnp.maximum(weight[:, None] * p - q, 0.0)
    residual_mass = row_sums(residual)
    is_accepted = has_q & (uniform < ratio)
    if is_block:
        mass = jnp.where(has_q, residual_mass, weight)
        passes = (weight == 1) | (uniform * (mass + (1 - weight)) < mass)
        is_accepted = is_before_last_to_pass(passes, rows, rows_per_request)
    # Where rounding leaves no residual, p and q are equal and a draw from p is right.
    return Tested(is_accepted, has_q & (residual_mass > 0), jnp.log(residual))


def is_before_last_to_pass(passes: jax.Array, rows: LogitRows, rows_per_request: int) -> jax.Array:  # bool[R]
    last = jnp.where(passes, rows.offset, 0).reshape(-1, rows_per_request).max(axis=1)
    return rows.offset < jnp.repeat(last, rows_per_request)
