"""Chooses the back end. Nothing else does."""

import jax

from tpu_spec.core.call import Call, Options
from tpu_spec.metadata.params import ENGINE_PARAMETERS, PARAMETERS
from tpu_spec.sampler.backends import pallas, probe, reference, triton, xla
from tpu_spec.sampler.backends.interface import Backend
from tpu_spec.sampler.backends.placement import Placement

# By platform, as `lax.platform_dependent` takes them. The platform is settled when the program is lowered,
# so that a machine with no TPU can compile for one.
BACKENDS: dict[str, dict[str, Backend]] = {
    "pallas": {"tpu": pallas.COMPILED, "default": pallas.INTERPRETED},
    "triton": {"default": triton.BACKEND},
    "xla": {"default": xla.BACKEND},
    "reference": {"default": reference.BACKEND},
}
IMPLEMENTATIONS = tuple(BACKENDS)


def choose(
    implementation: str | None, call: Call, options: Options, placement: Placement | None
) -> dict[str, Backend]:
    """Returns a back end for each platform. For None that is its kernel, where that is fit, and else XLA."""
    check_implementation("xla" if implementation is None else implementation)
    if implementation is not None:
        return BACKENDS[implementation]
    chosen, runner = dict(BACKENDS["xla"]), probe.other_runtime.get()
    kernel, mesh = "pallas" if runner else kernel_of_device(), placement and placement.mesh

    def is_fit(backend: Backend, kind: probe.Kind, *batch_sizes: int) -> bool:
        # A machine that only compiles for a TPU cannot try the kernel, and takes it as it is.
        return not _missing_parameters(backend) and (
            backend.name != kernel or probe.passes(backend, kind, batch_sizes, mesh, runner)
        )

    # Triton's kernels differ little from one kind of call to the next, and take long to compile.
    plain = probe.Kind(Options(vocab_size=options.vocab_size), call.logits.dtype)
    kind = probe.Kind.of(call, options)
    # A TPU's kernel may be handed the caller's own buffer for up to 8 rows, and gets a copy for more.
    if is_fit(on_tpu := BACKENDS["pallas"]["tpu"], kind, *((8, 16) if kind == plain else (16,))):
        chosen["tpu"] = on_tpu
    if kernel == "triton" and is_fit(on_cuda := BACKENDS["triton"]["default"], plain, 16):
        chosen["cuda"] = on_cuda
    return chosen


def kernel_of_device() -> str | None:
    """Returns the name of the kernel that runs on JAX's default device, if it has one."""
    platform = jax.default_backend()
    if platform == "gpu" and triton.why_unavailable() is None:
        return "triton"
    return "pallas" if platform == "tpu" else None


def check_implementation(implementation: str | None) -> None:
    """Raises a `ValueError` if the name is unknown, or the back end cannot serve on this machine."""
    if implementation is None:
        return
    if implementation not in IMPLEMENTATIONS:
        raise ValueError(f"{implementation=} must be None or one of {', '.join(IMPLEMENTATIONS)}.")
    if implementation == "triton" and (reason := triton.why_unavailable()):
        raise ValueError(f"implementation='triton' {reason}. Install tpu-spec[cuda] on a GPU, or use 'xla'.")
    if missing := _missing_parameters(BACKENDS[implementation]["default"]):
        raise ValueError(f"{implementation=} does not implement {', '.join(sorted(missing))}.")


def _missing_parameters(backend: Backend) -> set[str]:
    """A compiled program cannot refuse one request, so a back end has every parameter or is not used."""
    return PARAMETERS.keys() - ENGINE_PARAMETERS - backend.parameters
