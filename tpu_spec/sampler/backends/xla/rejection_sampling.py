"""`rejection` and `block` with draft logits, as `reference.verified_tokens` defines them.

A row with no usable q (greedy, past the drafts, or failed) is drawn from p itself. `verify` then keeps its
draft only if the two agree, which is exact too.
"""

import jax
import jax.numpy as jnp

from tpu_spec.core import noise
from tpu_spec.core.call import Options
from tpu_spec.sampler.backends import chunks
from tpu_spec.sampler.backends.batch import LogitRows
from tpu_spec.sampler.backends.xla import filters
from tpu_spec.sampler.backends.xla.draw import draw
from tpu_spec.sampler.backends.xla.row_blocks import row_sums


def tested_tokens(
    adjusted: jax.Array,  # f32[R, V]
    draft_logits: jax.Array,  # [B, K, >=V]
    rows: LogitRows,
    has_failed: jax.Array,  # bool[R]
    options: Options,
) -> jax.Array:  # i32[R]
    num_drafts, is_block = draft_logits.shape[1], options.method == "block"
    rows_per_request, slots = num_drafts + 1, jnp.minimum(rows.offset, num_drafts - 1)
    drafter = chunks.gather_rows(draft_logits, rows.request * num_drafts + slots)
    drafter = drafter[:, : options.vocab_size].astype(jnp.float32)
    p = _softmax(filters.kept_scores(adjusted, rows.params))
    q = _softmax((drafter - drafter.max(axis=1, keepdims=True)) * rows.params.scale[:, None])
    p_draft = jnp.where(has_failed, jnp.nan, filters.value_at(p, rows.draft))
    q_draft = filters.value_at(q, rows.draft)  # not positive without a draft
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
    is_redrawn = has_q & (residual_mass > 0)
    logits = jnp.where(is_redrawn[:, None], jnp.log(residual), adjusted)
    params = jax.tree.map(lambda a, b: jnp.where(is_redrawn, a, b), rows.params.unfiltered(), rows.params)
    return jnp.where(is_accepted, rows.draft, draw(logits, params, options.vocab_size))


def _softmax(scores: jax.Array) -> jax.Array:
    masses = jnp.exp(scores)
    return masses / row_sums(masses)[:, None]


def is_before_last_to_pass(passes: jax.Array, rows: LogitRows, rows_per_request: int) -> jax.Array:  # bool[R]
    last = jnp.where(passes, rows.offset, 0).reshape(-1, rows_per_request).max(axis=1)
    return rows.offset < jnp.repeat(last, rows_per_request)
