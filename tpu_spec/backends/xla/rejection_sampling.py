"""`rejection` and `block` with draft logits, as `backends/reference.py` states them."""

import jax
import jax.numpy as jnp

from tpu_spec import noise
from tpu_spec.backends.batch import Batch
from tpu_spec.backends.xla.row_blocks import row_sums


def test_drafts(
    p: jax.Array,  # f32[R, n]: the target's probabilities of tokens that cover its kept set; NaN if it failed
    q: jax.Array,  # f32[R, n]: the drafter's, of the same tokens
    p_draft: jax.Array,  # f32[R]
    q_draft: jax.Array,  # f32[R]; 0 without a draft
    batch: Batch,
    is_block: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the log of each row's residual, the rows that draw from it, and those whose draft stands."""
    params, by_request = batch.rows.params, (len(batch), batch.num_positions)
    # A NaN, from a failed row of either model, makes its comparison false.
    has_q, ratio = (params.scale > 0) & (q_draft > 0) & (p_draft >= 0), p_draft / q_draft
    uniform, weight = noise.row_uniform((params.key_left, params.key_right)), jnp.ones_like(ratio)
    if is_block:
        weights = [jnp.ones(len(batch))]  # NaN after a row with no usable q
        for earlier in jnp.where(has_q, ratio, jnp.nan).reshape(by_request).T[:-1]:
            weights.append(jnp.minimum(weights[-1] * earlier, 1.0))
        weight = jnp.stack(weights, axis=1).reshape(-1)
        has_q &= weight >= 0
    residual = jnp.maximum(weight[:, None] * p - q, 0.0)
    residual_mass = row_sums(residual)
    is_accepted = has_q & (uniform < ratio)
    if is_block:
        mass = jnp.where(has_q, residual_mass, weight)
        passes = (weight == 1) | (uniform * (mass + (1 - weight)) < mass)
        last_to_pass = jnp.where(passes, batch.rows.offset, 0).reshape(by_request).max(axis=1)
        is_accepted = batch.rows.offset < jnp.repeat(last_to_pass, batch.num_positions)
    # Where rounding leaves no residual, p and q are equal and a draw from p is right.
    return jnp.log(residual), has_q & (residual_mass > 0), is_accepted
