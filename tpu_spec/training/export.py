"""Saves a trained head in the `speculators` format. It shares the target's embedding and LM head."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy

from tpu_spec.models.head import HeadConfig, HeadWeights
from tpu_spec.training.files import write_atomically

_ROPE_KEYS = ("max_position_embeddings", "rope_theta", "rope_scaling", "rope_parameters")


def save_head(
    folder: Path,
    config: HeadConfig,
    weights: HeadWeights,
    target_ids: np.ndarray,  # the draft vocabulary, ascending
    target_name: str,
    target_config: Mapping[str, Any],
) -> None:
    block, shape = weights.blocks[0], config.block
    query, key, value = np.split(
        block.qkv.weight, np.cumsum([shape.num_heads, shape.num_kv_heads]) * shape.head_dim, axis=1
    )
    gate, up = np.split(block.gate_and_up.weight, 2, axis=1)
    layer = {
        "input_layernorm": block.input_norm,
        "hidden_norm": weights.state_norm,
        "self_attn.q_proj": query,
        "self_attn.k_proj": key,
        "self_attn.v_proj": value,
        "self_attn.o_proj": block.output.weight,
        "post_attention_layernorm": block.mlp_norm,
        "mlp.gate_proj": gate,
        "mlp.up_proj": up,
        "mlp.down_proj": block.down.weight,
    }
    modules = {"fc": weights.fc.weight, "norm": weights.final_norm} | {
        f"layers.0.{name}": x for name, x in layer.items()
    }
    tensors = {
        f"{name}.weight": np.ascontiguousarray(np.asarray(x).T, ml_dtypes.bfloat16)
        for name, x in modules.items()
    }
    tensors["d2t"] = (target_ids - np.arange(len(target_ids))).astype(np.int64)
    tensors["t2d"] = np.isin(np.arange(shape.vocab_size), target_ids)
    settings = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {
                "name_or_path": target_name,
                "architectures": target_config.get("architectures") or [],
            },
        },
        "draft_vocab_size": len(target_ids),
        "eagle_aux_hidden_state_layer_ids": list(config.aux_layers),
        "norm_before_residual": config.norm_before_residual,
        "transformer_layer_config": {
            "model_type": "llama",
            "vocab_size": shape.vocab_size,
            "hidden_size": shape.hidden_size,
            "intermediate_size": shape.intermediate_size,
            "num_hidden_layers": 1,
            "num_attention_heads": shape.num_heads,
            "num_key_value_heads": shape.num_kv_heads,
            "head_dim": shape.head_dim,
            "rms_norm_eps": shape.norm_eps,
            **{name: target_config[name] for name in _ROPE_KEYS if target_config.get(name)},
        },
    }
    with write_atomically(folder / "model.safetensors") as file:
        file.write(safetensors.numpy.save(tensors, metadata={"format": "pt"}))
    with write_atomically(folder / "config.json") as file:
        file.write(json.dumps(settings, indent=2).encode() + b"\n")
