"""Any Tunix model as a `Model`, through its own forward and its dense cache.

Each pass works on a copy of the module. Taps around that copy's layers read the hidden states, so the
model's loop over its layers stays its own.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tunix.models.gemma3 import model as gemma3

from tpu_spec.models import Model, ModelOutput, dense_cache_model

# Flash attention knows no cache, and a ring buffer cannot drop a draft.
_TURNED_OFF = ("use_flash_attention", "use_sliding_window_kv_cache")


def as_model(
    graph: Any, state: Any, mesh: Mesh | None, context_length: int, aux_layers: tuple[int, ...]
) -> Model:
    def forward(state: Any, *inputs: Any) -> tuple[Any, Any]:
        module = _copy(graph, state)
        if not has_taps:
            return module(*inputs)
        hidden: list[jax.Array] = []  # the input of each layer, and of the last norm
        parts, norm = vars(module), module.final_norm
        parts["layers"] = [_tapped(layer, hidden.append) for layer in map(_with_true_window, module.layers)]
        parts["final_norm"] = _tapped(norm, hidden.append)
        _, cache = module(*inputs)
        return ModelOutput(norm(hidden[-1]), tuple(hidden[layer] for layer in aux_layers)), cache

    def logits(state: Any, hidden: jax.Array) -> jax.Array:  # [N, H] -> [N, V]
        """Runs only what follows the last norm: the LM head, with its LoRA and its cap."""
        module = _copy(graph, state)
        vars(module).update(layers=[], final_norm=lambda _: hidden[None])
        return _first_logits(module)[0]

    module = _copy(graph, state)
    has_taps = hasattr(module, "layers") and hasattr(module, "final_norm")
    if aux_layers and not (has_taps and 0 <= min(aux_layers) <= max(aux_layers) <= len(module.layers)):
        raise ValueError(f"The draft reads the layers {aux_layers}, which the model's `layers` do not have.")
    return dense_cache_model(
        state,
        forward,
        functools.partial(_empty_cache, module, mesh),
        logits=logits if has_taps else None,
        vocab_size=jax.eval_shape(lambda state: _first_logits(_copy(graph, state)), state).shape[-1],
        context_length=context_length,
        mesh=mesh,
    )


def head_target(module: Any) -> dict[str, Any]:
    """Returns what `load_proposer` needs for a draft head, if the model names its parts as Tunix's do."""
    arrays = nnx.to_pure_dict(nnx.state(module))
    embedding = arrays.get("embedder", {}).get("input_embedding")
    lm_head = arrays.get("lm_head", {"w": embedding}).get("w")
    if not (isinstance(embedding, jax.Array) and isinstance(lm_head, jax.Array)):  # quantized, for one
        return {}
    return {
        "embedding": embedding,
        "lm_head": None if lm_head is embedding else lm_head,
        "num_target_layers": len(module.layers),
        "dtype": compute_dtype(module),
    }


def compute_dtype(module: Any) -> Any:
    """That of the config, or as in Tunix's own sampler that of the first parameter."""
    return getattr(module.config, "dtype", None) or jax.tree.leaves(nnx.state(module, nnx.Param))[0].dtype


def _copy(graph: Any, state: Any) -> Any:
    module = nnx.merge(graph, state)
    for _, part in nnx.iter_modules(module):
        config: Any = getattr(part, "config", None)
        if changes := {name: False for name in _TURNED_OFF if getattr(config, name, False)}:
            part.config = dataclasses.replace(config, **changes)
    return module


def _tapped(layer: Callable[..., Any], keep: Callable[[jax.Array], None]) -> Callable[..., Any]:
    def run(hidden: jax.Array, *inputs: Any, **options: Any) -> Any:
        keep(hidden)
        return layer(hidden, *inputs, **options)

    return run


def _with_true_window(layer: Any) -> Callable[..., Any]:
    """Gemma 3 slides its window as if every pass of several tokens began at position 0."""
    if not isinstance(layer, gemma3.DecoderLayer) or layer.attn.attn_type is gemma3.AttentionType.GLOBAL:
        return layer
    layer.attn.attn_type = gemma3.AttentionType.GLOBAL

    def run(hidden: jax.Array, positions: jax.Array, cache: Any, mask: jax.Array) -> Any:
        ages = positions[:, :, None] - jnp.arange(mask.shape[-1])
        return layer(hidden, positions, cache, mask & (ages < layer.attn.sliding_window_size))

    return run


def _first_logits(module: Any) -> jax.Array:
    """A pass of two tokens, since Gemma 4 takes one token for a step that has a cache."""
    tokens = jnp.zeros((1, 2), jnp.int32)
    return module(tokens, tokens, None, jnp.ones((1, 2, 2), bool))[0]


def _empty_cache(module: Any, mesh: Mesh | None, batch_size: int, length: int) -> Any:
    """Splits the KV heads along the mesh's axis "tp", as Tunix's models split their weights."""
    config, dtype = module.config, compute_dtype(module)
    if hasattr(module, "init_cache"):
        shapes = jax.eval_shape(lambda: module.init_cache(batch_size, length, dtype))
    else:
        entries = jax.ShapeDtypeStruct((batch_size, length, config.num_kv_heads, config.head_dim), dtype)
        layer = {"k": entries, "v": entries, "end_index": jax.ShapeDtypeStruct((batch_size,), jnp.int32)}
        shapes = {f"layer_{index}": layer for index in range(config.num_layers)}

    def zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
        is_split = mesh and "tp" in mesh.shape and like.ndim == 4 and like.shape[2] % mesh.shape["tp"] == 0
        by_head = NamedSharding(mesh, PartitionSpec(None, None, "tp")) if mesh and is_split else None
        return jnp.zeros(like.shape, like.dtype, device=by_head)

    return jax.tree.map(zeros, shapes)
