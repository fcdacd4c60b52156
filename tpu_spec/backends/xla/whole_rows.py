"""Every rule, in order, on whole rows."""

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.backends.batch import Batch, Cutoff, Drawn
from tpu_spec.backends.xla import adjust, filters, logprobs
from tpu_spec.backends.xla.draw import draw
from tpu_spec.backends.xla.rejection_sampling import test_drafts
from tpu_spec.backends.xla.row_blocks import row_sums
from tpu_spec.call import Options
from tpu_spec.metadata.draw_params import Status
from tpu_spec.results import Logprobs


def floats_of(logits: jax.Array, batch: Batch, options: Options) -> jax.Array:  # f32[R, columns]
    """Returns the target's or the drafter's rows with no padding columns, or in a shard with -inf there."""
    if logits.ndim == 3:  # the drafter has no row for the last position
        logits = jnp.pad(logits, ((0, 0), (0, batch.num_positions - logits.shape[1]), (0, 0)))
    rows = logits.reshape(-1, logits.shape[-1]).astype(jnp.float32)
    if batch.shard is None:
        return rows[:, : options.vocab_size]
    return jnp.where(batch.shard.first_id + jnp.arange(rows.shape[1]) < options.vocab_size, rows, -jnp.inf)


def logit_of(logits: jax.Array, columns: jax.Array) -> jax.Array:  # f32[R, n], i32[R] -> f32[R]
    """A column that does not exist gives -inf."""
    logit = jnp.take_along_axis(logits, columns[:, None], axis=1, mode="clip")[:, 0]
    return jnp.where((columns >= 0) & (columns < logits.shape[1]), logit, -jnp.inf)


def draw_rows(batch: Batch, options: Options) -> Drawn:
    raw, params, width = floats_of(batch.logits, batch, options), batch.rows.params, options.max_logprobs
    logits, has_overflowed = adjust.adjust(raw, batch)
    if batch.draft_logits is None:
        token_ids = draw(logits, params, options.vocab_size)
    else:
        token_ids = _draw_with_ratio_test(logits, has_overflowed, batch, options)
    token_ids = jnp.where(has_overflowed, -Status.HISTORY_FULL, token_ids)
    wanted, no_rows = batch.rows.settings.num_logprobs, jnp.zeros_like(token_ids)

    def kept() -> jax.Array:
        # The draw may have rounded the nucleus's edge the other way, so its token always counts as kept.
        is_chosen = jnp.arange(logits.shape[1]) == token_ids[:, None]
        return jnp.where((filters.kept_scores(logits, params) > -jnp.inf) | is_chosen, logits, -jnp.inf)

    def with_logprobs() -> Logprobs:
        if options.logprobs_mode == "raw":
            return logprobs.of_rows(raw, jnp.ones((len(raw), 1)), token_ids, wanted, width)
        return logprobs.of_rows(
            kept(), jnp.where(params.scale > 0, params.scale, 1.0)[:, None], token_ids, wanted, width
        )

    nothing = Logprobs.empty(token_ids.shape, width)
    if options.keeps_logits:
        return Drawn(token_ids, nothing, no_rows, cutoff_of(kept(), jnp.arange(logits.shape[1])))
    return Drawn(token_ids, lax.cond(jnp.any(wanted >= 0), with_logprobs, lambda: nothing), no_rows, None)


def cutoff_of(kept: jax.Array, ids: jax.Array) -> Cutoff:  # f32[R, n], with -inf outside the kept set
    last = jnp.where(kept > -jnp.inf, kept, jnp.inf).min(axis=1)
    return Cutoff(kept.max(axis=1), last, jnp.where(kept == last[:, None], ids, -1).max(axis=1))


def _draw_with_ratio_test(
    logits: jax.Array, has_failed: jax.Array, batch: Batch, options: Options
) -> jax.Array:
    def softmax(scores: jax.Array) -> jax.Array:
        return jnp.exp(scores) / row_sums(jnp.exp(scores))[:, None]

    params, draft, drafter = (
        batch.rows.params,
        batch.rows.own_draft,
        floats_of(batch.draft_logits, batch, options),
    )
    p = softmax(filters.kept_scores(logits, params))
    q = softmax((drafter - drafter.max(axis=1, keepdims=True)) * params.scale[:, None])
    p_draft = jnp.where(has_failed, jnp.nan, logit_of(p, draft))
    residual, is_redrawn, is_accepted = test_drafts(
        p, q, p_draft, logit_of(q, draft), batch, options.method == "block"
    )
    params = jax.tree.map(lambda a, b: jnp.where(is_redrawn, a, b), params.unfiltered(), params)
    drawn = draw(jnp.where(is_redrawn[:, None], residual, logits), params, options.vocab_size)
    return jnp.where(is_accepted, draft, drawn)
