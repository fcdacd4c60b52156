"""An untrained DSpark drafter for a target."""

import dataclasses

import jax
import jax.numpy as jnp

from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.layers import Block, Linear
from tpu_spec.models.weights import LlamaWeights
from tpu_spec.proposers.block.config import spread_layer_ids
from tpu_spec.proposers.block.model import DFlashConfig
from tpu_spec.training.dspark_loss import DSparkWeights
from tpu_spec.training.new_head import head_config_for

_NUM_SLOTS = 7


def dspark_config_for(target: LlamaConfig, num_layers: int, mask_token_id: int) -> DFlashConfig:
    """Qwen3 blocks of the target's sizes. They read as many of its layers, and at least three."""
    head, depth = head_config_for(target), len(target.windows)
    spread = sorted({layer + 1 for layer in spread_layer_ids(max(num_layers, 3), depth)})
    return DFlashConfig(
        block=dataclasses.replace(head.block, windows=(None,) * num_layers, has_qk_norm=True),
        taps=tuple(spread) if depth >= 7 else head.aux_layers,
        num_slots=_NUM_SLOTS,
        mask_token_id=mask_token_id,
        samples_from_anchor=True,
        is_causal=(False,) * num_layers,
    )


def initial_dspark(
    config: DFlashConfig, target: LlamaWeights, rank: int, draft_vocab_size: int, key: jax.Array
) -> DSparkWeights:
    shape, num_layers = config.block, len(config.is_causal)
    width, inner, size = shape.hidden_size, shape.intermediate_size, shape.head_dim
    keys = iter(jax.random.split(key, 2 + 4 * num_layers))
    # What the layers add starts at about the size of an embedding, so that it does not drown the anchor.
    added = jnp.sqrt(jnp.mean(target.embedding[: shape.vocab_size].astype(jnp.float32) ** 2) / num_layers)

    def matrix(rows: int, columns: int, gain: float | jax.Array = 1.0) -> Linear:
        return Linear(jax.random.normal(next(keys), (rows, columns), jnp.float32) * gain * rows**-0.5)

    def ones(count: int) -> jax.Array:
        return jnp.ones(count, jnp.float32)

    blocks = tuple(
        Block(
            input_norm=ones(width),
            qkv=matrix(width, (shape.num_heads + 2 * shape.num_kv_heads) * size),
            query_norm=ones(size),
            key_norm=ones(size),
            output=matrix(shape.num_heads * size, width, added),
            mlp_norm=ones(width),
            gate_and_up=matrix(width, 2 * inner),
            down=matrix(inner, width, added),
        )
        for _ in range(num_layers)
    )
    return DSparkWeights(
        fc=matrix(len(config.taps) * width, width),
        context_norm=ones(width),
        blocks=blocks,
        final_norm=target.final_norm.astype(jnp.float32) / 2,
        markov_in=matrix(rank, shape.vocab_size, rank**0.5).weight.ravel(),
        markov_out=Linear(jnp.zeros((rank, draft_vocab_size), jnp.float32)),
        confidence=jnp.zeros(width + rank, jnp.float32),
        confidence_bias=jnp.zeros(1, jnp.float32),
    )
