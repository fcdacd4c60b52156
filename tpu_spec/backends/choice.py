"""Chooses the back end. Nothing else does."""

import dataclasses
import warnings

import jax

from tpu_spec.backends import pallas, probe, reference, triton, xla
from tpu_spec.backends.interface import Backend
from tpu_spec.backends.placement import Placement
from tpu_spec.call import Call, Options
from tpu_spec.metadata.params import SamplingParams

IMPLEMENTATIONS = ("pallas", "triton", "xla", "reference")
# `stop` needs text, and the other two need the model.
_NOT_THE_SAMPLERS = frozenset({"stop", "n", "prompt_logprobs"})


def choose(
    implementation: str | None, call: Call, options: Options, placement: Placement | None
) -> dict[str, Backend]:
    """Returns a back end for each platform, as `lax.platform_dependent` takes them.

    The platform is settled when the program is lowered, so that a machine with no TPU can compile for one.
    """
    check_implementation(implementation)
    if implementation is None:
        platform, kernel = (
            ("cuda", triton.BACKEND) if kernel_of_device() == "triton" else ("tpu", pallas.backend(False))
        )
        is_usable = jax.default_backend() != "gpu" or platform == "cuda"
        is_usable = is_usable and _why_not(kernel, call, options, placement) is None
        # A machine that only compiles for a TPU cannot try the kernel, and takes it as it is.
        if is_usable and kernel_of_device():
            is_usable = probe.passes(kernel, call.logits.dtype, options.vocab_size)
        chosen = {platform: kernel} if is_usable else {}
        chosen["default"] = xla.BACKEND
    elif implementation == "pallas":
        chosen = {"tpu": pallas.backend(False), "default": pallas.backend(True)}
        if reason := chosen["tpu"].why_not(call, options):
            warnings.warn(
                f"'xla' draws in place of 'pallas', because {reason}.", RuntimeWarning, stacklevel=2
            )
            chosen = {"default": xla.BACKEND}
    else:
        chosen = {"default": {"triton": triton, "xla": xla, "reference": reference}[implementation].BACKEND}
    if reason := _why_not(chosen["default"], call, options, placement, is_named=True):
        raise ValueError(f"implementation={chosen['default'].name!r} {reason}.")
    return chosen


def _why_not(
    backend: Backend, call: Call, options: Options, placement: Placement | None, is_named: bool = False
) -> str | None:
    parameters = {field.name for field in dataclasses.fields(SamplingParams)} - _NOT_THE_SAMPLERS
    if missing := sorted(parameters - backend.parameters):
        return f"does not implement {', '.join(missing)}"
    if placement and backend.stages is None:
        if placement.vocab_axes:
            return "needs whole rows. With a vocab_axis, use None, 'pallas' or 'xla'"
        if placement.batch_axes and call.cu_num_logits is not None and not is_named:
            return "would gather flat logits"
    return backend.why_not(call, options)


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
