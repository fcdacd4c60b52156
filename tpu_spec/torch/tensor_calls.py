"""Runs any pure JAX function on torch tensors, on their own device."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from tpu_spec.torch import devices, tensors

P = ParamSpec("P")
Result = TypeVar("Result")


def device_among(arguments: Any) -> Any:
    """Returns the device of the tensors in a pytree, an accelerator before the CPU, or None without any."""
    if "torch" not in sys.modules:
        return None
    devices = [leaf.device for leaf in jax.tree.leaves(arguments) if tensors.is_tensor(leaf)]
    return min(devices, key=lambda device: device.type == "cpu", default=None)


def call_on(device: Any, function: Callable[..., Any], /, **arguments: Any) -> Any:
    """Returns `function(**arguments)` as tensors. Arrays among the arguments are taken to the device.

    Pass the same jitted `function` each time: it keys the compiled programs.
    """

    def place(name: str, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and device.type == "cpu":  # JAX runs the call, so weights need no copy
            return leaf
        is_array = tensors.is_tensor(leaf) or isinstance(leaf, jax.Array | np.ndarray)
        return tensors.to_device(name, leaf, device) if is_array else leaf

    def run() -> Any:
        placed = {name: jax.tree.map(functools.partial(place, name), x) for name, x in arguments.items()}
        # Triton runs only the sampler's calls. For others, CUDA tensors are shared with JAX as CPU ones are.
        return devices.runner_for("cpu" if device.type == "cuda" else device)(function, placed)

    return tensors.call_uncompiled(run)


def taking_tensors(function: Callable[P, Result]) -> Callable[P, Result]:
    """Lets a small JAX function take tensors in place of arrays, and then give tensors."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Result:
        if (device := device_among((args, kwargs))) is None:
            return function(*args, **kwargs)
        return call_on(device, function, **signature.bind(*args, **kwargs).arguments)

    return call
