"""The draw in plain XLA, for any device."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core import noise
from tpu_spec.core.noise import GROUP_SIZE, LANES, SPAN
from tpu_spec.metadata.draw_params import DrawParams, Status
from tpu_spec.sampler.backends.xla import filters
from tpu_spec.sampler.backends.xla.filters import lowest_id_of_largest
from tpu_spec.sampler.backends.xla.row_blocks import map_row_blocks


@functools.partial(jax.jit, static_argnames="vocab_size")
def draw(logits: jax.Array, params: DrawParams, vocab_size: int) -> jax.Array:  # [R, >=V] -> i32[R]
    def draw_block(block: jax.Array, columns: DrawParams) -> jax.Array:
        return _draw_block(block[:, :vocab_size].astype(jnp.float32), columns)[:, 0]

    return map_row_blocks(draw_block, logits, params)


def _draw_block(logits: jax.Array, params: DrawParams) -> jax.Array:  # f32[R, V] -> i32[R, 1]
    best, best_id = filters.best_token(logits)
    is_random = (params.scale > 0) & jnp.isfinite(best)
    draw_random = functools.partial(_draw_random, logits, best, best_id, params, is_random)
    token = lax.cond(is_random.any(), draw_random, lambda: best_id)
    token = jnp.where(best == -jnp.inf, -Status.NO_TOKEN_LEFT, token)
    return jnp.where(jnp.isnan(best), -Status.NAN_LOGITS, token)


def _draw_random(
    logits: jax.Array, best: jax.Array, best_id: jax.Array, params: DrawParams, is_random: jax.Array
) -> jax.Array:
    """Draws, then checks. A winner outside the nucleus rules out itself and all that rank after it."""
    scores = filters.scores_before_top_p(logits, best, params)
    key = (params.key_left, params.key_right)

    def winner(scores: jax.Array) -> jax.Array:
        if scores.shape[1] <= 2 * SPAN:
            return _winner_of_all(scores, key)
        # Elsewhere a gather, or a loop that waits for the host, costs more than the noise that it saves.
        return lax.platform_dependent(scores, key, cpu=_winner_by_groups, default=_winner_of_all)

    has_nucleus = is_random & (params.top_p < 1)

    def check(token: jax.Array) -> tuple[jax.Array, jax.Array]:
        before = filters.ranked_before(logits, jnp.take_along_axis(logits, token, axis=1), token)
        masses = jnp.exp(scores)
        mass_before = jnp.where(before, masses, 0.0).sum(axis=1, keepdims=True)
        limit = params.top_p * masses.sum(axis=1, keepdims=True)
        return jnp.where(before, scores, -jnp.inf), has_nucleus & (mass_before >= limit) & (mass_before > 0)

    def attempt(state: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        token, candidates, is_open = state
        token = jnp.where(is_open, winner(candidates), token)
        # Most draws take the best token, before which no mass ranks.
        is_in_doubt = is_open & has_nucleus & (token != best_id)
        candidates, is_open = lax.cond(is_in_doubt.any(), check, lambda _: (candidates, is_in_doubt), token)
        return token, candidates, is_open

    return lax.while_loop(lambda state: state[2].any(), attempt, (best_id, scores, is_random))[0]


def _winner_of_all(scores: jax.Array, key: noise.Key) -> jax.Array:  # f32[R, V] -> i32[R, 1]
    vocab_size = scores.shape[1]
    return lowest_id_of_largest(scores + noise.row_gumbel(key, vocab_size), jnp.arange(vocab_size))[1]


def _winner_by_groups(scores: jax.Array, key: noise.Key) -> jax.Array:  # f32[R, V] -> i32[R, 1]
    """Makes noise for each lane's most promising group, again and again until no bound beats the winner."""
    num_rows, lanes = len(scores), jnp.arange(LANES)
    scores = jnp.pad(scores, ((0, 0), (0, -scores.shape[1] % SPAN)), constant_values=-jnp.inf)
    spans = jnp.arange(scores.shape[1] // SPAN)[:, None]
    minima = noise.group_minimum(key, (spans * SPAN + lanes).reshape(-1).astype(jnp.uint32))
    maxima = scores.reshape(num_rows, -1, GROUP_SIZE, LANES).max(axis=2)

    def open_groups(state: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        bounds, score, token = state
        opened = bounds.argmax(axis=1, keepdims=True)
        ids = (opened * SPAN + jnp.arange(0, SPAN, LANES)[:, None] + lanes).reshape(num_rows, -1)
        members = jnp.take_along_axis(scores, ids, axis=1, mode="promise_in_bounds")
        challenger = lowest_id_of_largest(members + noise.gumbel(key, ids.astype(jnp.uint32)), ids)
        token = jnp.where(challenger[0] > score, challenger[1], token)
        return jnp.where(spans == opened, -jnp.inf, bounds), jnp.maximum(challenger[0], score), token

    bounds = maxima - jnp.log(minima).reshape(maxima.shape)
    initial = (bounds, jnp.full((num_rows, 1), -jnp.inf), jnp.zeros((num_rows, 1), jnp.int32))
    return lax.while_loop(lambda state: (state[0] > state[1][:, :, None]).any(), open_groups, initial)[2]
