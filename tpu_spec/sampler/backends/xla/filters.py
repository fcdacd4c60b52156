"""Min-p, top-k and top-p in plain XLA, by threshold search. Parameters here are columns, [R, 1]."""

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core.float_order import largest_float
from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.sampler.backends.xla.row_blocks import map_row_blocks


def lowest_id_of_largest(values: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:  # [R, 1] each
    """Returns each row's largest value, and the lowest id that has it."""
    largest = values.max(axis=1, keepdims=True)
    return largest, jnp.where(values == largest, ids, 2**30).min(axis=1, keepdims=True)


def best_token(logits: jax.Array) -> tuple[jax.Array, jax.Array]:  # f32[R, V] -> f32[R, 1], i32[R, 1]
    """Returns each row's largest logit, NaN if it holds one, and the lowest id that has it."""
    best, best_id = lowest_id_of_largest(logits, jnp.arange(logits.shape[1]))
    return jnp.where(jnp.isnan(logits).any(axis=1, keepdims=True), jnp.nan, best), best_id


def value_at(values: jax.Array, columns: jax.Array) -> jax.Array:  # f32[R, n], i32[R] -> f32[R]
    """A column that does not exist gives -inf."""
    value = jnp.take_along_axis(values, columns[:, None], axis=1, mode="clip")[:, 0]
    return jnp.where((columns >= 0) & (columns < values.shape[1]), value, -jnp.inf)


def ranked_before(logits: jax.Array, logit: jax.Array, token_id: jax.Array) -> jax.Array:  # bool[R, V]
    """Marks the tokens that rank strictly before the given one."""
    return (logits > logit) | ((logits == logit) & (jnp.arange(logits.shape[1]) < token_id))


def scores_before_top_p(logits: jax.Array, best: jax.Array, params: DrawParams) -> jax.Array:  # f32[R, V]
    """Returns (logit - best) / T for the tokens that min-p and top-k keep, and -inf for the others."""
    scores = (logits - best) * params.scale
    kept = (logits > -jnp.inf) & (scores >= params.min_score)
    kept &= _leading(logits, None, params.top_k, is_on=params.top_k > 0)
    # A token whose score overflows stays in the kept set, with no mass.
    return jnp.where(kept, jnp.maximum(scores, jnp.finfo(jnp.float32).min), -jnp.inf)


def kept_scores(logits: jax.Array, params: DrawParams) -> jax.Array:  # f32[R, V], params [R] -> f32[R, V]
    """Returns the log of the distribution that a draw follows, shifted so that the best token has 0.

    A greedy row, or one with a logit of +inf, keeps its best token alone. A failed row keeps none.
    """
    return map_row_blocks(_kept_scores, logits, params)


def _kept_scores(logits: jax.Array, params: DrawParams) -> jax.Array:
    best, best_id = best_token(logits)
    scores = scores_before_top_p(logits, best, params)
    masses = jnp.exp(scores)
    limit = params.top_p * masses.sum(axis=1, keepdims=True)
    in_nucleus = _leading(logits, masses, limit, is_on=params.top_p < 1)
    is_random = (params.scale > 0) & jnp.isfinite(best)
    is_best = (jnp.arange(logits.shape[1]) == best_id) & (best > -jnp.inf)
    return jnp.where(is_best, 0.0, jnp.where(is_random & in_nucleus, scores, -jnp.inf))


def _leading(logits: jax.Array, masses: jax.Array | None, limit: jax.Array, is_on: jax.Array) -> jax.Array:
    """Marks the tokens with less than `limit` ranked before them: in mass, or without `masses` in number."""
    num_bits = logits.shape[1].bit_length()

    def total(marked: jax.Array) -> jax.Array:
        return jnp.where(marked, 1 if masses is None else masses, 0).sum(axis=1, keepdims=True)

    def search() -> tuple[jax.Array, jax.Array]:
        last_logit = largest_float(lambda value: total(logits >= value) >= limit, limit)

        def narrow(step: jax.Array, last_id: jax.Array) -> jax.Array:
            trial = last_id | 1 << (num_bits - 1 - step)
            return jnp.where(total(ranked_before(logits, last_logit, trial)) < limit, trial, last_id)

        return last_logit, lax.fori_loop(0, num_bits, narrow, jnp.zeros(limit.shape, jnp.int32))

    unused = jnp.zeros(limit.shape, jnp.float32), jnp.zeros(limit.shape, jnp.int32)
    last_logit, last_id = lax.cond(is_on.any(), search, lambda: unused)
    return ~is_on | ranked_before(logits, last_logit, last_id + 1)
