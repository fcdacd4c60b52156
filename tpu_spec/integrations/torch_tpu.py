"""Runs a JAX function on TorchTPU's tensors, as an operator of `jax_op`. JAX only lowers it, for a TPU."""

import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractDevice, AbstractMesh

from tpu_spec import torch_devices
from tpu_spec.integrations.torch_shapes import ShapedCall

# For TorchTPU's name of a chip: JAX's, and how many cores one device has.
_CHIPS = {
    "TPU v4": ("TPU v4", 2),
    "TPU v5e": ("TPU v5 lite", 1),
    "TPU v5p": ("TPU v5", 2),
    "TPU v6e": ("TPU v6 lite", 1),
    "TPU v7": ("TPU7x", 1),
}
_operator_numbers = itertools.count()


def call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    if (implementation := arguments.get("implementation")) in ("reference", "triton"):
        raise ValueError(f"{implementation=} cannot run on TorchTPU. Use None, 'pallas' or 'xla'.")
    shaped, inputs = ShapedCall.of(function, arguments)
    # JAX is kept off the chip, so it must be told which one a kernel is for.
    with jax.sharding.use_abstract_mesh(_chip()):
        operator, result_structure = _operator(shaped)
        return result_structure.unflatten(operator(inputs))


@functools.cache
def _chip() -> AbstractMesh:
    name = importlib.import_module("torch.tpu").get_device_name()
    kind, num_cores = _CHIPS.get(name, (name, 1))
    return AbstractMesh((), (), abstract_device=AbstractDevice(kind, num_cores, "tpu"))


@functools.cache  # torch keeps every operator that is registered
def _operator(shaped: ShapedCall) -> tuple[Callable[..., Any], Any]:
    """Returns an operator from the call's tensors to its result's leaves, and the result's tree."""
    torch_devices.leave_tpu_to_torch("tpu")
    result_structure = jax.tree.structure(jax.eval_shape(shaped.apply, *shaped.shapes))

    def of_arrays(arrays: list[jax.Array]) -> list[jax.Array]:  # `jax_op` makes its schema from these types
        return jax.tree.leaves(shaped.apply(*arrays))

    name = f"tpu_spec::{shaped.function.__name__}_{next(_operator_numbers)}"
    return importlib.import_module("torch.tpu.pallas").jax_op(name, of_arrays), result_structure
