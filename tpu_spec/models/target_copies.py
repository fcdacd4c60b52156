"""Arrays that a drafter makes from its target's, and how to make them again from new weights."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tpu_spec.models import parallel


@dataclasses.dataclass(frozen=True, eq=False)
class TargetCopy:
    array: Any  # among the drafter's parameters
    source: weakref.ref[Any]  # among the target's; weak, so that replaced weights are freed
    remake: Callable[[jax.Array], jax.Array] = lambda source: source


def copy_rows(
    source: Any,  # an LM head [H, V], or an embedding [V, H]
    ids: jax.Array,  # i32[N]
    like: jax.ShapeDtypeStruct,  # [H, N]
    *,
    is_embedding: bool,
) -> TargetCopy:
    """Takes the LM head's weights for these ids."""
    sharding = ids.sharding if like.sharding is None else source.sharding

    def remake(source: Any) -> jax.Array:
        with jax.set_mesh(None):  # the caller's may have explicit axes
            source = jax.device_put(source, sharding)
            return _gather(source.shape, source.dtype, sharding, like, is_embedding)(source, ids)

    return TargetCopy(remake(source), weakref.ref(source), remake)


@functools.lru_cache(maxsize=16)
def _gather(
    shape: tuple[int, ...], dtype: Any, sharding: Any, like: jax.ShapeDtypeStruct, is_embedding: bool
) -> jax.stages.Compiled:
    """`jax.jit` alone would compile again in a weight update, whose arrays are committed to their devices."""

    def take_rows(source: jax.Array, ids: jax.Array) -> jax.Array:
        return jnp.take(source.T if is_embedding else source, ids, axis=1, mode="clip").astype(like.dtype)

    mesh = None if like.sharding is None else like.sharding.mesh
    source = jax.ShapeDtypeStruct(shape, dtype, sharding=None if mesh is None else sharding)
    ids = parallel.joined(jax.ShapeDtypeStruct(like.shape[1:], jnp.int32), mesh, None)
    return jax.jit(take_rows, out_shardings=like.sharding).lower(source, ids).compile()
