"""Picks the function that draws. `metadata.draw_params.DrawParams` states what each must do."""

import functools
import importlib.util
from collections.abc import Callable

import jax
import numpy as np
from jax import lax

from tpu_spec.backends import probe
from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.sampling import reference, xla

Draw = Callable[[jax.Array, DrawParams, int], jax.Array]


def _pallas(logits: jax.Array, params: DrawParams, vocab_size: int, *, interpret: bool) -> jax.Array:
    from tpu_spec.pallas_kernels import draw  # Pallas takes a while to import

    return draw.draw(logits, params, vocab_size, interpret=interpret)


def _triton(logits: jax.Array, params: DrawParams, vocab_size: int) -> jax.Array:
    """The kernels take whole calls only: see `sampling.gpu_call`."""
    return xla.draw(logits, params, vocab_size)


def _by_platform(**draws: Draw) -> Draw:
    """Chooses when the program is lowered, so that a CPU machine can compile for a TPU."""

    def draw(logits: jax.Array, params: DrawParams, vocab_size: int) -> jax.Array:
        branches = {name: lambda *args, fn=fn: fn(*args, vocab_size) for name, fn in draws.items()}
        return lax.platform_dependent(logits, params, **branches)

    return draw


_compiled_pallas = functools.partial(_pallas, interpret=False)
_BACK_ENDS: dict[str, Draw] = {
    "pallas": _by_platform(tpu=_compiled_pallas, default=functools.partial(_pallas, interpret=True)),
    "triton": _triton,
    "xla": xla.draw,
    "reference": reference.draw,
}
IMPLEMENTATIONS = tuple(_BACK_ENDS)


def resolve(implementation: str | None) -> Draw:
    """Returns the named back end, or for None the fastest one for the device that passes its probe.

    Raises:
        ValueError: if the name is unknown, or the back end cannot run on this machine.
    """
    if implementation is None:
        return _fastest
    if implementation not in IMPLEMENTATIONS:
        raise ValueError(f"{implementation=} must be None or one of {', '.join(IMPLEMENTATIONS)}.")
    if implementation == "triton" and (reason := _why_no_triton()):
        raise ValueError(f"implementation='triton' {reason}. Install tpu-spec[cuda] on a GPU, or use 'xla'.")
    return _BACK_ENDS[implementation]


def kernel_of_device() -> str | None:
    """Returns the name of the kernel that runs on JAX's default device, if it has one."""
    platform = jax.default_backend()
    if platform == "gpu" and _why_no_triton() is None:
        return "triton"
    return "pallas" if platform == "tpu" else None


def uses_triton(implementation: str | None, dtype: np.dtype, vocab_size: int) -> bool:
    """Whether Triton is named, or is the choice on a CUDA device."""
    if implementation is None:
        return kernel_of_device() == "triton" and probe.passes("triton", _triton, dtype, vocab_size)
    return resolve(implementation) is _triton


def _fastest(logits: jax.Array, params: DrawParams, vocab_size: int) -> jax.Array:
    # A machine that only compiles for a TPU cannot try the kernel, and takes it as it is.
    draws: dict[str, Draw] = {"tpu": _compiled_pallas, "default": xla.draw}
    if name := kernel_of_device():
        platform, kernel = ("tpu", _compiled_pallas) if name == "pallas" else ("cuda", _triton)
        draws[platform] = kernel if probe.passes(name, kernel, logits.dtype, vocab_size) else xla.draw
    return _by_platform(**draws)(logits, params, vocab_size)


def _why_no_triton() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "needs triton"
    from tpu_spec.triton_kernels import jax_call

    return jax_call.why_unavailable()


def check_implementation(implementation: str | None) -> None:
    """Raises a `ValueError` if the name is unknown, or the back end cannot run on this machine."""
    resolve(implementation)
