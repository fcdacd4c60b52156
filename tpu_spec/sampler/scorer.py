"""Scores given tokens under a trainer's logits, with a gradient.

Every step is a reduction, a gather or elementwise along the vocabulary. So the compiler fuses the conversion
to float32 into it, and on a mesh each chip works on its own columns.
"""

import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tpu_spec.core.jax_settings import in_32_bits
from tpu_spec.metadata.jax_arrays import as_integers, as_numpy
from tpu_spec.metadata.layout import bitmask_words

_LARGEST_UNCHUNKED, _NUM_CHUNKS = 1 << 22, 32  # on a CPU


def token_logprobs(logits: Any, token_ids: Any, temperature: Any, sampling_mask: Any) -> jax.Array:
    if not isinstance(logits, jax.Array | np.ndarray):
        raise ValueError(f"logits must be a JAX, NumPy or torch array, not {type(logits).__name__}.")
    if not jnp.issubdtype(logits.dtype, jnp.floating):
        raise ValueError(f"logits must hold floats, not {logits.dtype}.")
    token_ids = as_integers("token_ids", token_ids)
    sampling_mask = None if sampling_mask is None else as_integers("sampling_mask", sampling_mask)
    temperature = checked_temperature(temperature)
    check_shapes(logits, token_ids, temperature, sampling_mask)
    return _token_logprobs(logits, token_ids, temperature, sampling_mask)


def padded_masks(masks: Any) -> Any:
    """Fills lists of unequal lengths up with -1, to a power of two, so that few widths are compiled."""
    is_lists = isinstance(masks, list) and all(isinstance(ids, list) for ids in masks)
    if not is_lists or len(lengths := {*map(len, masks)}) < 2:
        return masks
    width = 1 << (max(lengths) - 1).bit_length()
    return [ids + [-1] * (width - len(ids)) for ids in masks]


def checked_temperature(temperature: Any) -> Any:
    """Checks values that are on the host. One on a device would cost a wait."""
    if not isinstance(temperature, numbers.Real | np.ndarray | list | tuple) and hasattr(
        temperature, "shape"
    ):
        return temperature
    values = as_numpy("temperature", temperature)
    if values.dtype.kind not in "fiu" or not ((values >= 0) & (values < math.inf)).all():
        raise ValueError(f"temperature must be finite and at least 0, not {temperature!r}.")
    return values.astype(np.float32)


def check_shapes(logits: Any, token_ids: Any, temperature: Any, sampling_mask: Any) -> None:
    shape = tuple(token_ids.shape)
    for name, array in {"logits": logits, "sampling_mask": sampling_mask}.items():
        if array is not None and (not array.shape or array.shape[:-1] != shape or not array.shape[-1]):
            raise ValueError(
                f"{name} has shape {tuple(array.shape)}, but must have one more axis than token_ids, {shape}."
            )
    sizes = zip(temperature.shape[::-1], shape[::-1], strict=False)
    if temperature.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"temperature has shape {tuple(temperature.shape)}, but must broadcast to {shape}.")


@jax.jit
@in_32_bits
def _token_logprobs(
    logits: jax.Array, token_ids: jax.Array, temperature: jax.Array, sampling_mask: jax.Array | None
) -> jax.Array:
    def score(logits: jax.Array, token_ids: jax.Array, temperature: jax.Array, mask: Any) -> jax.Array:
        scale = 1 / jnp.where(temperature > 0, temperature, 1).astype(jnp.float32)
        token_ids, mask = jax.tree.map(lambda ids: ids.astype(jnp.int32), (token_ids[..., None], mask))
        return _score(logits, jnp.broadcast_to(scale[..., None], token_ids.shape), token_ids, mask)[..., 0]

    sharding = jax.typeof(logits).sharding
    if axes := sharding.mesh.explicit_axes:  # whose types have no rule for a gather along a sharded axis
        result = sharding.update(spec=jax.P(*sharding.spec[: logits.ndim - 1]))
        score = jax.sharding.auto_axes(score, axes=axes, out_sharding=result)
    return score(logits, token_ids, temperature, sampling_mask)


@jax.custom_vjp
def _score(logits: jax.Array, scale: jax.Array, token_ids: jax.Array, mask: jax.Array | None) -> jax.Array:
    """`scale` is 1 / temperature. It, the ids and the result are [..., 1]."""
    return _forward(logits, scale, token_ids, mask)[0]


