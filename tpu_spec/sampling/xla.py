"""The draw in plain XLA, for any device."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec import noise
from tpu_spec.metadata.draw_params import DrawParams, Status
from tpu_spec.sampling import kept_set
from tpu_spec.sampling.row_blocks import map_row_blocks


@functools.partial(jax.jit, static_argnames="vocab_size")
def draw(logits: jax.Array, params: DrawParams, vocab_size: int) -> jax.Array:  # [R, >=V] -> i32[R]
    def draw_block(block: jax.Array, columns: DrawParams) -> jax.Array:
        return _draw_block(block[:, :vocab_size].astype(jnp.float32), columns)[:, 0]

    return map_row_blocks(draw_block, logits, kept_set.as_columns(params))


def _draw_block(logits: jax.Array, params: DrawParams) -> jax.Array:  # f32[R, V] -> i32[R, 1]
    best, best_id = kept_set.best_token(logits)
    is_random = (params.scale > 0) & jnp.isfinite(best)
    drawn = lax.cond(is_random.any(), lambda: _draw_random(logits, best, params, is_random), lambda: best_id)
    token = jnp.where(is_random, drawn, best_id)
    token = jnp.where(best == -jnp.inf, -Status.NO_TOKEN_LEFT, token)
    return jnp.where(jnp.isnan(best), -Status.NAN_LOGITS, token)


def _draw_random(logits: jax.Array, best: jax.Array, params: DrawParams, is_random: jax.Array) -> jax.Array:
    """Draws, then checks. A winner outside the nucleus rules out itself and all that rank after it."""
    scores = kept_set.scores_before_top_p(logits, best, params)
    perturbed = scores + noise.row_gumbel((params.key_left, params.key_right), logits.shape[1])

    def winner(values: jax.Array) -> jax.Array:
        ids = jnp.where(values == values.max(axis=1, keepdims=True), jnp.arange(values.shape[1]), 2**30)
        return ids.min(axis=1, keepdims=True)

    def settle(token: jax.Array) -> jax.Array:
        masses = jnp.exp(scores)
        limit = params.top_p * masses.sum(axis=1, keepdims=True)

        def check(token: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            before = kept_set.ranked_before(logits, jnp.take_along_axis(logits, token, axis=1), token)
            mass_before = jnp.where(before, masses, 0.0).sum(axis=1, keepdims=True)
            return token, before, has_nucleus & (mass_before >= limit) & (mass_before > 0)

        def redraw(state: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
            token, before, is_outside = state
            return check(jnp.where(is_outside, winner(jnp.where(before, perturbed, -jnp.inf)), token))

        return lax.while_loop(lambda state: state[2].any(), redraw, check(token))[0]

    has_nucleus = is_random & (params.top_p < 1)
    return lax.cond(has_nucleus.any(), settle, lambda token: token, winner(perturbed))
