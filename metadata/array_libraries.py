"""Lets the metadata hold arrays that are not JAX's, without knowing their library.

A library is a module with the public functions of `jax_arrays`, but for `as_integers`.
"""

from collections.abc import Callable
from typing import Any

# Each takes arrays or devices, and returns its library if one of them belongs to it, or else None.
finders: list[Callable[..., Any]] = []


def library_of(*values: Any, default: Any) -> Any:
    for find in finders:  # torch 2.11's `torch.compile` cannot follow a generator that assigns
        if library := find(*values):
            return library
    return default
