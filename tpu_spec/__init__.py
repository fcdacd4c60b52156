"""Exact sampling and speculative decoding at fixed shapes."""

import importlib
from typing import TYPE_CHECKING, Any

from tpu_spec.integrations.torch_calls import accepting_tensors as _accepting_tensors
from tpu_spec.metadata import ragged as _ragged
from tpu_spec.metadata.draw_params import Status
from tpu_spec.metadata.layout import Capacities
from tpu_spec.metadata.packing import DEFAULT_SAMPLING_PARAMS
from tpu_spec.metadata.params import SamplingParams
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata
from tpu_spec.sampling import sample as _sample
from tpu_spec.verification import verify as _verify

if TYPE_CHECKING:
    from tpu_spec.proposers import EagleSpeculator
    from tpu_spec.runtime.compile_counter import recompile_guard
    from tpu_spec.runtime.engine import Engine

__all__ = [
    "DEFAULT_SAMPLING_PARAMS",
    "Capacities",
    "EagleSpeculator",
    "Engine",
    "SamplingParams",
    "Status",
    "TPUSupportedSamplingMetadata",
    "gather_drafts",
    "processed_logits",
    "recompile_guard",
    "sample",
    "verify",
]

gather_drafts = _accepting_tensors(_ragged.gather_drafts)
processed_logits = _accepting_tensors(_sample.processed_logits)
sample = _accepting_tensors(_sample.sample)
verify = _accepting_tensors(_verify.verify)

# Loaded on first use, so that the sampler alone brings no model code.
_LAZY = {
    "EagleSpeculator": "tpu_spec.proposers",
    "Engine": "tpu_spec.runtime.engine",
    "recompile_guard": "tpu_spec.runtime.compile_counter",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
