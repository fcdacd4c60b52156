"""Decides whether a kernel may be used, by trying it. A kernel that fails costs speed, and never the run."""

import concurrent.futures
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec


def passes(kernel: str, find_fault: Callable[[], str | None], mesh: Mesh | AbstractMesh | None) -> bool:
    """Warns if it does not. All the hosts of `mesh` have to call this, and all get the same answer."""

    def fault_on_any_host() -> str | None:
        fault = fault_of(find_fault)
        return None if _holds_on_every_host(not fault, mesh) else fault or "It failed on another host."

    # A new thread is outside the caller's trace, mesh and transfer guard, which are all thread-local.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        fault = thread.submit(fault_on_any_host).result()
    if fault:
        warnings.warn(
            f"{kernel} failed its trial, so the slower 'xla' serves in its place. Please report this, with"
            f" the output of `tpu-spec check`. {fault}",
            RuntimeWarning,
            stacklevel=3,
        )
    return not fault


def fault_of(find_fault: Callable[[], str | None]) -> str | None:
    try:
        return find_fault()
    except Exception as error:  # the compilers raise many kinds
        return f"It raised {describe(error)}"


def describe(error: Exception) -> str:
    """Returns one line. A compiler's error may hold the whole program."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _holds_on_every_host(holds: bool, mesh: Mesh | AbstractMesh | None) -> bool:
    """Hosts that chose differently would compile different programs, and hang in their collectives."""
    if mesh is None or jax.process_count() == 1:
        return holds
    if isinstance(mesh, Mesh):
        devices: Any = mesh.devices.ravel()
    else:  # it does not name its devices
        devices = jax.devices() if mesh.size > jax.local_device_count() else []
    if len({device.process_index for device in devices}) < 2:
        return holds
    line = Mesh(np.asarray(devices), ("voters",))
    sharding = NamedSharding(line, PartitionSpec("voters"))
    votes = jax.make_array_from_callback((len(devices),), sharding, lambda _: np.array([holds], np.int32))
    return bool(jax.jit(jnp.min, out_shardings=NamedSharding(line, PartitionSpec()))(votes))
