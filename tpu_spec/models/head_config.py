"""Reads the `config.json` of a published draft head. A setting that is not understood is refused."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tpu_spec.models.checkpoint import Tensors
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.head import HeadConfig

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_BLOCK_KEYS = {
    "attention_bias", "head_dim", "hidden_act", "hidden_size", "intermediate_size", "layer_types",
    "max_position_embeddings", "max_window_layers", "mlp_bias", "model_type", "num_attention_heads",
    "num_hidden_layers", "num_key_value_heads", "partial_rotary_factor", "rms_norm_eps", "rope_parameters",
    "rope_scaling", "rope_theta", "sliding_window", "use_sliding_window", "vocab_size",
}  # fmt: skip
_METHOD_KEYS = {
    "eagle": {"bias", "qkv_bias", "draft_vocab_size", "target_hidden_size"},
    "eagle3": {
        *(_LAYER_IDS, "eagle_config", "draft_vocab_size", "target_hidden_size", "logit_scale"),
        *("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output"),
    },
}
# These describe the file, the training run or generation defaults. None changes what the head computes.
_INERT_KEYS = {
    "_attn_implementation", "_attn_implementation_autoset", "_name_or_path", "architectures",
    "attention_dropout", "auto_map", "bos_token_id", "diversity_penalty", "dtype", "embed_requires_grad",
    "eos_token_id", "id2label", "initializer_range", "is_llama_config", "label2id", "length_penalty",
    "max_length", "num_beam_groups", "num_beams", "num_return_sequences", "pad_token_id", "pretraining_tp",
    "repetition_penalty", "return_dict", "speculators_config", "speculators_version", "temperature",
    "tie_word_embeddings", "top_k", "top_p", "torch_dtype", "transformers_version", "typical_p", "use_cache",
}  # fmt: skip


def read_head_config(
    config: Mapping[str, Any], tensors: Tensors, block_prefix: str, num_target_layers: int
) -> tuple[HeadConfig, dict[str, Any]]:
    """Returns the head's configuration, and its settings as one flat dictionary.

    Published configs name their method and their block's kind unreliably, so the tensors decide those.
    """
    settings = {**config.get("transformer_layer_config", {}), **config}
    settings.pop("transformer_layer_config", None)
    if (kind := settings.pop("speculators_model_type", "eagle3")) != "eagle3":
        raise ValueError(f"speculators_model_type={kind!r} is not supported, only 'eagle3'.")
    method = "eagle3" if f"{block_prefix}.hidden_norm.weight" in tensors else "eagle"
    if (
        method == "eagle"
        and "eagle3" in f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    ):
        raise ValueError(f"The EAGLE-3 head has no tensor {block_prefix}.hidden_norm.weight.")
    _refuse_unknown(settings, _BLOCK_KEYS | _INERT_KEYS | _METHOD_KEYS[method])

    family = config.get("transformer_layer_config", config).get("model_type", "llama")
    block = LlamaConfig.from_dict(
        {"num_hidden_layers": 1, **settings, "model_type": family, "architectures": None}
    )
    has_bias = bool(settings.get("attention_bias"))
    has_qkv_bias = has_bias or bool(settings.get("qkv_bias"))
    if family == "qwen2":  # its blocks always have these biases, but heads built from its config may not
        has_qkv_bias = f"{block_prefix}.self_attn.q_proj.bias" in tensors
    block = dataclasses.replace(
        block,
        has_qk_norm=f"{block_prefix}.self_attn.q_norm.weight" in tensors,
        has_qkv_bias=has_qkv_bias,
        has_output_bias=has_bias,
    )
    if kinds := settings.get("layer_types"):  # in a head these count whatever the block's family
        window = settings.get("sliding_window")
        block = dataclasses.replace(
            block, windows=tuple(window if "sliding" in kind else None for kind in kinds)
        )
    if method == "eagle":
        return HeadConfig(method=method, block=block), settings
    head = HeadConfig(
        method=method,
        block=block,
        aux_layers=_aux_layers(settings, num_target_layers),
        norm_before_residual=bool(settings.get("norm_before_residual")),
        feeds_back_normed=bool(settings.get("norm_output")),
        logit_scale=float(settings.get("logit_scale") or 1),
    )
    return head, settings


def default_aux_layers(num_layers: int) -> tuple[int, ...]:
    return 2, num_layers // 2, num_layers - 3


def _aux_layers(settings: Mapping[str, Any], num_layers: int) -> tuple[int, ...]:
    nested = settings.get("eagle_config") or {}
    _refuse_unknown(nested, {_LAYER_IDS, "use_aux_hidden_state"})
    if nested.get("use_aux_hidden_state") is False:
        raise ValueError("The head's config has use_aux_hidden_state=false, which is not supported.")
    # The nested key counts layers by their outputs, and the top-level one by their inputs.
    layers = settings.get(_LAYER_IDS) or [layer + 1 for layer in nested.get(_LAYER_IDS) or ()]
    layers = tuple(layers or default_aux_layers(num_layers))
    if not all(isinstance(layer, int) and 0 <= layer <= num_layers for layer in layers):
        raise ValueError(f"{_LAYER_IDS}={list(layers)} does not fit a target of {num_layers} layers.")
    return layers


def _refuse_unknown(settings: Mapping[str, Any], known: set[str]) -> None:
    for name, value in settings.items():
        if name not in known and value:
            raise ValueError(f"The head's config has {name}={value!r}, which is not understood.")
