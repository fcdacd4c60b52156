"""A plug-in that gives vLLM on TPU this sampler and verifier. `TPU_SPEC_VLLM=1` turns it on."""

import importlib.metadata
import os
import warnings

SWITCH = "TPU_SPEC_VLLM"
# The plug-in replaces internals, which any release may change.
SUPPORTED_VERSIONS = ("0.31.0", "0.32.0")


def register() -> None:
    """vLLM calls this in each of its processes, perhaps more than once.

    Raises:
        RuntimeError: if the plug-in is on, and tpu-inference is missing or of an untested version.
    """
    switch = os.environ.get(SWITCH, "")
    if switch.lower() in ("", "0", "false"):
        return
    if switch.lower() not in ("1", "true", "force"):
        raise RuntimeError(f"{SWITCH} must be 1 or 0, or force, not {switch!r}.")
    _check_version(is_forced=switch.lower() == "force")
    from tpu_spec.integrations.vllm import patches

    patches.apply()


def _check_version(is_forced: bool) -> None:
    needs = f"tpu-spec's vLLM plug-in needs tpu-inference {' or '.join(SUPPORTED_VERSIONS)}"
    try:
        version = importlib.metadata.version("tpu-inference")
    except importlib.metadata.PackageNotFoundError:
        raise RuntimeError(f"{needs}, and finds none. Install vllm-tpu, or unset {SWITCH}.") from None
    if version in SUPPORTED_VERSIONS:
        return
    if not is_forced:
        raise RuntimeError(
            f"{needs}, and finds {version}. Install one of those, or set {SWITCH}=force to try this one."
        )
    warnings.warn(
        f"{needs}. It is forced onto {version}, where it is untested and may give wrong tokens.", stacklevel=3
    )
