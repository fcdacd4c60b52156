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
    from tpu_spec.proposers import EagleSpeculator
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
    "sample",
    "verify",
]

# Loaded on first use, so that the sampler alone brings no model code.
_LAZY = {"EagleSpeculator": "tpu_spec.proposers", "Engine": "tpu_spec.runtime.engine"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
