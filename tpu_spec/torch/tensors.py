"""Moves arrays between NumPy, JAX and torch. torch is imported only once the caller has brought it in."""

import importlib
import sys
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from tpu_spec.metadata.device_cache import DeviceCache
from tpu_spec.metadata.jax_arrays import as_numpy
from tpu_spec.metadata.layout import COLUMN, NUM_FLOAT_COLUMNS, unpack_settings
from tpu_spec.torch import devices
from tpu_spec.torch.devices import is_tensor

# On these devices equal batches share their tensors, which saves the copies. On CUDA each batch has its own,
# because a captured graph's are overwritten in place.
SHARING_DEVICE_TYPES = ("cpu", "tpu", "xla")
# Importing one of these tells torch of its device.
_REGISTERING_PACKAGES = {"jax": "torchax", "xla": "torch_xla"}

# The torch copies of each live JAX array, by the array's id. An entry goes with its array.
_copies: dict[tuple[int, Any], Any] = {}
_call_hidden: Any = None
shared = DeviceCache(
    lambda arrays, device: {name: from_numpy(array, device) for name, array in arrays.items()},
    version_of=lambda tensor: tensor._version,
)


def is_torchax(device: Any) -> bool:
    return getattr(device, "type", device) == "jax"


def as_torchax(array: jax.Array) -> Any:
    """Wraps an array, or a tracer, with no copy."""
    return sys.modules["torchax"].default_env().j2t_iso(array)


def is_being_compiled(value: Any) -> bool:
    """Whether `torch.compile` is tracing this tensor, on a device that has no graph of its own."""
    is_traced = is_tensor(value) and sys.modules["torch"].compiler.is_compiling()
    return is_traced and value.device.type in ("cpu", "cuda")


def call_uncompiled(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function that `torch.compile` must not look into, as it cannot follow JAX."""
    global _call_hidden
    if "torch._dynamo" not in sys.modules:
        return function(*args, **kwargs)
    if _call_hidden is None:  # once, as wrapping takes longer than a call on a GPU
        _call_hidden = sys.modules["torch"].compiler.disable(lambda f, /, *a, **k: f(*a, **k))
    return _call_hidden(function, *args, **kwargs)


def parse_device(name: str, device: Any) -> Any:
    """Returns a torch device with its index, given one or its name."""
    if not devices.is_device(device):
        raise ValueError(f"{name} must be a torch device or its name, not {device!r}.")
    try:
        import torch

        if package := _REGISTERING_PACKAGES.get(str(device).partition(":")[0]):
            importlib.import_module(package)
        if package == "torchax":  # which makes no tensor outside its environment
            device = torch.device("jax", 0)
            devices.runner_for(device)
        else:
            device = torch.empty(0, device=device).device
    except (ImportError, RuntimeError, AssertionError) as error:  # torch asserts that it was built with CUDA
        raise ValueError(f"{name}={device!r} is not available: {error}") from None
    devices.leave_tpu_to_torch(device.type)
    return device


def from_numpy(array: np.ndarray, device: Any) -> Any:
    """Returns a tensor that shares no memory with `array`."""
    import torch

    if is_torchax(device):
        return as_torchax(jnp.array(array))
    # An inference tensor has no version counter, and cannot be refilled outside inference mode.
    with torch.inference_mode(False):
        if array.dtype == ml_dtypes.bfloat16:
            return torch.from_numpy(np.array(array).view(np.int16)).view(torch.bfloat16).to(device)
        return torch.from_numpy(np.array(array, order="C")).to(device)


def zeros(shape: jax.ShapeDtypeStruct, device: Any) -> Any:
    import torch

    if is_torchax(device):
        return as_torchax(jnp.zeros(shape.shape, shape.dtype))
    with torch.inference_mode(False):
        return torch.zeros(shape.shape, dtype=getattr(torch, shape.dtype.name), device=device)


def column(packed: Any, name: str) -> Any:  # i32[B, columns] -> [B]
    """Returns a view of one setting in a NumPy or torch table."""
    if is_tensor(packed) and is_torchax(packed.device):
        return as_torchax(getattr(unpack_settings(packed.jax()), name))
    float32 = sys.modules["torch"].float32 if is_tensor(packed) else np.float32
    return (packed.view(float32) if COLUMN[name] < NUM_FLOAT_COLUMNS else packed)[:, COLUMN[name]]


def to_numpy(array: Any) -> np.ndarray:
    if is_tensor(array) and is_torchax(array.device):
        array = array.jax()
    return np.ascontiguousarray(array.cpu() if is_tensor(array) else jax.device_get(array))


def to_jax(name: str, tensor: Any) -> jax.Array:
    """Returns a JAX array over the memory of a CPU or torchax tensor."""
    if is_torchax(tensor.device):
        return tensor.jax()
    if tensor.device.type != "cpu":
        raise ValueError(f"{name} is on torch's {tensor.device}, so the logits must be a tensor there too.")
    return shared_with_jax(tensor)


def shared_with_jax(tensor: Any) -> jax.Array:
    return jax.dlpack.from_dlpack(_narrowed(tensor).contiguous())


def weight_for_jax(tensor: Any) -> jax.Array:
    """Returns a model's weight as a JAX array. A call on the tensor's device uses the tensor for it again."""
    devices.leave_tpu_to_torch(tensor.device.type)
    if is_torchax(tensor.device):
        return tensor.jax()
    tensor = _narrowed(tensor).contiguous()
    array = shared_with_jax(tensor if tensor.is_cuda else tensor.cpu())
    _keep_copy(array, tensor, tensor.device)
    return array


def to_device(name: str, array: Any, device: Any) -> Any:
    """Returns an array or list as a tensor on `device`, with the 32-bit types that JAX would give it."""
    if is_tensor(array):
        if array.device == device:
            return _narrowed(array)
        if array.device.type != "cpu":
            raise ValueError(f"{name} is on {array.device}, but the call runs on {device}.")
        if is_torchax(device):
            return as_torchax(jnp.array(shared_with_jax(array)))
        return _narrowed(array).to(device)
    if not isinstance(array, jax.Array):
        return _from_host(name, as_numpy(name, array), device)
    if is_torchax(device):
        return as_torchax(array)
    if (id(array), device) not in _copies:
        _keep_copy(array, _from_host(name, np.asarray(array), device), device)
    return _copies[id(array), device]


def _keep_copy(array: jax.Array, tensor: Any, device: Any) -> None:
    _copies[id(array), device] = tensor
    weakref.finalize(array, _copies.pop, (id(array), device), None)


def _from_host(name: str, array: np.ndarray, device: Any) -> Any:
    if array.dtype.kind in "iu" or (array.size == 0 and array.dtype == np.float64):  # [] has no type
        array = array.astype(np.int32)
    elif array.dtype == np.float64:
        array = array.astype(np.float32)
    elif array.dtype.kind not in "bf" and array.dtype != ml_dtypes.bfloat16:
        raise ValueError(f"{name} must hold numbers, not {array.dtype}.")
    return from_numpy(array, device)


def _narrowed(tensor: Any) -> Any:
    import torch

    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.dtype in (torch.int64, torch.uint32, torch.uint64):
        return tensor.to(torch.int32)
    return tensor.to(torch.float32) if tensor.dtype == torch.float64 else tensor
