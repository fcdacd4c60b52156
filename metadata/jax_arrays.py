"""What the metadata's methods do to JAX arrays."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from tpu_spec.metadata import history
from tpu_spec.metadata.device_cache import DeviceCache
from tpu_spec.metadata.history import Arrays
from tpu_spec.metadata.layout import Settings, unpack_settings
from tpu_spec.metadata.packing import HostBatch

_unpack_settings, _finished = jax.jit(unpack_settings), jax.jit(history.finished)
# The columns of each live settings table, by the table's id. An entry goes with its table.
_columns: dict[int, Settings] = {}


def _put(arrays: dict[str, np.ndarray], device: Any) -> dict[str, jax.Array]:
    with jax.ensure_compile_time_eval():  # never cache a tracer
        if isinstance(device, jax.sharding.Sharding) and not device.is_fully_addressable:
            # `device_put` would first make the hosts compare their arrays.
            return {
                name: jax.make_array_from_callback(x.shape, device, x.__getitem__)
                for name, x in arrays.items()
            }
        return jax.device_put(arrays, device)


_cache = DeviceCache(_put, version_of=lambda array: array.is_deleted())


def upload(batch: HostBatch, name: str, device: Any) -> Arrays:
    """Copies a batch by at most one `device_put`. `name` is the caller's for `device`."""
    if not isinstance(device, jax.Device | jax.sharding.Sharding | None):
        raise ValueError(f"{name} must be a JAX device, a torch device or None, not {device!r}.")
    return _cache.batch(batch, device)


def advance(arrays: Arrays, token_ids: Any) -> Arrays:
    return history.advance(arrays, as_integers("token_ids", token_ids), history.append_tokens)


def finished(packed: jax.Array, token_ids: Any) -> jax.Array:
    return _finished(packed, as_integers("token_ids", token_ids))


@jax.jit
def select_rows(is_new: Any, new: Arrays, old: Arrays) -> Arrays:  # bool[B, 1], [1, n] each, [B, n] each
    return jax.tree.map(functools.partial(jnp.where, is_new), new, old)


def overwrite(arrays: Arrays, sources: Arrays) -> NoReturn:
    raise ValueError("copy_ is for metadata on a torch device: JAX arrays cannot be overwritten.")


def column(packed: jax.Array, name: str, on_host: Callable[[], np.ndarray]) -> jax.Array:  # [B]
    if isinstance(packed, jax.core.Tracer):
        return getattr(unpack_settings(packed), name)
    if (key := id(packed)) not in _columns:
        with jax.ensure_compile_time_eval():  # never cache a tracer
            _columns[key] = _unpack_settings(packed)
        weakref.finalize(packed, _columns.pop, key, None)
    return getattr(_columns[key], name)


def to_numpy(array: jax.Array) -> np.ndarray:
    return np.ascontiguousarray(jax.device_get(array))


def as_numpy(name: str, values: Any) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} must have rows of one length.") from None


def as_integers(name: str, values: Any) -> Any:
    """Returns an integer array that `jax.jit` takes as one argument, without compiling anything."""
    if not isinstance(values, jax.Array):
        values = as_numpy(name, values)
        if values.size == 0 or values.dtype.kind in "iu":
            values = values.astype(np.int32)
    if not jnp.issubdtype(values.dtype, jnp.integer):
        raise ValueError(f"{name} must hold integers, not {values.dtype}.")
    return values
