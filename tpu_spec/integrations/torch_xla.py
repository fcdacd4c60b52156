"""Adds a JAX function to torch_xla's lazy graph, as one node. JAX only lowers it, and runs nothing."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
import torch_xla
from torch_xla.core import xla_builder

from tpu_spec.metadata import tensors

# These back ends call Python while they run, which torch_xla's graph cannot do.
_HOST_CALLING_IMPLEMENTATIONS = ("reference", "triton")


class _Described(NamedTuple):
    """A tensor, as far as the computation depends on it."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def for_jax(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, jnp.dtype(str(self.dtype).removeprefix("torch.")))


def call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    platform = torch_xla.runtime.device_type().lower()
    if "implementation" in arguments:
        arguments = arguments | {"implementation": _back_end(arguments["implementation"], platform)}
    leaves, structure = jax.tree.flatten(arguments)
    described = tuple(
        _Described(tuple(leaf.shape), leaf.dtype) if tensors.is_tensor(leaf) else leaf for leaf in leaves
    )
    computation, result_structure = _lower(function, structure, described, platform)
    inputs = [leaf for leaf in leaves if tensors.is_tensor(leaf)]
    results = torch_xla._XLAC._xla_user_computation(f"xla::tpu_spec_{function.__name__}", inputs, computation)
    return jax.tree.unflatten(result_structure, results)


def _back_end(implementation: str | None, platform: str) -> str:
    if implementation in _HOST_CALLING_IMPLEMENTATIONS:
        raise ValueError(f"{implementation=} cannot join torch_xla's graph. Use 'xla', or CPU tensors.")
    # torch_xla 2.9 needs libtpu 0.0.21, which reads Mosaic kernels up to version 7. JAX 0.10 writes 11.
    if implementation == "pallas" and platform == "tpu":
        raise ValueError("implementation='pallas' needs a newer libtpu than torch_xla runs on. Use 'xla'.")
    return "xla" if implementation is None else implementation


def _leave_the_tpu_to_torch() -> None:
    """A TPU serves one runtime, and JAX would claim it as soon as it lowers a function."""
    if not jax.config.values["jax_platforms"]:
        jax.config.update("jax_platforms", "cpu")


@functools.lru_cache(maxsize=1024)
def _lower(
    function: Callable[..., Any], structure: Any, described: tuple[Any, ...], platform: str
) -> tuple[Any, Any]:
    """Returns the function as an XLA computation of the arrays among its arguments, and its result's tree."""

    def of_arrays(*arrays: jax.Array) -> Any:
        supply = iter(arrays)
        leaves = [next(supply) if isinstance(leaf, _Described) else leaf for leaf in described]
        return function(**jax.tree.unflatten(structure, leaves))

    if platform == "tpu":
        _leave_the_tpu_to_torch()
    shapes = [leaf.for_jax() for leaf in described if isinstance(leaf, _Described)]
    lowered = jax.jit(of_arrays, keep_unused=True).trace(*shapes).lower(lowering_platforms=(platform,))
    module: Any = lowered.compiler_ir("hlo")
    computation = xla_builder.computation_from_module_proto(
        f"tpu_spec_{function.__name__}", module.as_serialized_hlo_module_proto()
    )
    return computation, lowered.out_tree
