"""Compiles launches from their shapes, which needs neither torch nor a GPU."""

import collections
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import type_canonicalisation_dict as triton_types

from tpu_spec.triton_kernels.launch import ALIGNMENT, Aligned, Buffer, Launch, is_constant

_OPTIONS = {
    "enable_fp_fusion": True,  # Triton 3.10 turns it off by default, which would change how near ties round
    "ptx_options": "-suppress-debug-info",  # three quarters of a binary, which `jax_call` pays for
}
# Python 3.11's `ast.parse` fails when two threads are in it, and the first hash of a kernel parses it too.
_parsing = threading.Lock()
_variant_locks: dict[tuple[Any, ...], threading.Lock] = collections.defaultdict(threading.Lock)


class _Source(ASTSource):
    def hash(self) -> str:
        with _parsing:
            return super().hash()

    def make_ir(self, *arguments: Any) -> Any:
        with _parsing:
            return super().make_ir(*arguments)


def integer_type(value: int) -> str:
    return "i32" if value < 2**31 else "i64"


def compile_launches(launches: list[Launch], target: GPUTarget, device: int | None = None) -> list[Any]:
    """Returns a `CompiledKernel` for each. One that Triton launches is tied to a `device`."""
    variants = [_variant(launch) for launch in (*launches, *(x.twin for x in launches if x.twin))]
    with _parsing:
        locks = {variant: _variant_locks[variant] for variant in variants}

    def compile_once(variant: tuple[Any, ...]) -> Any:
        with locks[variant]:
            return _compile(*variant, target, device)

    with ThreadPoolExecutor() as pool:  # most of a compile runs without the interpreter's lock
        kernels = dict(zip(locks, pool.map(compile_once, locks), strict=True))
    return [kernels[variant] for variant in variants[: len(launches)]]


def _variant(launch: Launch) -> tuple[Any, ...]:
    """Returns all that the kernel's code depends on."""
    constants, aligned = [], []

    def type_of(argument: Any, path: tuple[int, ...]) -> Any:
        if isinstance(argument, tuple):
            return type(argument)(*(type_of(item, (*path, index)) for index, item in enumerate(argument)))
        if is_constant(argument):
            constants.append((path, getattr(argument, "value", None)))
            return "constexpr"
        if isinstance(argument, Aligned) or (isinstance(argument, Buffer) and argument.is_aligned):
            aligned.append(path)
        return f"*{triton_types[argument.dtype]}" if isinstance(argument, Buffer) else integer_type(argument)

    types = tuple(type_of(argument, (index,)) for index, argument in enumerate(launch.arguments))
    return launch.kernel, types, tuple(constants), tuple(aligned), tuple(launch.options.items())


@functools.cache
def _compile(
    kernel: Any, types: Any, constants: Any, aligned: Any, options: Any, target: GPUTarget, device: int | None
) -> Any:
    signature = dict(zip(kernel.arg_names, types, strict=True))
    attributes = {path: [["tt.divisibility", ALIGNMENT]] for path in aligned}
    source = _Source(kernel, signature, dict(constants), attributes)
    return triton.compile(source, target, dict(options) | _OPTIONS)
