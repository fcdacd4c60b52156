"""Runs a JAX function on TorchTPU's tensors, as an operator of `jax_op`. JAX only lowers it, for a TPU."""

import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh

from tpu_spec.torch import devices
from tpu_spec.torch.shapes import ShapedCall

# JAX's name of a chip, where TorchTPU has another.
_KINDS = {"TPU v5e": "TPU v5 lite", "TPU v5p": "TPU v5", "TPU v6e": "TPU v6 lite", "TPU v7": "TPU7x"}
_operator_numbers = itertools.count()


def call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    if (implementation := arguments.get("implementation")) in ("reference", "triton"):
        raise ValueError(f"{implementation=} cannot run on TorchTPU. Use None, 'pallas' or 'xla'.")
    shaped, inputs = ShapedCall.of(function, arguments)
    with jax.sharding.use_abstract_mesh(_chip()):
        operator, result_structure = _operator(shaped)
        return result_structure.unflatten(operator(inputs))


@functools.cache
def _chip() -> AbstractMesh:
    name = importlib.import_module("torch.tpu").get_device_name()
    return devices.chip_named(_KINDS.get(name, name))


@functools.cache  # torch keeps every operator that is registered
def _operator(shaped: ShapedCall) -> tuple[Callable[..., Any], Any]:
    """Returns an operator from the call's tensors to its result's leaves, and the result's tree."""
    devices.leave_tpu_to_torch("tpu")
    result_structure = jax.tree.structure(jax.eval_shape(shaped.apply, *shaped.shapes))

    def of_arrays(arrays: list[jax.Array]) -> list[jax.Array]:  # `jax_op` makes its schema from these types
        return jax.tree.leaves(shaped.apply(*arrays))

    name = f"tpu_spec::{shaped.function.__name__}_{next(_operator_numbers)}"
    return importlib.import_module("torch.tpu.pallas").jax_op(name, of_arrays), result_structure
