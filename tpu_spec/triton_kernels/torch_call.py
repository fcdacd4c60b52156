"""Runs the kernels on torch tensors, on the current stream. Nothing here waits for the device."""

import functools
import operator
from collections.abc import Callable, Sequence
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
        self._device_index, self._is_interpreted = call.logits.device.index, triton.knobs.runtime.interpret
        target = None if self._is_interpreted else triton.runtime.driver.active.get_current_target()
        written = (scratch_shape(call, options), result_shapes)
        inputs, outputs = as_buffers((call, written))
        self._launches = launches(inputs, outputs, options, target)
        self._allocators = [_allocator(shape, call.logits.device) for shape in jax.tree.leaves(written)]
        self._results: Any = jax.tree.structure(result_shapes)
        # Every launch starts with the same `Batch`, so a call builds it once.
        arguments = (self._launches[0].arguments[0], *(launch.arguments[1:] for launch in self._launches))
        self._structure: Any
        self._leaves, self._structure = jax.tree.flatten(arguments if target is None else _plain(arguments))
        # Takes those leaves followed by a call's arrays, and puts each array in the place of its `Buffer`.
        self._fill = operator.itemgetter(
            *(
                len(self._leaves) + x.number if isinstance(x, Buffer) else i
                for i, x in enumerate(self._leaves)
            )
        )
        if target is not None:
            self._current_stream = triton.runtime.driver.active.get_current_stream
            kernels = compiler.compile_launches(self._launches, target, self._device_index)
            self._runs = [  # `kernel.run` comes first, as it loads `kernel.function`
                (functools.partial(kernel.run, *launch.grid), kernel.function, kernel.packed_metadata)
                for launch, kernel in zip(self._launches, kernels, strict=True)
            ]

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Takes the leaves of a `Call`, and returns its results."""
        written = list(map(operator.call, self._allocators))
        arrays = (*tensors, *written)
        leaves = (*self._leaves, *(arrays if self._is_interpreted else map(torch.Tensor.data_ptr, arrays)))
        batch, *others = self._structure.unflatten(self._fill(leaves))
        if self._is_interpreted:
            for launch, arguments in zip(self._launches, others, strict=True):
                launch.kernel[launch.grid](batch, *arguments)
        else:
            stream = self._current_stream(self._device_index)
            for index, (run, function, metadata) in enumerate(self._runs):
                run(stream, function, metadata, *_NO_HOOKS, batch, *others[index])
        return self._results.unflatten(written[1:])


def _allocator(shape: jax.ShapeDtypeStruct, device: torch.device) -> Callable[[], torch.Tensor]:
    """The quickest of torch's ways to allocate. The template holds no memory."""
    template = torch.empty(0, dtype=getattr(torch, shape.dtype.name), device=device)
    strides = torch.empty(shape.shape, device="meta").stride()
    return functools.partial(template.new_empty_strided, shape.shape, strides)


def _plain(argument: Any) -> Any:
    """Plain tuples are several times quicker to make than named ones."""
    return tuple(map(_plain, argument)) if isinstance(argument, tuple) else argument
