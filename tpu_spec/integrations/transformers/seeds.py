"""Seeds from torch's generator, so that `torch.manual_seed` repeats a run as it does for `generate`."""

import dataclasses

import torch

from tpu_spec.metadata.params import SamplingParams


def with_seed(params: SamplingParams) -> SamplingParams:
    if params.seed is not None or params.temperature == 0:
        return params
    return dataclasses.replace(params, seed=int(torch.randint(2**63 - 1, (), device="cpu")))
