"""An untrained EAGLE-3 head for a target."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.layers import Block, Linear
from tpu_spec.models.weights import LlamaWeights
from tpu_spec.proposers.eagle.config import default_aux_layers
from tpu_spec.proposers.eagle.model import HeadConfig, HeadWeights


def head_config_for(target: LlamaConfig) -> HeadConfig:
    """One plain Llama block of the target's sizes."""
    num_layers = len(target.windows)
    no_extras = dict.fromkeys(("has_qkv_bias", "has_output_bias", "has_mlp_bias", "has_qk_norm"), False)
    return HeadConfig(
        method="eagle3",
        block=dataclasses.replace(target, windows=(None,), **no_extras),  # type: ignore[arg-type]
        aux_layers=default_aux_layers(num_layers) if num_layers >= 7 else (0, num_layers // 2, num_layers),
    )


def initial_weights(config: HeadConfig, target: LlamaWeights, key: jax.Array) -> Any:
    shape, keys = config.block, iter(jax.random.split(key, 6))
    width, inner, group = shape.hidden_size, shape.intermediate_size, shape.num_heads // shape.num_kv_heads

    def matrix(rows: int, columns: int, gain: float = 1.0) -> jax.Array:
        return jax.random.normal(next(keys), (rows, columns)) * gain * rows**-0.5

    # The new token reaches the head only through attention. With equal queries and keys, a row starts out
    # attending to itself.
    key_weight = matrix(2 * width, shape.num_kv_heads * shape.head_dim, gain=0.8)
    query_weight = jnp.repeat(key_weight.reshape(2 * width, -1, shape.head_dim), group, axis=1).reshape(
        2 * width, -1
    )
    block = Block(
        input_norm=jnp.ones(width),
        qkv=Linear(jnp.concatenate([query_weight, key_weight, matrix(*key_weight.shape)], axis=1)),
        query_norm=None,
        key_norm=None,
        output=Linear(matrix(query_weight.shape[1], width, gain=0.5)),
        mlp_norm=jnp.ones(width),
        gate_and_up=Linear(matrix(width, 2 * inner)),
        down=Linear(matrix(inner, width, gain=0.5)),
    )
    return HeadWeights(
        embedding=None,  # type: ignore[arg-type]  # the target's, which does not train
        fc=Linear(matrix(len(config.aux_layers) * width, width, gain=0.5)),
        blocks=(block,),
        state_norm=jnp.ones(width),
        final_norm=target.final_norm.astype(jnp.float32) / 2,
    )
