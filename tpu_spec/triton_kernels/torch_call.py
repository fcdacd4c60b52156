"""Runs the kernels on torch tensors, on the current stream. Nothing here waits for the device."""

from collections.abc import Sequence
from typing import Any

import jax
import torch
import triton

from tpu_spec.core.call import Call, Options
from tpu_spec.triton_kernels import compiler
from tpu_spec.triton_kernels.launch import Buffer, as_buffers, launches, scratch_shape

_NO_HOOKS = (None, None, None)


def in_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor, or a copy if its rows are not each contiguous and all evenly spaced."""
    if tensor.is_contiguous():
        return tensor
    return tensor.flatten(0, -2).view(tensor.shape) if tensor.stride(-1) == 1 else tensor.contiguous()


class Launcher:
    """Compiles a call for the current device. It then serves every call whose tensors are laid out alike.

    Logits and grammar masks must be `in_rows`, and all other tensors contiguous. Triton's own way of
    launching would inspect some fifty arguments each time, which takes far longer than the kernels.
    """

    def __init__(self, call: Call, options: Options, result_shapes: Any) -> None:
        self._device = call.logits.device
        self._is_interpreted = triton.knobs.runtime.interpret
        target = None if self._is_interpreted else triton.runtime.driver.active.get_current_target()
        written = (scratch_shape(call, options), result_shapes)
        inputs, outputs = as_buffers((call, written))
        self._launches = launches(inputs, outputs, options, target)
        self._written = [(x.shape, getattr(torch, x.dtype.name)) for x in jax.tree.leaves(written)]
        self._results: Any = jax.tree.structure(result_shapes)
        arguments = [launch.arguments for launch in self._launches]
        if target is not None:
            self._kernels = compiler.compile_launches(self._launches, target, self._device.index)
            self._current_stream = triton.runtime.driver.active.get_current_stream
            arguments = list(map(_plain, arguments))
        self._arguments, self._structure = jax.tree.flatten(arguments)
        self._pointers = [
            (i, leaf.number) for i, leaf in enumerate(self._arguments) if isinstance(leaf, Buffer)
        ]

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Takes the leaves of a `Call`, and returns its results."""
        written = [torch.empty(*shape, dtype=dtype, device=self._device) for shape, dtype in self._written]
        if self._is_interpreted:
            for launch, arguments in zip(self._launches, self._filled([*tensors, *written]), strict=True):
                launch.kernel[launch.grid](*arguments)
        else:
            stream = self._current_stream(self._device.index)
            filled = self._filled(list(map(torch.Tensor.data_ptr, (*tensors, *written))))
            for launch, kernel, arguments in zip(self._launches, self._kernels, filled, strict=True):
                run = kernel.run  # the first use loads `kernel.function`
                run(*launch.grid, stream, kernel.function, kernel.packed_metadata, *_NO_HOOKS, *arguments)
        return self._results.unflatten(written[1:])

    def _filled(self, buffers: list[Any]) -> list[Any]:
        arguments = self._arguments.copy()
        for place, number in self._pointers:
            arguments[place] = buffers[number]
        return jax.tree.unflatten(self._structure, arguments)


def _plain(argument: Any) -> Any:
    """Plain tuples are several times quicker to make than named ones."""
    return tuple(map(_plain, argument)) if isinstance(argument, tuple) else argument
