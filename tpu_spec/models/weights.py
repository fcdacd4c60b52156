"""Maps a checkpoint's tensor names to the model's parameters."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from tpu_spec.models.checkpoint import Tensors
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.layers import Block, Linear, indexed_dtype


class LlamaWeights(NamedTuple):
    embedding: jax.Array  # [V, H]
    blocks: tuple[Block, ...]
    final_norm: jax.Array
    lm_head: Linear | None  # None when it is the embedding


@dataclasses.dataclass(frozen=True)
class WeightReader:
    """Puts tensors on the device one by one. Without `tensors` it gives only their shapes."""

    tensors: Tensors | None
    dtype: Any
    platform: str

    def stacked(self, shapes: Mapping[str, tuple[int, ...]]) -> Any:
        """Returns the named tensors, each transposed, joined along their last axis."""
        if self.tensors is None:
            first = next(iter(shapes.values()))
            return jax.ShapeDtypeStruct((*first[1:], sum(shape[0] for shape in shapes.values())), self.dtype)
        parts = [
            self.tensors.read(name, shape).astype(self.dtype, copy=False) for name, shape in shapes.items()
        ]
        return jax.device_put(np.ascontiguousarray(np.concatenate(parts).T))

    def weight(self, module: str, *shape: int) -> Any:
        if self.tensors is None:
            return jax.ShapeDtypeStruct(shape, self.dtype)
        return jax.device_put(self.tensors.read(f"{module}.weight", shape).astype(self.dtype, copy=False))

    def embedding(self, module: str, *shape: int) -> Any:
        return dataclasses.replace(self, dtype=indexed_dtype(self.dtype, self.platform)).weight(
            module, *shape
        )

    def linear(self, out_sizes: Mapping[str, int], in_size: int, has_bias: bool = False) -> Linear:
        """Returns the named layers, which read the same input, as one."""
        weight = self.stacked({f"{module}.weight": (size, in_size) for module, size in out_sizes.items()})
        biases = {f"{module}.bias": (size,) for module, size in out_sizes.items()}
        return Linear(weight, self.stacked(biases) if has_bias else None)


def read_block(
    reader: WeightReader,
    config: LlamaConfig,
    prefix: str,
    *,
    input_width: int | None = None,
    has_input_norm: bool = True,
) -> Block:
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
    qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
    return Block(
        input_norm=reader.weight(f"{prefix}.input_layernorm", hidden) if has_input_norm else None,
        qkv=reader.linear(qkv, input_width or hidden, config.has_qkv_bias),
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
    lm_head = None
    if not config.ties_embeddings or reader.platform == "cpu":  # there a transposed copy is worth its memory
        module = "model.embed_tokens" if config.ties_embeddings else "lm_head"
        lm_head = reader.linear({module: config.vocab_size}, config.hidden_size)
    weights = LlamaWeights(
        embedding=reader.embedding("model.embed_tokens", config.vocab_size, config.hidden_size),
        blocks=tuple(read_block(reader, config, f"model.layers.{i}") for i in range(len(config.windows))),
        final_norm=reader.weight("model.norm", config.hidden_size),
        lm_head=lm_head,
    )
    unread = reader.tensors.unread if reader.tensors else ()
    mtp_layers = tuple(f"model.layers.{len(config.windows) + i}." for i in range(config.num_mtp_layers))
    in_layers = (
        name for name in unread if name.startswith("model.layers.") and not name.startswith(mtp_layers)
    )
    if unused := sorted(name for name in in_layers if "rotary_emb" not in name):
        raise ValueError(f"The checkpoint holds {unused[0]}, which its config.json does not account for.")
    return weights
