"""Copies a batch to the device, leaving out every array that is there already."""

import collections
import threading
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from tpu_spec.metadata.layout import Tables
from tpu_spec.metadata.packing import HostBatch

_MAX_ENTRIES = 256
_MAX_BYTES = 512 << 20

_lock = threading.Lock()
# Least recently used first. A key ends with the array's bytes, or with None for all zeros.
_arrays: collections.OrderedDict[Hashable, jax.Array] = collections.OrderedDict()
# A table changes with every token of history, so only its latest contents are worth keeping.
_latest_key: dict[Hashable, Hashable] = {}


def upload(batch: HostBatch, device: jax.Device | None) -> tuple[jax.Array, Tables]:
    """Returns the batch's settings and tables on `device`, by at most one `device_put`."""
    host = {"packed": batch.packed, **batch.tables}
    shapes: dict[str, Any] = {"packed": batch.packed, **batch.shapes}
    place = device or jax.default_device.value
    slots = {name: (name, shape.shape, place, device is None) for name, shape in shapes.items()}
    keys = {name: (slot, host[name].tobytes() if name in host else None) for name, slot in slots.items()}
    with _lock:
        missing = {
            name: host[name] if name in host else np.zeros(shapes[name].shape, shapes[name].dtype)
            for name, key in keys.items()
            if key not in _arrays or _arrays[key].is_deleted()
        }
        if missing:
            with jax.ensure_compile_time_eval():  # never cache a tracer
                copies = jax.device_put(missing, device)
            _arrays.update({keys[name]: array for name, array in copies.items()})
        arrays = {name: _arrays[key] for name, key in keys.items()}
        for key in keys.values():
            _arrays.move_to_end(key)
        for name in batch.tables.keys() & missing.keys():
            if (stale := _latest_key.get(slots[name])) != keys[name]:
                _arrays.pop(stale, None)
            _latest_key[slots[name]] = keys[name]
        if missing:
            _evict(keep=len(keys))
    return arrays.pop("packed"), Tables(**arrays)


def _evict(keep: int) -> None:
    size = sum(array.nbytes for array in _arrays.values())
    while len(_arrays) > keep and (len(_arrays) > _MAX_ENTRIES or size > _MAX_BYTES):
        size -= _arrays.popitem(last=False)[1].nbytes
