"""Copies arrays to a device, leaving out every one that is there already."""

import collections
import threading
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from tpu_spec.metadata.layout import Tables
from tpu_spec.metadata.packing import HostBatch

_MAX_ENTRIES = 256
_MAX_BYTES = 512 << 20


class _Entry(NamedTuple):
    array: Any
    version: int  # when it was stored
    contents: bytes | None  # None for all zeros
    num_bytes: int


class DeviceCache:
    """`put` copies a dict of arrays to a device. `version_of` changes when a copy is donated or written."""

    def __init__(self, put: Callable[..., dict[str, Any]], version_of: Callable[[Any], int]) -> None:
        self._put, self._version_of, self._lock = put, version_of, threading.Lock()
        self._entries = collections.OrderedDict[Hashable, _Entry]()  # least recently used first

    def batch(self, batch: HostBatch, device: Any) -> tuple[Any, Tables]:
        """Returns the batch's settings and tables on the device, by at most one `put`."""
        host = {"packed": batch.packed, **batch.tables}
        arrays = self._copies(host, {**batch.shapes, **host}, device, short_lived=batch.tables.keys())
        return arrays.pop("packed"), Tables(**arrays)

    def array(self, name: str, array: np.ndarray, device: Any) -> Any:
        """Returns a small array on the device. `name` keeps apart equal arrays with different uses."""
        return self._copies({name: array}, {name: array}, device, short_lived=())[name]

    def _copies(
        self, host: dict[str, Any], shapes: Mapping[str, Any], device: Any, short_lived: Collection[str]
    ) -> dict[str, Any]:
        """Returns an array for each of `shapes`. Those that are not in `host` are zeros."""
        entries, place = self._entries, (device or jax.default_device.value, device is None)
        contents = {name: host[name].tobytes() if name in host else None for name in shapes}
        # A table changes with every token of history, so only its latest contents are worth keeping.
        keys = {
            name: (name, shape.shape, place, "latest" if name in short_lived else contents[name])
            for name, shape in shapes.items()
        }
        with self._lock:
            missing = {
                name: host[name] if name in host else np.zeros(shapes[name].shape, shapes[name].dtype)
                for name, key in keys.items()
                if not self._holds(entries.get(key), contents[name])
            }
            if missing:
                for name, array in self._put(missing, device).items():
                    entries[keys[name]] = _Entry(
                        array, self._version_of(array), contents[name], missing[name].nbytes
                    )
            arrays = {name: entries[key].array for name, key in keys.items()}
            for key in keys.values():
                entries.move_to_end(key)
            if missing:
                self._evict(keep=len(keys))
        return arrays

    def _holds(self, entry: _Entry | None, contents: bytes | None) -> bool:
        return bool(entry and entry.version == self._version_of(entry.array) and entry.contents == contents)

    def _evict(self, keep: int) -> None:
        size = sum(entry.num_bytes for entry in self._entries.values())
        while len(self._entries) > keep and (len(self._entries) > _MAX_ENTRIES or size > _MAX_BYTES):
            size -= self._entries.popitem(last=False)[1].num_bytes
