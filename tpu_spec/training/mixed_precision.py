"""Linear layers that keep float32 weights and multiply in bfloat16, in the backward pass too."""

from typing import Any

import jax
import jax.numpy as jnp

from tpu_spec.models.linear import Linear


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    # The barrier keeps a transposition out of the product, where a CPU has no fast kernel for it.
    a, b = jax.lax.optimization_barrier((a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)))
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


@jax.custom_vjp
def _project(rows: jax.Array, weight: jax.Array) -> jax.Array:  # f32[N, in], f32[in, out] -> f32[N, out]
    return _product(rows, weight)


_project.defvjp(
    lambda rows, weight: (_product(rows, weight), (rows, weight)),
    lambda inputs, gradient: (_product(gradient, inputs[1].T), _product(inputs[0].T, gradient)),
)


class _MixedLinear(Linear):
    def __call__(self, x: jax.Array, sum_over: str | None = None) -> jax.Array:
        assert sum_over is None, "each chip holds the whole of a drafter that trains"
        return _project(x.reshape(-1, x.shape[-1]), self.weight).reshape(*x.shape[:-1], -1)


def in_mixed_precision(tree: Any) -> Any:
    """Replaces each `Linear` in a pytree. They must have no bias."""

    def is_linear(node: Any) -> bool:
        return isinstance(node, Linear)

    return jax.tree.map(lambda x: _MixedLinear(x.weight) if is_linear(x) else x, tree, is_leaf=is_linear)
