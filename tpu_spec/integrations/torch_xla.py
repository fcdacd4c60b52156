"""Adds a JAX function to torch_xla's lazy graph, as one node. JAX only lowers it, and runs nothing."""

import weakref
from collections.abc import Callable
from typing import Any

import jax
import torch_xla
from torch_xla.core import xla_builder

from tpu_spec import torch_devices
from tpu_spec.integrations.torch_shapes import ShapedCall

# These back ends call Python while they run, which torch_xla's graph cannot do.
_HOST_CALLING_IMPLEMENTATIONS = ("reference", "triton")
# A function's computations go with it, since one that closes over a drafter keeps its weights on the device.
_lowered: weakref.WeakKeyDictionary[Any, dict[Any, tuple[Any, Any]]] = weakref.WeakKeyDictionary()


def call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    platform = torch_xla.runtime.device_type().lower()
    if "implementation" in arguments:
        arguments = arguments | {"implementation": _back_end(arguments["implementation"], platform)}
    shaped, inputs = ShapedCall.of(function, arguments)
    lowered, key = _lowered.setdefault(function, {}), (shaped.structure, shaped.leaves, platform)
    if key not in lowered:
        lowered[key] = _lower(shaped, platform)
    computation, result_structure = lowered[key]
    results = torch_xla._XLAC._xla_user_computation(f"xla::tpu_spec_{function.__name__}", inputs, computation)
    return jax.tree.unflatten(result_structure, results)


def _back_end(implementation: str | None, platform: str) -> str:
    if implementation in _HOST_CALLING_IMPLEMENTATIONS:
        raise ValueError(f"{implementation=} cannot join torch_xla's graph. Use 'xla', or CPU tensors.")
    # torch_xla 2.9 needs libtpu 0.0.21, which reads Mosaic kernels up to version 7. JAX 0.10 writes 11.
    if implementation == "pallas" and platform == "tpu":
        raise ValueError("implementation='pallas' needs a newer libtpu than torch_xla runs on. Use 'xla'.")
    return "xla" if implementation is None else implementation


def _lower(shaped: ShapedCall, platform: str) -> tuple[Any, Any]:
    """Returns the call as an XLA computation of its tensors, and its result's tree."""
    torch_devices.leave_tpu_to_torch("xla")
    traced = jax.jit(shaped.apply, keep_unused=True).trace(*shaped.shapes)
    lowered = traced.lower(lowering_platforms=(platform,))
    module: Any = lowered.compiler_ir("hlo")
    computation = xla_builder.computation_from_module_proto(
        f"tpu_spec_{shaped.function.__name__}", module.as_serialized_hlo_module_proto()
    )
    return computation, lowered.out_tree
