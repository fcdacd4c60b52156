"""Exact sampling and speculative decoding at fixed shapes."""

# ruff: noqa: F401

import importlib
import sys
from typing import TYPE_CHECKING, Any

from tpu_spec.metadata import array_libraries as _array_libraries
from tpu_spec.torch import devices as _torch

if TYPE_CHECKING:
    from tpu_spec.compilation.compile_counter import recompile_guard
    from tpu_spec.metadata.draw_params import Status
    from tpu_spec.metadata.layout import Capacities
    from tpu_spec.metadata.packing import DEFAULT_SAMPLING_PARAMS
    from tpu_spec.metadata.params import SamplingParams
    from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata
    from tpu_spec.metadata.thinking import ThinkingTags
    from tpu_spec.proposers import EagleSpeculator
    from tpu_spec.runtime.engine import Engine
    from tpu_spec.torch.public_calls import gather_drafts, processed_logits, sample, verify
    from tpu_spec.torch.scorer import token_logprobs

# Each is loaded on first use. So the sampler brings no model code, and the command line can take over Ctrl-C
# before the wait for JAX.
_MODULES = {
    "DEFAULT_SAMPLING_PARAMS": "metadata.packing",
    "Capacities": "metadata.layout",
    "EagleSpeculator": "proposers",
    "Engine": "runtime.engine",
    "SamplingParams": "metadata.params",
    "Status": "metadata.draw_params",
    "TPUSupportedSamplingMetadata": "metadata.sampling_metadata",
    "ThinkingTags": "metadata.thinking",
    "recompile_guard": "compilation.compile_counter",
    "token_logprobs": "torch.scorer",
} | dict.fromkeys(("gather_drafts", "processed_logits", "sample", "verify"), "torch.public_calls")
__all__ = sorted(_MODULES)


_array_libraries.finders.append(_torch.metadata_library)
_torch.keep_launch_barrier_off()  # before anything imports JAX
if "jax" in sys.modules:
    # From jax 0.11.2, importing Pallas makes every jitted function compile again. So it must not wait.
    importlib.import_module("jax.experimental.pallas.tpu")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
