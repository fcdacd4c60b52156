"""Bisection over float32 values, for finding a threshold without sorting. It also runs inside Pallas."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax


def largest_float(
    holds: Callable[[jax.Array], jax.Array],
    like: jax.Array,
    *,
    num_bits: int | jax.Array = 32,
) -> jax.Array:
    """Returns, for each element of `like`, the largest float32 for which `holds` is true.

    `holds` must be true up to some value and false above it. It is taken to be true at -inf. With
    `num_bits=16` only the values of bfloat16 are tried.
    """

    def narrow(step: jax.Array, rank: jax.Array) -> jax.Array:
        # The sum wraps on purpose: adding the top bit to the lowest integer gives 0.
        trial = rank + (jnp.int32(1) << (31 - step))
        value = _float_of_rank(trial, num_bits)
        is_below_all = (trial < 0) & ~(value > -jnp.inf)  # -inf, and the NaNs that rank below it
        return jnp.where(holds(value) | is_below_all, trial, rank)

    lowest = jnp.full(like.shape, jnp.iinfo(jnp.int32).min, jnp.int32)
    return _float_of_rank(lax.fori_loop(0, num_bits, narrow, lowest), num_bits)


def next_float(value: jax.Array) -> jax.Array:
    """Returns the least float32 above each value, for a device on which subnormals are 0."""
    bits = lax.bitcast_convert_type(value, jnp.int32)
    above = lax.bitcast_convert_type(jnp.where(bits < 0, bits - 1, bits + 1), jnp.float32)
    return jnp.where(value == 0, jnp.finfo(jnp.float32).tiny, above)


def _float_of_rank(rank: jax.Array, num_bits: int | jax.Array) -> jax.Array:
    """Maps integers to floats in the same order. Negative floats count downwards, so their bits flip."""
    magnitude_bits = 0x7FFFFFFF >> (32 - num_bits) << (32 - num_bits)
    return lax.bitcast_convert_type(jnp.where(rank < 0, rank ^ magnitude_bits, rank), jnp.float32)
