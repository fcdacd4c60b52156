"""Picks the back end.

Triton and the reference take a whole call. Pallas and XLA take rows of logits: see `DrawParams`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from tpu_spec.backends import probe, reference, triton
from tpu_spec.call import Call, Options
from tpu_spec.metadata.draw_params import DrawParams
from tpu_spec.pallas_kernels import draw as pallas
from tpu_spec.sampling import xla

Draw = Callable[[jax.Array, DrawParams, int], jax.Array]
# Returns the call's output, and for `keeps_logits` the logits that were drawn from.
WholeCall = Callable[[Call, Options], tuple[Any, jax.Array | None]]

IMPLEMENTATIONS = ("pallas", "triton", "xla", "reference")
WHOLE_CALLS: dict[str | None, WholeCall] = {"triton": triton.run, "reference": reference.run}


def _by_platform(**draws: Draw) -> Draw:
    """Chooses when the program is lowered, so that a CPU machine can compile for a TPU."""

    def draw(logits: jax.Array, params: DrawParams, vocab_size: int) -> jax.Array:
        branches = {name: lambda *args, fn=fn: fn(*args, vocab_size) for name, fn in draws.items()}
        return lax.platform_dependent(logits, params, **branches)

    return draw


_compiled_pallas = functools.partial(pallas.draw, interpret=False)
_DRAWS: dict[str, Draw] = {
    "pallas": _by_platform(tpu=_compiled_pallas, default=functools.partial(pallas.draw, interpret=True)),
    "xla": xla.draw,
}


def resolve(implementation: str | None) -> Draw:
    """Returns the draw of "pallas" or "xla", or for None the faster one that passes its probe."""
    return _fastest if implementation is None else _DRAWS[implementation]


def whole_call(implementation: str | None, dtype: np.dtype, vocab_size: int) -> WholeCall | None:
    """Returns the back end, if it takes whole calls. For None that is Triton, on a CUDA device."""
    check_implementation(implementation)
    if implementation is None and kernel_of_device() == "triton":
        return triton.run if probe.call_passes("triton", triton.run, dtype, vocab_size) else None
    return WHOLE_CALLS.get(implementation)


def kernel_of_device() -> str | None:
    """Returns the name of the kernel that runs on JAX's default device, if it has one."""
    platform = jax.default_backend()
    if platform == "gpu" and triton.why_unavailable() is None:
        return "triton"
    return "pallas" if platform == "tpu" else None


def check_implementation(implementation: str | None) -> None:
    """Raises a `ValueError` if the name is unknown, or the back end cannot run on this machine."""
    if implementation is not None and implementation not in IMPLEMENTATIONS:
        raise ValueError(f"{implementation=} must be None or one of {', '.join(IMPLEMENTATIONS)}.")
    if implementation == "triton" and (reason := triton.why_unavailable()):
        raise ValueError(f"implementation='triton' {reason}. Install tpu-spec[cuda] on a GPU, or use 'xla'.")


def _fastest(logits: jax.Array, params: DrawParams, vocab_size: int) -> jax.Array:
    # A machine that only compiles for a TPU cannot try the kernel, and takes it as it is.
    is_sound = kernel_of_device() != "pallas" or probe.draw_passes(
        "pallas", _compiled_pallas, logits.dtype, vocab_size
    )
    on_tpu = _compiled_pallas if is_sound else xla.draw
    return _by_platform(tpu=on_tpu, default=xla.draw)(logits, params, vocab_size)
