"""Copies a batch to the device, leaving out every array that is there already."""

import collections
import threading
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import jax
import numpy as np

from tpu_spec.metadata import tensors
from tpu_spec.metadata.layout import Tables
from tpu_spec.metadata.packing import HostBatch

_MAX_ENTRIES = 256
_MAX_BYTES = 512 << 20

_lock = threading.Lock()
# Least recently used first. A key ends with the array's bytes, or with None for all zeros.
# A value is the array and its version when it was stored.
_arrays: collections.OrderedDict[Hashable, tuple[Any, int]] = collections.OrderedDict()
# A table changes with every token of history, so only its latest contents are worth keeping.
_latest_key: dict[Hashable, Hashable] = {}


def upload(batch: HostBatch, device: Any) -> tuple[Any, Tables]:
    """Returns the batch's settings and tables on a JAX or torch device, by at most one `device_put`."""
    host = {"packed": batch.packed, **batch.tables}
    if tensors.is_torch_device(device) and device.type not in tensors.SHARING_DEVICE_TYPES:
        arrays = {name: tensors.from_numpy(array, device) for name, array in host.items()}
        arrays |= {
            name: tensors.zeros(shape, device) for name, shape in batch.shapes.items() if name not in host
        }
    else:
        arrays = _shared(host, {**batch.shapes, **host}, device, short_lived=batch.tables.keys())
    return arrays.pop("packed"), Tables(**arrays)


def shared_copy(name: str, array: np.ndarray, device: Any) -> Any:
    """Returns a small array on the device. `name` keeps apart equal arrays with different uses."""
    return _shared({name: array}, {name: array}, device)[name]


def _shared(
    host: Mapping[str, np.ndarray], shapes: Mapping[str, Any], device: Any, short_lived: Collection[str] = ()
) -> dict[str, Any]:
    """Returns an array for each of `shapes`. Those that are not in `host` are zeros."""
    place = device or jax.default_device.value
    slots = {name: (name, shape.shape, place, device is None) for name, shape in shapes.items()}
    keys = {name: (slot, host[name].tobytes() if name in host else None) for name, slot in slots.items()}
    with _lock:
        missing = {
            name: host[name] if name in host else np.zeros(shapes[name].shape, shapes[name].dtype)
            for name, key in keys.items()
            if key not in _arrays or _version(_arrays[key][0]) != _arrays[key][1]
        }
        if missing:
            _arrays.update(
                {keys[name]: (copy, _version(copy)) for name, copy in _put(missing, device).items()}
            )
        arrays = {name: _arrays[key][0] for name, key in keys.items()}
        for key in keys.values():
            _arrays.move_to_end(key)
        for name in missing.keys() & short_lived:
            if (stale := _latest_key.get(slots[name])) != keys[name]:
                _arrays.pop(stale, None)
            _latest_key[slots[name]] = keys[name]
        if missing:
            _evict(keep=len(keys))
    return arrays


def _put(arrays: dict[str, np.ndarray], device: Any) -> dict[str, Any]:
    if tensors.is_torch_device(device):
        return {name: tensors.from_numpy(array, device) for name, array in arrays.items()}
    with jax.ensure_compile_time_eval():  # never cache a tracer
        return jax.device_put(arrays, device)


def _version(array: Any) -> int:
    """Changes when a JAX array is donated, or a tensor is written to."""
    return array._version if tensors.is_tensor(array) else array.is_deleted()


def _evict(keep: int) -> None:
    size = sum(array.nbytes for array, _ in _arrays.values())
    while len(_arrays) > keep and (len(_arrays) > _MAX_ENTRIES or size > _MAX_BYTES):
        size -= _arrays.popitem(last=False)[1][0].nbytes
