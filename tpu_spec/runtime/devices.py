"""The chips and hosts that one model is spread over."""

import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh

from tpu_spec.metadata.params import parse_integer
from tpu_spec.models.parallel import AXIS

_given_process_id: int | None = None


def tensor_parallel_mesh(size: int, devices: Sequence[Any] | None = None) -> Mesh | None:
    """Returns a mesh of this host's first devices, or of all hosts' if it has too few. One needs no mesh."""
    size = parse_integer("tensor_parallel_size", size, low=1)
    if size == 1:
        return None
    if devices is None:
        devices = jax.local_devices() if size <= jax.local_device_count() else jax.devices()
        if jax.local_device_count() < size < len(devices):
            raise ValueError(
                f"tensor_parallel_size={size} must be at most this host's {jax.local_device_count()} devices,"
                f" or all {len(devices)} of every host."
            )
    if size > len(devices):
        raise ValueError(f"tensor_parallel_size={size} is more than the number of devices, {len(devices)}.")
    if size == len(devices):  # JAX can order a whole slice along its links
        return jax.make_mesh((size,), (AXIS,), (AxisType.Auto,), devices=devices)
    return Mesh(np.array(devices[:size]), (AXIS,))


def join_hosts(coordinator: str, num_processes: int, process_id: int) -> None:
    global _given_process_id
    # The coordinator listens only on the address that it was given, not on every interface.
    jax.distributed.initialize(
        coordinator,
        num_processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
    )
    _given_process_id = process_id


def is_first_host() -> bool:
    """On a TPU, `jax.process_index()` follows the slice's wiring, not the number that a host is given."""
    return (jax.process_index() if _given_process_id is None else _given_process_id) == 0


def from_first_host(values: np.ndarray) -> np.ndarray:
    """Returns the first host's values, which may have another length. Every host has to call this."""
    if jax.process_count() == 1:
        return values
    length = int(multihost_utils.broadcast_one_to_all(np.int32(len(values)), is_first_host()))
    padded = np.resize(values, length + 1)  # a broadcast of nothing fails
    return np.asarray(multihost_utils.broadcast_one_to_all(padded, is_first_host()))[:length]


def check_same_on_every_host(what: str, text: str) -> None:
    """Hosts that disagree would dispatch different calls, and hang or mix their results."""
    if jax.process_count() > 1:
        digest = np.frombuffer(hashlib.sha256(ascii(text).encode()).digest(), np.int32)
        if (multihost_utils.process_allgather(digest) != digest).any():
            raise ValueError(f"{what} differs between the hosts. Give each of them the same.")
