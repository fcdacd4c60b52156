"""Saves a trained drafter in the `speculators` format. It shares the target's embedding and LM head."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors.numpy

from tpu_spec.jobs.files import write_atomically
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.layers import Block
from tpu_spec.proposers.block.model import DFlashConfig
from tpu_spec.proposers.eagle.model import HeadConfig, HeadWeights
from tpu_spec.training.dspark_loss import DSparkWeights
from tpu_spec.training.eagle_loss import NUM_DRAFTS

_ROPE_KEYS = ("max_position_embeddings", "rope_theta", "rope_scaling", "rope_parameters")


class Destination(NamedTuple):
    folder: Path
    target_ids: np.ndarray  # the draft vocabulary, ascending
    target_name: str
    target_config: Mapping[str, Any]


def save_head(where: Destination, config: HeadConfig, weights: HeadWeights) -> None:
    tensors = _block_tensors(weights.blocks[0], config.block, 0) | {
        "fc.weight": weights.fc.weight,
        "norm.weight": weights.final_norm,
        "layers.0.hidden_norm.weight": weights.state_norm,
    }
    settings = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "eagle_aux_hidden_state_layer_ids": list(config.aux_layers),
        "norm_before_residual": config.norm_before_residual,
    }
    _save(where, config.block, NUM_DRAFTS, settings, tensors)


def save_dspark(where: Destination, config: DFlashConfig, weights: DSparkWeights) -> None:
    tensors = {
        "fc.weight": weights.fc.weight,
        "hidden_norm.weight": weights.context_norm,
        "norm.weight": weights.final_norm,
        "markov_head.markov_w1.weight": weights.markov_in.reshape(config.block.vocab_size, -1).T,
        "markov_head.markov_w2.weight": weights.markov_out.weight,
        "confidence_head.proj.weight": weights.confidence[:, None],
        "confidence_head.proj.bias": weights.confidence_bias,
    }
    for index, block in enumerate(weights.blocks):
        tensors |= _block_tensors(block, config.block, index)
    settings = {
        "architectures": ["DSparkSpeculator"],
        "speculators_model_type": "dspark",
        "aux_hidden_state_layer_ids": list(config.aux_layers),
        "block_size": config.num_slots,
        "mask_token_id": config.mask_token_id,
        "sample_from_anchor": config.samples_from_anchor,
        "markov_rank": len(weights.markov_out.weight),
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    }
    _save(where, config.block, config.max_drafts, settings, tensors)


def _block_tensors(block: Block, shape: LlamaConfig, index: int) -> dict[str, Any]:
    ends = np.cumsum([shape.num_heads, shape.num_kv_heads]) * shape.head_dim
    query, key, value = np.split(block.qkv.weight, ends, axis=1)
    gate, up = np.split(block.gate_and_up.weight, 2, axis=1)
    modules = {
        "input_layernorm": block.input_norm,
        "self_attn.q_proj": query,
        "self_attn.k_proj": key,
        "self_attn.v_proj": value,
        "self_attn.q_norm": block.query_norm,
        "self_attn.k_norm": block.key_norm,
        "self_attn.o_proj": block.output.weight,
        "post_attention_layernorm": block.mlp_norm,
        "mlp.gate_proj": gate,
        "mlp.up_proj": up,
        "mlp.down_proj": block.down.weight,
    }
    return {f"layers.{index}.{name}.weight": x for name, x in modules.items() if x is not None}


def _save(
    where: Destination,
    shape: LlamaConfig,
    num_drafts: int,
    settings: Mapping[str, Any],
    weights: Mapping[str, Any],  # matrices are [in, out]
) -> None:
    folder, target_ids, target_name, target_config = where
    tensors = {name: np.ascontiguousarray(np.asarray(x).T, ml_dtypes.bfloat16) for name, x in weights.items()}
    tensors["d2t"] = (target_ids - np.arange(len(target_ids))).astype(np.int64)
    tensors["t2d"] = np.isin(np.arange(shape.vocab_size), target_ids)
    settings = {
        **settings,
        "speculators_config": {
            "algorithm": settings["speculators_model_type"],
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": num_drafts}],
            "verifier": {
                "name_or_path": target_name,
                "architectures": target_config.get("architectures") or [],
            },
        },
        "draft_vocab_size": len(target_ids),
        "transformer_layer_config": {
            "model_type": "qwen3" if shape.has_qk_norm else "llama",
            "vocab_size": shape.vocab_size,
            "hidden_size": shape.hidden_size,
            "intermediate_size": shape.intermediate_size,
            "num_hidden_layers": len(shape.windows),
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
