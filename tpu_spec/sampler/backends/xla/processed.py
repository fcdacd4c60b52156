"""`processed_logits`, and its derivative."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpu_spec.core.jax_settings import in_32_bits
from tpu_spec.metadata.draw_params import LARGEST_UNSHIFTED, DrawParams
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, settings_of
from tpu_spec.sampler.backends.xla import adjust, filters


@functools.partial(jax.jit, static_argnames="vocab_size")
@in_32_bits
def processed_logits(
    logits: jax.Array, meta: TPUSupportedSamplingMetadata, grammar_bitmask: jax.Array | None, vocab_size: int
) -> jax.Array:  # [B, >=V] -> f32[B, V]
    return _processed(logits[:, :vocab_size].astype(jnp.float32), meta, grammar_bitmask)


@jax.custom_jvp
def _processed(logits: jax.Array, meta: TPUSupportedSamplingMetadata, grammar_bitmask: Any) -> jax.Array:
    return _divided(adjust.adjust_logits(logits, meta, grammar_bitmask), meta)[0]


@_processed.defjvp
@in_32_bits
def _differentiate(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
    """On the kept set each result is linear in its logit, and in the best one if that is subtracted."""
    logits, meta, grammar_bitmask = lax.stop_gradient(primals)
    adjusted, slopes = jax.jvp(
        lambda x: adjust.adjust_logits(x, meta, grammar_bitmask), (logits,), (jnp.ones_like(logits),)
    )
    processed, is_precise = _divided(adjusted, meta)
    is_kept, divisor = processed > -jnp.inf, _divisor(meta)
    changes = jnp.where(is_kept, slopes / divisor, 0.0) * tangents[0]
    is_subtracted = ~is_precise & (jnp.arange(logits.shape[1]) == adjusted.argmax(axis=1, keepdims=True))
    changes -= jnp.where(is_subtracted, changes, 0.0).sum(axis=1, keepdims=True)
    return _processed(*primals), jnp.where(is_kept, changes, 0.0)


def _divided(adjusted: jax.Array, meta: TPUSupportedSamplingMetadata) -> tuple[jax.Array, jax.Array]:
    """Returns the processed logits, and for each row whether its maximum could stay in them."""
    no_key = jnp.zeros(len(adjusted), jnp.uint32)
    params = DrawParams.of(settings_of(meta), (no_key, no_key), adjusted.shape[1])
    scores = filters.kept_scores(adjusted, params)
    scores = jnp.where(adjust.history_overflowed(meta)[:, None], -jnp.inf, scores)
    quotients = adjusted / _divisor(meta)
    is_precise = jnp.abs(quotients.max(axis=1, keepdims=True)) <= LARGEST_UNSHIFTED
    return jnp.where(is_precise & (scores > -jnp.inf), quotients, scores), is_precise


def _divisor(meta: TPUSupportedSamplingMetadata) -> jax.Array:  # f32[B, 1]
    temperature = settings_of(meta).temperature
    return jnp.where(temperature > 0, temperature, 1.0)[:, None]
