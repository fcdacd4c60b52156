"""Picks how a call on torch tensors runs, by the type of their device.

Each module below has `call(function, arguments)`, which gives what `function(**arguments)` gives for JAX
arrays, as tensors. `function` is `sample`, `verify`, `processed_logits`, `gather_drafts` or `append_tokens`.
Every array in `arguments`, the metadata's included, is a tensor on the device, and integers are int32.
Tensors may be strided, and shapes are not checked yet.
"""

import importlib
from collections.abc import Callable
from typing import Any

# By name, because each needs packages that the others do not.
_MODULES = {
    "cpu": "tpu_spec.integrations.torch_cpu",
    "cuda": "tpu_spec.integrations.torch_cuda",
    "xla": "tpu_spec.integrations.torch_xla",
}


def runner_for(device: Any) -> Callable[[Callable[..., Any], dict[str, Any]], Any]:
    if device.type not in _MODULES:
        raise ValueError(f"Tensors on {device} are not supported. Move them to one of {', '.join(_MODULES)}.")
    return importlib.import_module(_MODULES[device.type]).call
