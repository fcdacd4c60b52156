"""Recognises tensors, and picks how a call runs by their device. Importing it loads neither torch nor JAX.

Each module below has `call(function, arguments)`, which gives what `function(**arguments)` gives for JAX
arrays, as tensors. On CUDA `function` is `sample`, `verify`, `processed_logits`, `gather_drafts` or
`append_tokens`, and elsewhere any pure function.
Every array in `arguments`, the metadata's included, is a tensor on the device, and integers are int32.
Tensors may be strided, and shapes are not checked yet.
"""

import functools
import importlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

# By name, because each needs packages that the others do not.
_MODULES = {
    "cpu": "tpu_spec.torch.cpu",
    "cuda": "tpu_spec.torch.cuda",
    "jax": "tpu_spec.torch.torchax",
    "tpu": "tpu_spec.torch.tpu",
    "xla": "tpu_spec.torch.xla",
}
_imported = functools.cache(importlib.import_module)  # an import takes microseconds of a call on a GPU
_LAUNCH_BARRIER = "--xla_tpu_use_enhanced_launch_barrier"


def is_tensor(value: Any) -> bool:
    return _is_torch_instance(value, "Tensor")


def is_device(value: Any) -> bool:
    """JAX has no names for its devices, so a string is torch's."""
    return isinstance(value, str) or _is_torch_instance(value, "device")


def _is_torch_instance(value: Any, class_name: str) -> bool:
    cls = getattr(sys.modules.get("torch"), class_name, None)
    return isinstance(cls, type) and isinstance(value, cls)


def metadata_library(*values: Any) -> Any:
    """Finds the metadata's array library for tensors and torch devices."""
    for value in values:
        if is_tensor(value) or is_device(value):
            from tpu_spec.torch import metadata_arrays

            return metadata_arrays
    return None


def runner_for(device: Any) -> Callable[[Callable[..., Any], dict[str, Any]], Any]:
    """Takes a device, or the name of its type."""
    if (kind := getattr(device, "type", device)) not in _MODULES:
        raise ValueError(f"Tensors on {device} are not supported. Move them to one of {', '.join(_MODULES)}.")
    return _imported(_MODULES[kind]).call


def keep_launch_barrier_off() -> None:
    """Where torch_xla is installed, makes its choice of one libtpu flag before `import jax` makes the other.

    With the barrier on, torch_xla can hang. Each of the two leaves a flag alone that is set already.
    """
    flags = os.environ.get("LIBTPU_INIT_ARGS", "")
    if _LAUNCH_BARRIER not in flags and ("torch_xla" in sys.modules or importlib.util.find_spec("torch_xla")):
        os.environ["LIBTPU_INIT_ARGS"] = f"{flags} {_LAUNCH_BARRIER}=false".strip()


def chip_named(kind: str) -> Any:
    """Returns an abstract mesh that tells kernels their chip, since JAX is kept off it and cannot look."""
    from jax.sharding import AbstractDevice, AbstractMesh

    num_cores = 2 if kind in ("TPU v4", "TPU v5", "TPU v5p") else 1
    return AbstractMesh((), (), abstract_device=AbstractDevice(kind, num_cores, "tpu"))


def leave_tpu_to_torch(device_type: str) -> None:
    """Keeps JAX on the CPU if torch runs this device on a TPU. A chip serves one runtime at a time."""
    is_torch_xla = device_type == "xla" and sys.modules["torch_xla"].runtime.device_type() == "TPU"
    if not is_torch_xla and device_type != "tpu":
        return
    import jax

    # On a TPU VM, `import jax` has made this "tpu,cpu".
    if jax.config.values["jax_platforms"] != "cpu":
        jax.config.update("jax_platforms", "cpu")
    if is_torch_xla and f"{_LAUNCH_BARRIER}=true" in os.environ.get("LIBTPU_INIT_ARGS", ""):
        warnings.warn(
            f"LIBTPU_INIT_ARGS has {_LAUNCH_BARRIER}=true, with which torch_xla can hang."
            " `import jax` sets it: import torch_xla or tpu_spec first.",
            stacklevel=1,
        )
