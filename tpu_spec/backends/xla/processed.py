"""The logits whose softmax a draw follows, and their derivative."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.backends import rows
from tpu_spec.backends.xla import adjust, filters
from tpu_spec.call import Call, Options
from tpu_spec.metadata.draw_params import LARGEST_UNSHIFTED


def processed_logits(call: Call, options: Options) -> jax.Array:  # f32[B, V]
    logits = call.logits[:, : options.vocab_size].astype(jnp.float32)
    return _processed(logits, call._replace(logits=lax.stop_gradient(logits)), options)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _processed(logits: jax.Array, call: Call, options: Options) -> jax.Array:
    return _with_slopes(call, options)[0]


@_processed.defjvp
def _differentiate(
    options: Options, primals: tuple[jax.Array, Call], tangents: tuple[jax.Array, Call]
) -> tuple[jax.Array, jax.Array]:
    """The kept set is held constant. On it each result is linear in its logit, and in the best if it is shifted."""
    _, slopes, is_subtracted = _with_slopes(primals[1], options)
    changes = slopes * tangents[0]
    changes -= jnp.where(is_subtracted, changes, 0.0).sum(axis=1, keepdims=True)
    return _processed(*primals, options), jnp.where(slopes != 0, changes, 0.0)


def _with_slopes(call: Call, options: Options) -> tuple[jax.Array, jax.Array, jax.Array]:
    batch = rows.describe(call, options)
    adjusted, slopes, has_failed = jax.jvp(
        lambda x: adjust.adjust(x, batch), (call.logits,), (jnp.ones_like(call.logits),), has_aux=True
    )
    scores = jnp.where(has_failed[:, None], -jnp.inf, filters.kept_scores(adjusted, batch.rows.params))
    temperature = batch.rows.settings.temperature
    divisor = jnp.where(temperature > 0, temperature, 1.0)[:, None]
    is_precise = jnp.abs((adjusted / divisor).max(axis=1, keepdims=True)) <= LARGEST_UNSHIFTED
    return (
        jnp.where(is_precise & (scores > -jnp.inf), adjusted / divisor, scores),
        jnp.where(scores > -jnp.inf, slopes / divisor, 0.0),
        ~is_precise & (jnp.arange(scores.shape[1]) == filters.best_token(adjusted)[1]),
    )
