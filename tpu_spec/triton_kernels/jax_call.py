"""Runs the kernels inside a JAX program. On a GPU each launch is a custom call, and no Python runs."""

import functools
import hashlib
import importlib.util
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jaxlib.version
import numpy as np
import triton
from jaxlib import gpu_triton
from triton.backends.compiler import GPUTarget

from tpu_spec.core.call import Call, Options
from tpu_spec.triton_kernels import compiler
from tpu_spec.triton_kernels.launch import Buffer, Launch, as_buffers, launches, parameters, scratch_shape

Results = TypeVar("Results")

_CUSTOM_CALL = "triton_kernel_call_ffi"
_TAKES_MACHINE_CODE = jaxlib.version.__version_info__ >= (0, 11, 2)


def why_unavailable() -> str | None:
    """Returns None on a CUDA device, and on a CPU under Triton's own TRITON_INTERPRET=1."""
    if triton.knobs.runtime.interpret:
        if jax.default_backend() != "cpu":
            return "runs under TRITON_INTERPRET=1 on a CPU only"
        return None if importlib.util.find_spec("torch") else "needs torch for Triton's interpreter"
    has_cuda = jax.default_backend() == "gpu" and gpu_triton._cuda_triton
    return None if has_cuda else "needs a CUDA device, and JAX finds none"


def call(call: Call, options: Options, result_shapes: Results) -> Results:
    """Returns a `SampleOutput`, a `VerifyOutput` or processed logits, shaped like `result_shapes`."""
    if triton.knobs.runtime.interpret:
        return _interpreted(call, options, result_shapes)
    list_launches = functools.partial(launches, options=options, target=_target())
    return run(list_launches, call, (scratch_shape(call, options), result_shapes))[1]


def run(list_launches: Callable[[Any, Any], list[Launch]], inputs: Any, outputs: Results) -> Results:
    """`outputs` are shapes. `list_launches` gets both pytrees with a `Buffer` for each array."""
    arrays, structure = jax.tree.flatten((inputs, outputs))
    target, listed = _target(), list_launches(*as_buffers((inputs, outputs)))
    for launch, kernel in zip(listed, compiler.compile_launches(listed, target), strict=True):
        _add_custom_call(launch, _descriptor(launch, kernel, target), arrays, len(jax.tree.leaves(inputs)))
    return jax.tree.unflatten(structure, arrays)[1]


def _target() -> GPUTarget:
    return GPUTarget("cuda", int(jax.local_devices()[0].compute_capability.replace(".", "")), 32)


def _add_custom_call(launch: Launch, descriptor: bytes, arrays: list[Any], first_written: int) -> None:
    """Replaces the arrays that the launch writes. One that no launch has written yet is only a shape.

    The kernel's pointers are the operands followed by the results, so it takes the new arrays last.
    """
    numbers = [parameter.number for parameter in parameters(launch) if isinstance(parameter, Buffer)]
    new = [number for number in numbers if isinstance(arrays[number], jax.ShapeDtypeStruct)]
    operands = numbers[: len(numbers) - len(new)]
    written = new + [number for number in operands if number >= first_written]
    results = jax.ffi.ffi_call(
        _CUSTOM_CALL,
        [jax.ShapeDtypeStruct(arrays[number].shape, arrays[number].dtype) for number in written],
        input_output_aliases={operands.index(n): place for place, n in enumerate(written) if n not in new},
    )(*(arrays[number] for number in operands), opaque=descriptor)
    for number, result in zip(written, results, strict=True):
        arrays[number] = result


def _descriptor(launch: Launch, kernel: Any, target: GPUTarget) -> bytes:
    """Returns a `TritonAnyKernelCall` of jaxlib/gpu/triton.proto, by its field numbers.

    jaxlib's own builder takes PTX alone, which every process would spend seconds assembling again. And each
    call of a program copies and hashes all its descriptors, so their size is the host's time.
    """
    name, shared_bytes = kernel.name.encode(), kernel.metadata.shared
    source: list[tuple[int, int | bytes]] = [(4, kernel.asm["ptx"].encode())]
    if _TAKES_MACHINE_CODE:  # the PTX then only tells one kernel from another
        cubin = kernel.asm["cubin"]
        image = _message((1, cubin), (2, name), (3, shared_bytes))
        source = [(4, hashlib.sha256(cubin).hexdigest().encode()), (11, image)]
    sizes = (2, kernel.metadata.num_warps), (3, shared_bytes), (10, kernel.metadata.num_ctas)
    code = _message((1, name), (6, target.arch), *sizes, *source)
    kinds = {"i32": 3, "i64": 5}
    values = [
        _message((1, b"") if isinstance(value, Buffer) else (kinds[compiler.integer_type(value)], value))
        for value in parameters(launch)
    ]
    kernel_call = _message((1, code), *enumerate(launch.grid, start=2), *((5, value) for value in values))
    return zlib.compress(_message((1, kernel_call), (4, name)))


def _message(*fields: tuple[int, int | bytes]) -> bytes:
    return b"".join(
        _varint(number << 3 | 2) + _varint(len(value)) + value
        if isinstance(value, bytes)
        else _varint(number << 3) + _varint(value)
        for number, value in fields
    )


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _interpreted(call: Call, options: Options, result_shapes: Results) -> Results:
    """Triton's interpreter works on torch tensors."""
    import torch
    from jax.experimental.buffer_callback import buffer_callback

    from tpu_spec.triton_kernels import torch_call

    def run(_context: Any, *buffers: Any) -> None:
        results, call = jax.tree.map(torch.from_dlpack, buffers)
        with np.errstate(all="ignore"):  # the interpreter computes masked lanes too
            computed = torch_call.Launcher(call, options, result_shapes)(jax.tree.leaves(call))
        jax.tree.map(torch.Tensor.copy_, results, computed)

    return buffer_callback(run, result_shapes)(call)
