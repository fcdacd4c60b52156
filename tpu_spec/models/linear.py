"""A linear layer, with the norm, the gate and the residual that stand around it in a block."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


def precision_for(dtype: Any) -> lax.Precision:
    """Accelerators round float32 products to fewer bits unless told not to."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT


class Linear(NamedTuple):
    weight: jax.Array  # [in, out]: on a CPU this order is up to twice as fast as a checkpoint's
    bias: jax.Array | None = None

    def __call__(self, x: jax.Array, sum_over: Any = None) -> jax.Array:  # [..., in] -> [..., out]
        """`sum_over` names the axes of a `shard_map` whose chips each hold a part of the input."""
        rows = x.reshape(-1, x.shape[-1])
        num_rows = len(rows)
        # On a single 16-bit row XLA is ten times slower on a CPU, and a fifth slower on a GPU. A CPU is slow
        # with a 16-bit result too.
        if num_rows == 1 and x.dtype != jnp.float32:
            rows = lax.optimization_barrier(jnp.tile(rows, (2, 1)))
        y = jnp.dot(rows, self.weight, precision=precision_for(x.dtype), preferred_element_type=jnp.float32)
        y = y[:num_rows].reshape(*x.shape[:-1], -1)
        y = y if sum_over is None else lax.psum(y, sum_over)
        return (y if self.bias is None else y + self.bias).astype(x.dtype)


class Norm(NamedTuple):
    """The arguments of `rms_norm`."""

    weight: jax.Array | None
    eps: float


NO_NORM = Norm(None, 0.0)


def rms_norm(x: jax.Array, weight: jax.Array | None, eps: float) -> jax.Array:
    """Returns `x` itself where the checkpoint has no such norm."""
    if weight is None:
        return x
    wide = x.astype(jnp.float32)
    normed = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return weight * normed.astype(x.dtype)


def project(
    linear: Linear,
    x: jax.Array,  # [..., in]
    *,
    is_gated: bool = False,  # the first half of the outputs gates the second
    residual: jax.Array | None = None,
    sum_over: Any = None,
) -> jax.Array:  # [..., out], or [..., out / 2]
    y = linear(x, sum_over)
    if is_gated:
        gate, up = jnp.split(y, 2, axis=-1)
        y = jax.nn.silu(gate) * up
    return y if residual is None else residual + y
