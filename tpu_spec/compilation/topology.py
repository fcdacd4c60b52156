"""Compiles for TPUs that are not there. The real compiler runs, from libtpu; no program does."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental import topologies
from jax.experimental.pallas import tpu

# Without these, libtpu asks Cloud TPU's metadata server what machine it is on, and waits long for an answer.
_NO_TPU_HERE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
}


def describe_chips(topology: str) -> list[Any]:
    """Returns stand-ins for the devices of a slice such as "v6e:2x2". Call it before JAX uses a device."""
    if importlib.util.find_spec("libtpu") is None:
        raise ValueError('Compiling for a TPU needs libtpu. Install it with: pip install "jax[tpu]"')
    for name, value in _NO_TPU_HERE.items():
        os.environ.setdefault(name, value)
    jax.config.update("jax_platforms", "cpu")  # on a TPU VM too, whose chips may be of another kind
    try:
        return list(topologies.get_topology_desc(topology, "tpu").devices)
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"{topology=} could not be set up. Name a slice such as v5e:2x2, v6e:2x4 or v5p:2x2x1, and run no"
            f" other TPU program meanwhile. ({str(error).splitlines()[0]})"
        ) from None


@contextlib.contextmanager
def compiling_for(chip: Any, mesh: jax.sharding.Mesh | None = None) -> Iterator[jax.sharding.Sharding]:
    """Tells kernels which chip they are traced for. Yields the sharding for a program on that chip alone."""
    kind = jax.sharding.AbstractDevice(chip.device_kind, chip.num_cores, "tpu")
    abstract = mesh.abstract_mesh if mesh else jax.sharding.AbstractMesh((), (), abstract_device=kind)
    with jax.sharding.use_abstract_mesh(abstract):
        yield jax.sharding.SingleDeviceSharding(chip)


def hbm_bytes(chip: Any) -> int:
    with compiling_for(chip):
        return tpu.get_tpu_info().hbm_capacity_bytes
