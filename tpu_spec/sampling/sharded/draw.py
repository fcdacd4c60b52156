"""Filters and draws from rows that are spread over chips."""

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec import noise
from tpu_spec.metadata.draw_params import DrawParams, Status
from tpu_spec.sampling import kept_set
from tpu_spec.sampling.sharded.edge import DROPPED, keep_leading, order_keys
from tpu_spec.sampling.sharded.shard import Shard

_LOWEST = float(jnp.finfo(jnp.float32).min)


def filter_logits(
    shard: Shard,
    logits: jax.Array,  # f32[R, W]
    without_stops: jax.Array,  # f32[R, W]: the same after `min_tokens`, which yields if nothing is left
    params: DrawParams,
    uses_filter: jax.Array,  # bool[2]: whether any row of the mesh has a top-k, and a top-p
) -> tuple[jax.Array, jax.Array]:
    """Returns the logits with -inf outside the kept set, and each row's best logit, or NaN if it has one."""
    has_nan = jnp.isnan(logits).any(axis=1).astype(jnp.int32)
    bests, bests_without_stops, has_nan = shard.gather(
        [logits.max(axis=1), without_stops.max(axis=1), has_nan]
    )
    leaves_a_token = bests_without_stops.max(axis=0) > -jnp.inf
    logits = jnp.where(leaves_a_token[:, None], without_stops, logits)
    bests = jnp.where(leaves_a_token, bests_without_stops, bests)
    best = jnp.where(has_nan.any(axis=0), jnp.nan, bests.max(axis=0))

    is_random = (params.scale > 0) & jnp.isfinite(best)
    scores = (logits - best[:, None]) * params.scale[:, None]
    keys = jnp.where(is_random[:, None] & (scores >= params.min_score[:, None]), order_keys(logits), DROPPED)
    low, high = order_keys(jnp.full_like(best, _LOWEST)), order_keys(jnp.where(is_random, best, 0.0))
    has_k, has_p = is_random & (params.top_k > 0), is_random & (params.top_p < 1)
    keys, low = keep_leading(shard, keys, None, lambda _: params.top_k, has_k, uses_filter[0], (low, high))
    masses = jnp.exp(jnp.where(keys > DROPPED, scores, -jnp.inf))
    keys, _ = keep_leading(shard, keys, masses, params.top_p.__mul__, has_p, uses_filter[1], (low, high))

    holds_best = (jnp.argmax(bests == best, axis=0) == shard.index) & ~jnp.isnan(best)
    is_best = holds_best[:, None] & (jnp.arange(shard.width) == kept_set.best_token(logits)[1])
    return jnp.where(is_best | (keys > DROPPED), logits, -jnp.inf), best


def draw(shard: Shard, kept: jax.Array, best: jax.Array, params: DrawParams) -> jax.Array:
    """Returns each row's token, or minus its status, from logits that are filtered already."""
    is_random = ((params.scale > 0) & jnp.isfinite(best))[:, None]

    def perturb() -> jax.Array:
        key = (params.key_left[:, None], params.key_right[:, None])
        gumbel = noise.gumbel(key, shard.ids.astype(jnp.uint32))
        return jnp.where(is_random, (kept - best[:, None]) * params.scale[:, None] + gumbel, kept)

    score, column = kept_set.best_token(lax.cond(is_random.any(), perturb, lambda: kept))
    scores, token_ids = shard.gather([score[:, 0], shard.first_id + column[:, 0]])
    token_id = jnp.take_along_axis(token_ids, jnp.argmax(scores, axis=0, keepdims=True), axis=0)[0]
    token_id = jnp.where(best == -jnp.inf, -Status.NO_TOKEN_LEFT, token_id)
    return jnp.where(jnp.isnan(best), -Status.NAN_LOGITS, token_id)
