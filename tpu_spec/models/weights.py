"""Maps a checkpoint's tensor names to the model's parameters."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from tpu_spec.models.checkpoint import Tensors
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.layers import Block, Linear


class LlamaWeights(NamedTuple):
    embedding: jax.Array  # [V, H]
    blocks: tuple[Block, ...]
    final_norm: jax.Array
    lm_head: jax.Array | None  # [V, H]; None when it is the embedding


@dataclasses.dataclass(frozen=True)
class WeightReader:
    """Puts tensors on the device one by one. Without `tensors` it gives only their shapes."""

    tensors: Tensors | None
    dtype: Any

    def stacked(self, shapes: Mapping[str, tuple[int, ...]]) -> Any:
        """Returns the named tensors, joined along their first axis."""
        if self.tensors is None:
            first = next(iter(shapes.values()))
            return jax.ShapeDtypeStruct((sum(shape[0] for shape in shapes.values()), *first[1:]), self.dtype)
        parts = [
            self.tensors.read(name, shape).astype(self.dtype, copy=False) for name, shape in shapes.items()
        ]
        return jax.device_put(np.concatenate(parts) if len(parts) > 1 else parts[0])

    def weight(self, module: str, *shape: int) -> Any:
        return self.stacked({f"{module}.weight": shape})

    def linear(self, out_sizes: Mapping[str, int], in_size: int, has_bias: bool) -> Linear:
        """Returns the named layers, which read the same input, as one."""
        weight = self.stacked({f"{module}.weight": (size, in_size) for module, size in out_sizes.items()})
        biases = {f"{module}.bias": (size,) for module, size in out_sizes.items()}
        return Linear(weight, self.stacked(biases) if has_bias else None)


def read_block(reader: WeightReader, config: LlamaConfig, prefix: str) -> Block:
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
    qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
    return Block(
        input_norm=reader.weight(f"{prefix}.input_layernorm", hidden),
        qkv=reader.linear(qkv, hidden, config.has_qkv_bias),
        query_norm=reader.weight(f"{attention}.q_norm", config.head_dim) if config.has_qk_norm else None,
        key_norm=reader.weight(f"{attention}.k_norm", config.head_dim) if config.has_qk_norm else None,
        output=reader.linear({f"{attention}.o_proj": hidden}, queries, config.has_output_bias),
        mlp_norm=reader.weight(f"{prefix}.post_attention_layernorm", hidden),
        gate_and_up=reader.linear(
            {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, hidden, config.has_mlp_bias
        ),
        down=reader.linear({f"{mlp}.down_proj": hidden}, inner, config.has_mlp_bias),
    )


def read_llama(reader: WeightReader, config: LlamaConfig) -> LlamaWeights:
    table = (config.vocab_size, config.hidden_size)
    weights = LlamaWeights(
        embedding=reader.weight("model.embed_tokens", *table),
        blocks=tuple(read_block(reader, config, f"model.layers.{i}") for i in range(len(config.windows))),
        final_norm=reader.weight("model.norm", config.hidden_size),
        lm_head=None if config.ties_embeddings else reader.weight("lm_head", *table),
    )
    unread = reader.tensors.unread if reader.tensors else ()
    layers = tuple(f"model.layers.{i}." for i in range(len(config.windows)))
    if unused := sorted(name for name in unread if name.startswith(layers) and "rotary_emb" not in name):
        raise ValueError(f"The checkpoint holds {unused[0]}, which its config.json does not account for.")
    return weights
