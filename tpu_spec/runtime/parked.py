"""Weights that have left the devices while the engine sleeps."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Parked:
    """Stands for an array. It has its place on the devices, and its values unless they were discarded."""

    shape: tuple[int, ...]
    dtype: Any
    sharding: jax.sharding.Sharding
    parts: Mapping[Any, np.ndarray] | None  # by device, for this host's
    # Of a discarded array that joins several of a checkpoint's tensors, those that updates have given since.
    tensors: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)


Weight = jax.Array | Parked


def parked(array: Weight, *, keeps_values: bool) -> Parked:
    if isinstance(array, Parked):
        return array if keeps_values else dataclasses.replace(array, parts=None, tensors={})
    return Parked(array.shape, array.dtype, array.sharding, parts_of(array) if keeps_values else None)


def is_discarded(array: Weight) -> bool:
    return isinstance(array, Parked) and array.parts is None


def parts_of(array: Weight) -> Mapping[Any, np.ndarray]:
    """Returns what each of this host's devices holds. Those that hold the same part share one copy."""
    if isinstance(array, Parked):
        assert array.parts is not None
        return array.parts
    shards = array.addressable_shards
    distinct = {str(shard.index): shard for shard in shards}
    copies = {index: np.array(shard.data) for index, shard in distinct.items()}
    return {shard.device: copies[str(shard.index)] for shard in shards}


def on_devices(array: Weight) -> jax.Array:
    if not isinstance(array, Parked):
        return array
    parts = [jax.device_put(part, device) for device, part in parts_of(array).items()]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, parts)
