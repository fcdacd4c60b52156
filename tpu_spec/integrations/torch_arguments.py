"""Takes a call's arguments to the device of its first tensor, and runs it there."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tpu_spec import torch_devices
from tpu_spec.arguments import check_meta, parse_word
from tpu_spec.metadata import device_cache, tensors
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, device_of, packed_of

_ARRAY_TYPES = (jax.Array, np.ndarray, list, tuple, range)
_PLACED_OTHERWISE = ("stream", "vocab_axis")
_PLAIN_TYPES = frozenset((type(None), str, int, bool))


def holds_tensors(value: Any) -> bool:
    if isinstance(value, TPUSupportedSamplingMetadata):
        return device_of(value) is not None
    return tensors.is_tensor(value)


def run(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """If the first argument is no tensor, the call is JAX's, and so are its results."""
    first = next(iter(arguments.values()))
    if not tensors.is_tensor(first):
        return function(**{name: _for_jax(name, value) for name, value in arguments.items()})
    device = first.device
    if not _needs_no_placing(arguments, first, device):
        arguments = _on_device(function.__name__, arguments, device)
    return torch_devices.runner_for(device)(function, arguments)


def _needs_no_placing(arguments: dict[str, Any], first: Any, device: Any) -> bool:
    """The usual call on a GPU, for which `_on_device` would take as long as the kernels."""
    if not first.is_cuda or type(arguments.get("stream", 0)) is not int or arguments.get("vocab_axis"):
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
    placed = {
        name: value
        if type(value) in _PLAIN_TYPES or name in _PLACED_OTHERWISE
        else _placed(name, value, device)
        for name, value in arguments.items()
    }
    if "stream" in arguments and not (type(arguments["stream"]) is int and device.type == "cuda"):
        placed["stream"] = _streams(call_name, arguments["stream"], check_meta(arguments["meta"]), device)
    return placed


def _placed(name: str, value: Any, device: Any) -> Any:
    if isinstance(value, TPUSupportedSamplingMetadata):
        if device_of(value) == device:
            return value
        return jax.tree.map(lambda leaf: tensors.to_device(name, leaf, device), value)
    if name != "meta" and (tensors.is_tensor(value) or isinstance(value, _ARRAY_TYPES)):
        return tensors.to_device(name, value, device)
    return value


def _streams(call_name: str, stream: Any, num_rows: int, device: Any) -> Any:  # i32[B]
    """A single stream becomes a row of data, so that it is never a constant of the compiled program."""
    if tensors.is_tensor(stream) and stream.device.type != "cpu":
        stream = tensors.to_device("stream", stream, device)
        return stream.expand(num_rows) if stream.ndim == 0 else stream
    if np.ndim(stream) > 0:
        return tensors.to_device("stream", stream, device)
    # If two calls shared a tensor whenever their streams were equal, torch_xla would see another graph.
    return device_cache.shared_copy(
        f"{call_name} stream", np.full(num_rows, parse_word("stream", stream)), device
    )
