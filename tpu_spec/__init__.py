"""Exact sampling and speculative decoding at fixed shapes."""

import importlib
from typing import TYPE_CHECKING, Any

from tpu_spec.metadata.draw_params import Status
from tpu_spec.metadata.layout import Capacities
from tpu_spec.metadata.packing import DEFAULT_SAMPLING_PARAMS
from tpu_spec.metadata.params import SamplingParams
from tpu_spec.metadata.ragged import gather_drafts
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata
from tpu_spec.sampling.sample import processed_logits, sample
from tpu_spec.verification.verify import verify

if TYPE_CHECKING:
    from tpu_spec.runtime.engine import Engine

__all__ = [
    "DEFAULT_SAMPLING_PARAMS",
    "Capacities",
    "Engine",
    "SamplingParams",
    "Status",
    "TPUSupportedSamplingMetadata",
    "gather_drafts",
    "processed_logits",
    "sample",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name == "Engine":  # loaded on first use, so that the sampler alone brings no model code
        return importlib.import_module("tpu_spec.runtime.engine").Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
