"""A plug-in that gives vLLM on TPU this sampler and verifier. `TPU_SPEC_VLLM=1` turns it on."""

import importlib.metadata
import os

SWITCH = "TPU_SPEC_VLLM"
# The plug-in replaces internals, which any release may change.
SUPPORTED_VERSIONS = ("0.32.0",)


def register() -> None:
    """vLLM calls this in each of its processes, perhaps more than once.

    Raises:
        RuntimeError: if the plug-in is on, and tpu-inference is missing or of an unknown version.
    """
    switch = os.environ.get(SWITCH, "")
    if switch.lower() in ("", "0", "false"):
        return
    if switch.lower() not in ("1", "true"):
        raise RuntimeError(f"{SWITCH} must be 1 or 0, not {switch!r}.")
    try:
        version = importlib.metadata.version("tpu-inference")
    except importlib.metadata.PackageNotFoundError:
        version = "none"
    if version not in SUPPORTED_VERSIONS:
        raise RuntimeError(
            f"tpu-spec's vLLM plug-in needs tpu-inference {' or '.join(SUPPORTED_VERSIONS)}, and finds "
            f"{version}. Install that version, or unset {SWITCH}."
        )
    from tpu_spec.integrations.vllm import patches

    patches.apply()
