"""Takes a call's arguments to the device of its tensors, and runs it there."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, packed_of
from tpu_spec.sampler.arguments import check_meta, parse_word
from tpu_spec.torch import devices, tensors

P = ParamSpec("P")
Result = TypeVar("Result")

_ARRAY_TYPES = (jax.Array, np.ndarray, list, tuple, range)
_ONE_OR_PER_ROW = ("positions", "stream")
_PLAIN_TYPES = frozenset((type(None), str, int, bool))


def holds_tensors(value: Any) -> bool:
    return tensors.is_tensor(packed_of(value) if isinstance(value, TPUSupportedSamplingMetadata) else value)


def run(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """If the first argument is no tensor, the call is JAX's, and so are its results."""
    first = next(iter(arguments.values()))
    if not tensors.is_tensor(first):
        return function(**{name: _for_jax(name, value) for name, value in arguments.items()})
    device = first.device
    if not _needs_no_placing(arguments, first, device):
        arguments = _on_device(function.__name__, arguments, device)
    return devices.runner_for(device)(function, arguments)


def _needs_no_placing(arguments: dict[str, Any], first: Any, device: Any) -> bool:
    """The usual call on a GPU, for which `_on_device` would take as long as the kernels."""
    if not first.is_cuda or type(arguments.get("stream", 0)) is not int or arguments.get("vocab_axis"):
        return False
    if getattr(arguments.get("positions"), "ndim", 1) == 0:
        return False
    for value in arguments.values():
        if (kind := type(value)) is TPUSupportedSamplingMetadata:
            if getattr(packed_of(value), "device", None) != device:
                return False
        elif kind not in _PLAIN_TYPES and not (
            kind is type(first) and value.device == device and value.itemsize <= 4
        ):
            return False
    return True


def _for_jax(name: str, value: Any) -> Any:
    return jax.tree.map(functools.partial(tensors.to_jax, name), value) if holds_tensors(value) else value


def _on_device(call_name: str, arguments: dict[str, Any], device: Any) -> dict[str, Any]:
    for name in ("mesh", "vocab_axis"):
        if arguments.get(name) is not None and not tensors.is_torchax(device):
            raise ValueError(f"{name} is for JAX arrays. With torch tensors, pass whole rows of logits.")
    placed = dict(arguments)
    for name, value in arguments.items():
        if name in _ONE_OR_PER_ROW and "meta" in arguments and value is not None:
            if not (type(value) is int and device.type == "cuda"):
                placed[name] = _per_row(call_name, name, value, check_meta(arguments["meta"]), device)
        elif type(value) not in _PLAIN_TYPES and name != "vocab_axis":
            placed[name] = _placed(name, value, device)
    return placed


def _placed(name: str, value: Any, device: Any) -> Any:
    if isinstance(value, TPUSupportedSamplingMetadata):
        if holds_tensors(value) and packed_of(value).device == device:
            return value
        return jax.tree.map(lambda leaf: tensors.to_device(name, leaf, device), value)
    if name != "meta" and (tensors.is_tensor(value) or isinstance(value, _ARRAY_TYPES)):
        return tensors.to_device(name, value, device)
    return value


def _per_row(call_name: str, name: str, value: Any, num_rows: int, device: Any) -> Any:  # i32[B]
    """A single number becomes a row of data, so that it is never a constant of the compiled program."""
    if tensors.is_tensor(value) and value.device.type != "cpu":
        value = tensors.to_device(name, value, device)
        return value.expand(num_rows) if value.ndim == 0 else value
    if np.ndim(value) > 0:
        return tensors.to_device(name, value, device)
    # If two calls shared a tensor whenever their numbers were equal, torch_xla would see another graph.
    return tensors.shared.array(f"{call_name} {name}", np.full(num_rows, parse_word(name, value)), device)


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
