"""Adds a JAX function to torch_xla's lazy graph, as one node. JAX only lowers it, and runs nothing."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import torch_xla
from jax._src import tpu_custom_call
from torch_xla.core import xla_builder, xla_model

from tpu_spec.core.call import Call
from tpu_spec.sampler.backends import probe
from tpu_spec.torch import devices, tensors
from tpu_spec.torch.shapes import ShapedCall

# torch_xla 2.9 runs on libtpu 0.0.21, which reads Mosaic kernels up to this version.
_MOSAIC_VERSION = 7
# These back ends call Python while they run, which torch_xla's graph cannot do.
_HOST_CALLING_IMPLEMENTATIONS = ("reference", "triton")
# A function's computations go with it, since one that closes over a drafter keeps its weights on the device.
_lowered: weakref.WeakKeyDictionary[Any, dict[Any, tuple[Any, Any]]] = weakref.WeakKeyDictionary()


def call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    if (implementation := arguments.get("implementation")) in _HOST_CALLING_IMPLEMENTATIONS:
        raise ValueError(f"{implementation=} cannot join torch_xla's graph. Use 'xla', or CPU tensors.")
    platform = torch_xla.runtime.device_type().lower()
    if torch_xla.runtime.is_spmd() and "implementation" in arguments:
        if implementation == "pallas":
            raise ValueError(
                "torch_xla's SPMD mode cannot split implementation='pallas' over chips. Use 'xla'."
            )
        arguments = arguments | {"implementation": "xla"}
    shaped, inputs = ShapedCall.of(function, arguments)
    lowered, key = _lowered.setdefault(function, {}), (shaped.structure, shaped.leaves, platform)
    if key not in lowered:
        lowered[key] = _lower(shaped, platform)
    computation, result_structure = lowered[key]
    results = torch_xla._XLAC._xla_user_computation(f"xla::tpu_spec_{function.__name__}", inputs, computation)
    return jax.tree.unflatten(result_structure, results)


def _lower(shaped: ShapedCall, platform: str) -> tuple[Any, Any]:
    """Returns the call as an XLA computation of its tensors, and its result's tree."""
    devices.leave_tpu_to_torch("xla")
    with _for_the_tpu() if platform == "tpu" else contextlib.nullcontext():
        traced = jax.jit(shaped.apply, keep_unused=True).trace(*shaped.shapes)
        lowered = traced.lower(lowering_platforms=(platform,))
    module: Any = lowered.compiler_ir("hlo")
    computation = xla_builder.computation_from_module_proto(
        f"tpu_spec_{shaped.function.__name__}", module.as_serialized_hlo_module_proto()
    )
    return computation, lowered.out_tree


@contextlib.contextmanager
def _for_the_tpu() -> Iterator[None]:
    """JAX has no public way to write an older Mosaic. If this way stops working, the probe fails."""
    with (
        jax.sharding.use_abstract_mesh(devices.chip_named(xla_model.xla_device_kind())),
        mock.patch.object(tpu_custom_call, "_FWD_COMPAT_VERSION", _MOSAIC_VERSION, create=True),
        probe.through(_run_now),
    ):
        yield


def _run_now(function: Callable[..., Any], given: Call) -> Any:
    """Runs a graph of its own, which leaves the caller's pending one alone."""
    on_device = jax.tree.map(lambda array: tensors.from_numpy(array, torch_xla.device()), given)
    results, structure = jax.tree.flatten(call(function, {"call": on_device}))
    return jax.tree.unflatten(structure, [x.numpy() for x in torch_xla._XLAC._xla_get_cpu_tensors(results)])
