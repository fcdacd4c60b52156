"""Keeps a caller's global JAX settings out of this package's programs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@contextlib.contextmanager
def usual_numerics() -> Iterator[None]:
    """Sets the caller's 64-bit types and strict promotion aside, for this thread alone.

    JAX's attention kernel takes neither, and the types of an engine's state must not depend on them.
    """
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def in_32_bits(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Runs `function` under JAX's default promotion rules, with its 64-bit arrays in 32 bits."""

    def narrow(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or leaf.dtype.itemsize < 8:
            return leaf
        return leaf.astype(jnp.float32 if jnp.issubdtype(leaf.dtype, jnp.floating) else jnp.int32)

    @functools.wraps(function)
    def run(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        arguments, keywords = jax.tree.map(narrow, (arguments, keywords))
        with usual_numerics():
            return function(*arguments, **keywords)

    return run
