"""Under Ray, EAGLE-3, MTP and DFlash stop the engine: they place their inputs by a spec that has no mesh."""

from collections.abc import Callable
from typing import Any

from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tpu_inference.runner import speculative_decoding_manager
from tpu_inference.spec_decode.jax import dflash, eagle3

from tpu_spec.integrations.vllm.hooks import around


def install() -> None:
    for module in (speculative_decoding_manager, dflash, eagle3):
        around(module, "device_array", _on_the_mesh)


def _on_the_mesh(
    place: Callable[..., Any], mesh: Mesh, *args: Any, sharding: Any = None, **kwargs: Any
) -> Any:
    if isinstance(sharding, PartitionSpec):
        sharding = NamedSharding(mesh, sharding)
    return place(mesh, *args, sharding=sharding, **kwargs)
