"""Copies a batch to the device, leaving out every array that is there already."""

import collections
import threading
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from tpu_spec.metadata import tensors
from tpu_spec.metadata.layout import Tables
from tpu_spec.metadata.packing import HostBatch

_MAX_ENTRIES = 256
_MAX_BYTES = 512 << 20


class _Entry(NamedTuple):
    array: Any
    version: int  # when it was stored
    contents: bytes | None  # None for all zeros


_lock = threading.Lock()
_entries: collections.OrderedDict[Hashable, _Entry] = collections.OrderedDict()  # least recently used first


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
    place = (device or jax.default_device.value, device is None)
    contents = {name: host[name].tobytes() if name in host else None for name in shapes}
    # A table changes with every token of history, so only its latest contents are worth keeping.
    keys = {
        name: (name, shape.shape, place, "latest" if name in short_lived else contents[name])
        for name, shape in shapes.items()
    }
    with _lock:
        missing = {
            name: host[name] if name in host else np.zeros(shapes[name].shape, shapes[name].dtype)
            for name, key in keys.items()
            if not _holds(_entries.get(key), contents[name])
        }
        if missing:
            for name, array in put(missing, device).items():
                _entries[keys[name]] = _Entry(array, _version(array), contents[name])
        arrays = {name: _entries[key].array for name, key in keys.items()}
        for key in keys.values():
            _entries.move_to_end(key)
        if missing:
            _evict(keep=len(keys))
    return arrays


def _holds(entry: _Entry | None, contents: bytes | None) -> bool:
    return entry is not None and entry.version == _version(entry.array) and entry.contents == contents


def put(arrays: dict[str, np.ndarray], device: Any) -> dict[str, Any]:
    """Copies arrays to the device without keeping them."""
    if tensors.is_torch_device(device):
        return {name: tensors.from_numpy(array, device) for name, array in arrays.items()}
    with jax.ensure_compile_time_eval():  # never cache a tracer
        if isinstance(device, jax.sharding.Sharding) and not device.is_fully_addressable:
            # `device_put` would first make the hosts compare their arrays.
            return {
                name: jax.make_array_from_callback(x.shape, device, x.__getitem__)
                for name, x in arrays.items()
            }
        return jax.device_put(arrays, device)


def _version(array: Any) -> int:
    """Changes when a JAX array is donated, or a tensor is written to."""
    return array._version if tensors.is_tensor(array) else array.is_deleted()


def _evict(keep: int) -> None:
    size = sum(entry.array.nbytes for entry in _entries.values())
    while len(_entries) > keep and (len(_entries) > _MAX_ENTRIES or size > _MAX_BYTES):
        size -= _entries.popitem(last=False)[1].array.nbytes
