"""Tunix's Llama, Qwen2 and dense Qwen3 as weights of this package's Llama, which has paged attention."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx
from tunix.models.llama3.model import Llama3
from tunix.models.qwen2.model import Qwen2
from tunix.models.qwen3.model import Qwen3

from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.rope import Rope
from tpu_spec.models.weights import ArrayReader, LlamaWeights, WeightReader, read_llama

# Each parameter's path, with its name in a checkpoint.
_NAMES = {
    r"embedder\.input_embedding": "model.embed_tokens.weight",
    r"layers\.(\d+)\.attn\.([qkvo]_proj|[qk]_norm)\.w": r"model.layers.\1.self_attn.\2.weight",
    r"layers\.(\d+)\.attn\.([qkv])_bias": r"model.layers.\1.self_attn.\2_proj.bias",
    r"(layers\.\d+\.mlp\.(gate|up|down)_proj)\.kernel": r"model.\1.weight",
    r"(layers\.\d+\.(input|post_attention)_layernorm)\.w": r"model.\1.weight",
    r"final_norm\.w": "model.norm.weight",
    r"lm_head\.w": "lm_head.weight",
}
_LORA = re.compile(r"(?<=\.w)_lora_[ab]$|(?<=\.kernel)_lora_[ab]$")
_SIZES = ("num_layers", "vocab_size", "embed_dim", "hidden_dim", "num_heads", "num_kv_heads")


def can_run(module: Any) -> bool:
    """A subclass, experts or quantization change the mathematics."""
    return (
        _family(module) in (Llama3, Qwen2, Qwen3)
        and _lora_scale(type(module)) is not None
        and all(_checkpoint_name(_LORA.sub("", path)) for path in _by_path(nnx.state(module)))
    )


def config_of(module: Any, context_length: int) -> LlamaConfig:
    theirs = module.config
    return LlamaConfig(
        vocab_size=theirs.vocab_size,
        hidden_size=theirs.embed_dim,
        intermediate_size=theirs.hidden_dim,
        num_heads=theirs.num_heads,
        num_kv_heads=theirs.num_kv_heads,
        head_dim=theirs.head_dim,
        norm_eps=theirs.norm_eps,
        rope=Rope(_rope_frequencies(module), 1.0, context_length),
        windows=(None,) * theirs.num_layers,
        has_qkv_bias=isinstance(module, Qwen2),
        has_output_bias=False,
        has_mlp_bias=False,
        has_qk_norm=isinstance(module, Qwen3),
        ties_embeddings=not hasattr(module, "lm_head"),
        num_mtp_layers=0,
    )


def read_weights(like: WeightReader, state: Any, *, module: type, config: LlamaConfig) -> LlamaWeights:
    """Runs under `jax.jit`. LoRA is added to its weight in float32."""
    arrays, tensors = _by_path(state), {}
    for path, array in arrays.items():
        if not (name := _checkpoint_name(path)):
            continue
        if f"{path}_lora_a" in arrays:
            down, up = (arrays[f"{path}_lora_{part}"].astype(jnp.float32) for part in "ab")
            change = jnp.tensordot(down, up, 1, precision="highest").reshape(array.shape)
            array = array + _lora_scale(module) * change
        if "o_proj" in name:
            array = array.reshape(-1, array.shape[-1]).T
        elif array.ndim > 1 and "embed_tokens" not in name:
            array = array.reshape(len(array), -1).T
        tensors[name] = array
    return read_llama(ArrayReader(**vars(like), arrays=tensors), config)


def _family(module: Any) -> Any:
    """Qwix gives a model a subclass of its own."""
    return getattr(module, "_unquantized_type", type(module))


def _lora_scale(kind: type) -> Any:
    """Returns alpha / rank, or None unless all that Qwix adds to the model is LoRA of one scale."""
    if (provider := getattr(kind, "_qwix_provider", None)) is None:
        return None if hasattr(kind, "_unquantized_type") else 0.0
    if type(provider) is not qwix.LoraProvider or any(x.weight_qtype or x.act_qtype for x in provider._rules):
        return None
    scales = {rule.alpha / rule.rank for rule in provider._rules if isinstance(rule, qwix.LoraRule)}
    return scales.pop() if len(scales) == 1 else None


def _by_path(state: Any) -> Mapping[str, jax.Array]:
    leaves = jax.tree.leaves_with_path(nnx.to_pure_dict(state))
    return {jax.tree_util.keystr(path, simple=True, separator="."): array for path, array in leaves}


def _checkpoint_name(path: str) -> str | None:
    matches = ((re.fullmatch(pattern, path), name) for pattern, name in _NAMES.items())
    return next((match.expand(name) for match, name in matches if match), None)


def _rope_frequencies(module: Any) -> tuple[float, ...]:
    """Measures how far the model turns a key at position 1, in a twin with one head.

    The config cannot tell: in Tunix 0.1.7, Llama and Qwen3 ignore its `rope_theta`.
    """
    types = {name: jnp.float32 for name in ("dtype", "param_dtype") if hasattr(module.config, name)}
    config = dataclasses.replace(module.config, **dict.fromkeys(_SIZES, 1), **types)

    @jax.jit
    def turned_key(position: jax.Array) -> jax.Array:
        twin, empty = _family(module)(config, rngs=nnx.Rngs(0)), jnp.zeros((1, 1, 1, config.head_dim))
        twin.embedder.input_embedding[...] = jnp.ones((1, 1))
        twin.layers[0].attn.k_proj.w[...] = jnp.repeat(jnp.array([[[1.0, 0.0]]]), config.head_dim // 2, 2)
        cache = {"layer_0": {"k": empty, "v": empty, "end_index": jnp.zeros(1, jnp.int32)}}
        _, cache = twin(jnp.zeros_like(position), position, cache, jnp.ones((1, 1, 1), bool))
        return cache["layer_0"]["k"]

    cosines, sines = np.asarray(turned_key(np.ones((1, 1), np.int32)), np.float64).reshape(2, -1)
    return tuple(np.arctan2(sines, cosines).tolist())
