"""Lets the public functions take torch tensors, without importing torch for callers who have none."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from tpu_spec import torch_devices
from tpu_spec.arguments import check_meta, parse_word
from tpu_spec.metadata import device_cache, tensors
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata, device_of

P = ParamSpec("P")
Result = TypeVar("Result")

_ARRAY_TYPES = (jax.Array, np.ndarray, list, tuple, range, TPUSupportedSamplingMetadata)


def accepting_tensors(function: Callable[P, Result]) -> Callable[P, Result]:
    """Wraps `function`: if its first argument is a tensor, it runs on that device and gives tensors."""
    signature = inspect.signature(function)

    def with_tensors(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        first = next(iter(bound.arguments.values()))
        if not tensors.is_tensor(first):
            return function(**{name: _for_jax(name, value) for name, value in bound.arguments.items()})  # type: ignore[call-arg]
        run = torch_devices.runner_for(first.device)
        return run(function, _on_device(bound.arguments, first.device))

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Result:
        if "torch" not in sys.modules or not any(map(_holds_tensors, (*args, *kwargs.values()))):
            return function(*args, **kwargs)
        return tensors.call_uncompiled(with_tensors, *args, **kwargs)

    call.__module__ = "tpu_spec"  # where pickle and help() find it
    return call


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, TPUSupportedSamplingMetadata):
        return device_of(value) is not None
    return tensors.is_tensor(value)


def _for_jax(name: str, value: Any) -> Any:
    return jax.tree.map(functools.partial(tensors.to_jax, name), value) if _holds_tensors(value) else value


def _on_device(arguments: dict[str, Any], device: Any) -> dict[str, Any]:
    for name in ("mesh", "vocab_axis"):
        if arguments.get(name) is not None:
            raise ValueError(f"{name} is for JAX arrays. With torch tensors, pass whole rows of logits.")
    placed = {name: _placed(name, value, device) for name, value in arguments.items() if name != "stream"}
    if "stream" in arguments:
        placed["stream"] = _streams(arguments["stream"], check_meta(arguments["meta"]), device)
    return placed


def _placed(name: str, value: Any, device: Any) -> Any:
    if isinstance(value, TPUSupportedSamplingMetadata):
        if device_of(value) == device:
            return value
        return jax.tree.map(lambda leaf: tensors.to_device(name, leaf, device), value)
    if name != "meta" and (tensors.is_tensor(value) or isinstance(value, _ARRAY_TYPES)):
        return tensors.to_device(name, value, device)
    return value


def _streams(stream: Any, num_rows: int, device: Any) -> Any:  # i32[B]
    """A single stream becomes a row of data, so that it is never a constant of the compiled program."""
    if tensors.is_tensor(stream) and stream.device.type != "cpu":
        stream = tensors.to_device("stream", stream, device)
        return stream.expand(num_rows) if stream.ndim == 0 else stream
    if np.ndim(stream) > 0:
        return tensors.to_device("stream", stream, device)
    return device_cache.shared_copy("stream", np.full(num_rows, parse_word("stream", stream)), device)
