"""The runner copies some inputs to the device in ways that work on one host only."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tpu_inference.layers.jax.sample import sampling
from tpu_inference.runner import speculative_decoding_manager
from tpu_inference.spec_decode.jax import dflash, eagle3

from tpu_spec.integrations.vllm.hooks import around


def install() -> None:
    for module in (speculative_decoding_manager, dflash, eagle3):
        around(module, "device_array", _on_the_mesh)
    around(sampling, "_build_prompt_target_ids", _next_prompt_tokens)


def _on_the_mesh(
    place: Callable[..., Any], mesh: Mesh, *args: Any, sharding: Any = None, **kwargs: Any
) -> Any:
    """Under Ray, a drafter's bare `PartitionSpec` stops the engine."""
    if isinstance(sharding, PartitionSpec):
        sharding = NamedSharding(mesh, sharding)
    return place(mesh, *args, sharding=sharding, **kwargs)


def _next_prompt_tokens(replaced: Any, num_rows: int, chunks: list[Any], mesh: Mesh) -> jax.Array:  # i32[T]
    """The runner's `jax.device_put` compares the hosts' values, which compiles and makes each step wait."""
    token_ids = np.zeros(num_rows, np.int32)
    for chunk in chunks:
        following = chunk.req_state.prompt_token_ids[
            chunk.start_idx + 1 : chunk.start_idx + 1 + chunk.num_logits
        ]
        token_ids[chunk.req_offset : chunk.req_offset + len(following)] = following
    whole = NamedSharding(mesh, PartitionSpec())
    return jax.make_array_from_callback(token_ids.shape, whole, token_ids.__getitem__)
