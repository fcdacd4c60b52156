"""Lowers a function for a v5e, as far as JAX goes without the TPU compiler."""

import inspect
from unittest import mock

import jax
from jax.experimental.pallas import tpu as pltpu


def lowered_for_tpu(function, *arguments, **keywords):
    v5e = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion.TPU_V5E, 1)
    chips = inspect.getmodule(pltpu.TpuInfo).registry
    with mock.patch.dict(chips, {jax.devices()[0].device_kind: lambda: v5e}):
        return jax.jit(function).trace(*arguments, **keywords).lower(lowering_platforms=("tpu",)).as_text()