@in_32_bits
def _forward(logits: jax.Array, scale: jax.Array, token_ids: jax.Array, mask: jax.Array | None) -> Any:
    best, log_mass = lax.platform_dependent(logits, scale, cpu=_normaliser_in_chunks, default=_normaliser)
    chosen, kept = _logits_at(logits, token_ids), None
    if mask is not None:
        kept, has_mask = _logits_at(logits, mask), (mask >= 0).any(axis=-1, keepdims=True)
        best, log_mass = map(
            functools.partial(jnp.where, has_mask), _normaliser(kept, scale), (best, log_mass)
        )
        chosen = jnp.where(has_mask & ~(mask == token_ids).any(axis=-1, keepdims=True), -jnp.inf, chosen)
    logprobs = jnp.where(token_ids < 0, 0.0, (chosen - best) * scale - log_mass)
    return logprobs, (logits, scale, token_ids, mask, chosen, kept, best, log_mass)


@in_32_bits
def _backward(saved: Any, weights: jax.Array) -> tuple[Any, ...]:
    """The slope along a logit is (whether it is the token's - its probability) * scale."""
    logits, scale, token_ids, mask, chosen, kept, best, log_mass = saved
    counts, dtype = chosen != -jnp.inf, logits.dtype

    def slopes(logits: jax.Array, ids: jax.Array, is_on: jax.Array) -> tuple[jax.Array, jax.Array]:
        gaps = logits.astype(jnp.float32) - best
        excess = jnp.where(is_on, ((ids == token_ids) - jnp.exp(gaps * scale - log_mass)) * weights, 0.0)
        by_scale = jnp.where(excess != 0, excess * gaps, 0.0).sum(axis=-1, keepdims=True)
        return (excess * scale).astype(dtype), by_scale

    every_id = jnp.arange(logits.shape[-1])
    if mask is None:
        return *slopes(logits, every_id, counts), None, None
    has_mask = (mask >= 0).any(axis=-1, keepdims=True)

    def by_scatter() -> tuple[jax.Array, jax.Array]:
        of_all, by_scale = slopes(logits, every_id, counts & ~has_mask)
        of_kept, kept_by_scale = slopes(kept, mask, counts & has_mask)
        return _added_at(of_all, mask, of_kept), by_scale + kept_by_scale

    def by_bitmask() -> tuple[jax.Array, jax.Array]:
        """A CPU would widen all of a bfloat16 gradient to scatter into it."""
        words = jnp.zeros((*mask.shape[:-1], bitmask_words(len(every_id))), jnp.int32)
        words = jnp.take(_added_at(words, mask >> 5, 1 << (mask & 31)), every_id >> 5, axis=-1, mode="clip")
        return slopes(logits, every_id, counts & (~has_mask | (words >> (every_id & 31) & 1 != 0)))

    return *lax.platform_dependent(cpu=by_bitmask, default=by_scatter), None, None


_score.defvjp(_forward, _backward)


def _normaliser(logits: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:  # f32[..., 1] each
    best = logits.max(axis=-1, keepdims=True).astype(jnp.float32)
    return best, jnp.log(jnp.exp((logits.astype(jnp.float32) - best) * scale).sum(axis=-1, keepdims=True))


def _normaliser_in_chunks(logits: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A CPU's compiler stores a long sum's terms, so it gets a few rows at a time."""
    if logits.ndim == 1 or logits.size <= _LARGEST_UNCHUNKED:
        return _normaliser(logits, scale)
    axis = int(np.argmax(logits.shape[:-1]))
    size = -(-logits.shape[axis] // _NUM_CHUNKS)

    def add_chunk(index: jax.Array, results: Any) -> Any:
        # It would widen all of a bfloat16 array to slice it. The barrier keeps the cast beside the slice.
        whole, start = lax.optimization_barrier((logits, index * size))
        bits = lax.bitcast_convert_type(whole, f"uint{8 * whole.dtype.itemsize}")
        bits, own_scale = (lax.dynamic_slice_in_dim(x, start, size, axis) for x in (bits, scale))
        own = _normaliser(lax.bitcast_convert_type(bits, logits.dtype), own_scale)
        return jax.tree.map(lambda x, new: lax.dynamic_update_slice_in_dim(x, new, start, axis), results, own)

    blank = jnp.zeros_like(logits[..., :1], jnp.float32)
    return lax.fori_loop(0, -(-logits.shape[axis] // size), add_chunk, (blank, blank))


def _logits_at(logits: jax.Array, ids: jax.Array) -> jax.Array:  # [..., V], i32[..., n] -> f32[..., n]
    """Gives -inf for a negative id, and NaN for one past the vocabulary."""
    found = jnp.take_along_axis(logits, ids, axis=-1, mode="clip").astype(jnp.float32)
    return jnp.where(ids < 0, -jnp.inf, jnp.where(ids < logits.shape[-1], found, jnp.nan))


@functools.partial(jnp.vectorize, signature="(v),(n),(n)->(v)")
def _added_at(row: jax.Array, ids: jax.Array, values: jax.Array) -> jax.Array:
    """Skips negative ids."""
    return row.at[ids].add(values, mode="drop", wrap_negative_indices=False)
