"""Loads an EAGLE-3 head as `train-draft` stores it: with its block under `layers.0`, and no LM head."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from tpu_inference.models.jax.llama_eagle3 import EagleLlama3ForCausalLM, EagleLlama3WeightLoader
from tpu_inference.runner.tpu_runner import TPUModelRunner
from tpu_inference.utils import to_jax_dtype
from vllm.transformers_utils.configs.speculators.base import SpeculatorsConfig

from tpu_spec.integrations.vllm.hooks import around


def install() -> None:
    around(SpeculatorsConfig, "extract_transformers_pre_trained_config", _with_activation)
    around(EagleLlama3WeightLoader, "load_weights", _load_weights)
    around(TPUModelRunner, "load_model", _share_lm_head)


def _with_activation(extract: Callable[..., dict[str, Any]], stored: dict[str, Any]) -> dict[str, Any]:
    """vLLM gives a block in the `speculators` format none of its family's defaults."""
    return {"hidden_act": "silu"} | extract(stored)


def _load_weights(load: Callable[..., None], loader: Any, head: Any, paths: dict[str, str]) -> None:
    """tpu-inference's JAX head knows its block only as `midlayer`, and cannot be built without an LM head."""
    load(loader, head, paths | {name.replace("midlayer.", "layers.*."): path for name, path in paths.items()})
    kernel = head.lm_head.kernel
    head.has_own_lm_head = not isinstance(
        kernel.get_value(), jax.ShapeDtypeStruct
    )  # as vLLM's torch head has
    if not head.has_own_lm_head:
        by_vocabulary = NamedSharding(loader.mesh, PartitionSpec(None, "model"))
        dtype = to_jax_dtype(loader.vllm_config.model_config.dtype)
        kernel.set_value(jnp.zeros(kernel.shape, dtype, device=by_vocabulary))


def _share_lm_head(load_model: Callable[..., None], runner: Any) -> None:
    """tpu-inference shares the target's embedding with a head that has none, but not its LM head."""
    load_model(runner)
    if runner.drafter is None or runner.speculative_config.method != "eagle3":
        return
    drafter, state = runner.drafter, runner.drafter.state
    if isinstance(drafter.model, EagleLlama3ForCausalLM):
        if not drafter.model.has_own_lm_head:
            kernel, offsets = state["lm_head"]["kernel"], state["draft_id_to_target_id"].get_value()
            kernel.set_value(_like(kernel.get_value(), _target_columns(runner, offsets)))
            drafter.state_leaves = tuple(jax.tree.leaves(state))
    elif not drafter.model.model.vllm_model.has_own_lm_head:
        weight, offsets = state["vllm_model.lm_head.weight"], state["vllm_model.draft_id_to_target_id"]
        rows = _target_columns(runner, offsets).T
        state["vllm_model.lm_head.weight"] = _like(
            weight, jnp.pad(rows, ((0, len(weight) - len(rows)), (0, 0)))
        )


def _target_columns(runner: Any, offsets: jax.Array) -> jax.Array:  # i32[draft V] -> [H, draft V]
    """The logits of the unit vectors are the target's LM head, however it is named, tied or quantised."""
    width, dtype = runner.model_config.get_hidden_size(), to_jax_dtype(runner.model_config.dtype)
    with jax.set_mesh(runner.mesh):
        logits = runner.compute_logits_fn(runner.state_leaves, jnp.eye(width, dtype=dtype), None)
        return logits[:, offsets + np.arange(len(offsets))]


def _like(old: jax.Array, new: jax.Array) -> jax.Array:
    return jax.device_put(new.astype(old.dtype), old.sharding)
