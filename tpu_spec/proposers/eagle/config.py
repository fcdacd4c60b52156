"""Reads the `config.json` of a published draft head. A setting that is not understood is refused."""

import dataclasses
from collections.abc import Mapping, Set
from typing import Any

from tpu_spec.models.checkpoint import Tensors
from tpu_spec.models.config import FAMILIES, FIXED_OPTIONS, MAX_LAYERS, LlamaConfig
from tpu_spec.models.settings import Settings
from tpu_spec.proposers.eagle.model import HeadConfig

_FILE = "The head's config.json"
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
BLOCK_KEYS = {
    "attention_bias", "head_dim", "hidden_size", "intermediate_size", "layer_types",
    "max_position_embeddings", "max_window_layers", "mlp_bias", "model_type", "num_attention_heads",
    "num_hidden_layers", "num_key_value_heads", "original_max_position_embeddings", "rms_norm_eps",
    "rope_parameters", "rope_scaling", "rope_theta", "sliding_window", "use_sliding_window", "vocab_size",
    *FIXED_OPTIONS,
}  # fmt: skip
# None of these changes what a head computes.
INERT_KEYS = {
    # The file and the training run.
    "_attn_implementation", "_attn_implementation_autoset", "_commit_hash", "_from_model_config",
    "_name_or_path", "architectures", "attention_dropout", "attn_implementation", "auto_map", "dtype",
    "embd_pdrop", "embed_requires_grad", "gradient_checkpointing", "has_no_defaults_at_init",
    "hidden_dropout", "id2label", "initializer_range", "is_llama_config", "label2id", "max_sequence_length",
    "name_or_path", "num_labels", "output_attentions", "output_hidden_states", "pretraining_tp",
    "resid_pdrop", "return_dict", "speculators_config", "speculators_version", "tie_word_embeddings",
    "tokenizer_class", "torch_dtype", "transformers_version", "unsloth_fixed", "unsloth_version",
    "use_bfloat16", "use_cache",
    # Defaults for generation.
    "bos_token_id", "diversity_penalty", "do_sample", "eos_token_id", "length_penalty", "max_length",
    "num_beam_groups", "num_beams", "num_return_sequences", "pad_token_id", "repetition_penalty",
    "sep_token_id", "temperature", "top_k", "top_p", "typical_p", "unk_token_id",
    # Copied from the target's config. A head that had experts would be refused for their tensors.
    "decoder_sparse_step", "mlp_only_layers", "moe_intermediate_size", "norm_topk_prob", "num_experts",
    "num_experts_per_tok", "num_local_experts", "num_nextn_predict_layers", "router_aux_loss_coef",
    "target_model_name_or_path", "target_model_type",
}  # fmt: skip
_SHARED_KEYS = {
    "bias", "draft_vocab_size", "eagle_config", "next_layer_regular", "parallel_draft_heads_num_layers",
    "qkv_bias", "speculators_model_type", "target_hidden_size", "transformer_layer_config",
}  # fmt: skip
_EAGLE3_KEYS = {
    _LAYER_IDS, "fc_norm", "logit_scale", "norm_before_fc", "norm_before_residual", "norm_output",
    "num_aux_hidden_states", "num_target_layers", "target_layer_ids",
    # Of DeepSpec's training run.
    "draft_num_hidden_layers", "step_loss_decay", "ttt_length",
}  # fmt: skip
# NVIDIA's exports spell out what sets EAGLE-3 apart from EAGLE.
_TRUE_OF_EAGLE3 = ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm")
_FIXED_OPTIONS: dict[str, tuple[Any, ...]] = {
    "use_mtp_layernorm": (False,),
    "eh_proj_before_attn": (False,),
    "parallel_draft_step": (1,),
    # P-EAGLE fills later places with a mask token, and drafts them all in one pass.
    "parallel_drafting": (False,),
    "mask_token_id": (),
    "pard_token": (),
    "ptd_token_id": (),
}


def read_head_config(
    config: Mapping[str, Any], tensors: Tensors, block_prefix: str, num_target_layers: int
) -> tuple[HeadConfig, dict[str, Any]]:
    """Returns the head's configuration, and its settings, checked, as one flat dictionary.

    Published configs name their method and their block's kind unreliably, so the tensors decide those.
    """
    top = Settings(config, _FILE)
    is_eagle3 = f"{block_prefix}.hidden_norm.weight" in tensors
    _check_method(top, is_eagle3, block_prefix)
    layer, nested = top.nested("transformer_layer_config"), top.nested("eagle_config")
    options = {
        name: value for name, value in nested.values.items() if name != _LAYER_IDS and value is not None
    }
    settings = Settings({**layer.values, **config, **options}, _FILE)
    fixed = _FIXED_OPTIONS | dict.fromkeys(_TRUE_OF_EAGLE3, (is_eagle3,))
    settings.require(fixed)
    known = BLOCK_KEYS | INERT_KEYS | _SHARED_KEYS | fixed.keys()
    refuse_unknown(settings, known | _EAGLE3_KEYS if is_eagle3 else known)

    block = _read_block(settings, (layer if layer.values else top), tensors, block_prefix)
    if len(block.windows) > 1:
        settings.require({"next_layer_regular": (True,)})
    # Where the config is silent, a stored tensor is used.
    flat = dict(settings.values) | {
        "draft_vocab_size": settings.integer("draft_vocab_size", None, low=0, high=block.vocab_size),
        "target_hidden_size": settings.integer("target_hidden_size", None),
        "bias": settings.flag("bias", "fc.bias" in tensors),
        "norm_before_fc": settings.flag("norm_before_fc", "input_norm.weight" in tensors),
        "fc_norm": settings.flag("fc_norm", "fc_norm.0.weight" in tensors),
    }
    if not is_eagle3:
        return HeadConfig(method="eagle", block=block), flat
    head = HeadConfig(
        method="eagle3",
        block=block,
        aux_layers=_aux_layers(settings, nested, num_target_layers),
        norm_before_residual=settings.flag("norm_before_residual", bool(top.get("speculators_model_type"))),
        feeds_back_normed=settings.flag("norm_output"),
        logit_scale=settings.number("logit_scale", 1),
    )
    return head, flat


def default_aux_layers(num_layers: int) -> tuple[int, ...]:
    return 2, num_layers // 2, num_layers - 3


def check_num_target_layers(settings: Settings, num_layers: int) -> None:
    if settings.integer("num_target_layers", num_layers) != num_layers:
        settings.refuse("num_target_layers", f"does not fit a target of {num_layers} layers")


def refuse_unknown(settings: Settings, known: Set[str]) -> None:
    """An option that is off or empty is taken to be harmless."""
    for name, value in settings.values.items():
        if name not in known and value:
            settings.refuse(name, "is not understood")


def _check_method(top: Settings, is_eagle3: bool, block_prefix: str) -> None:
    top.choice("speculators_model_type", "eagle3", ["eagle3"])
    top.nested("speculators_config").choice("algorithm", "eagle3", ["eagle3"])
    names = " ".join(top.texts("architectures")).lower()
    if "peagle" in names.replace("-", "").replace("_", ""):
        top.refuse("architectures", "is a P-EAGLE head. Those are not supported")
    if not is_eagle3 and ("eagle3" in names or top.get("speculators_model_type")):
        raise ValueError(f"The EAGLE-3 head has no tensor {block_prefix}.hidden_norm.weight.")


def _read_block(settings: Settings, own: Settings, tensors: Tensors, prefix: str) -> LlamaConfig:
    family = own.get("model_type", "llama")
    if family not in list(FAMILIES) and settings.texts("architectures") == ["LlamaForCausalLMEagle3"]:
        family = "llama"  # the type is the target's
    num_layers = settings.integer("num_hidden_layers", 1, high=MAX_LAYERS)
    kinds = settings.texts("layer_types")
    if len({*kinds}) == 1:  # it may be the target's list
        kinds = kinds[:1] * num_layers
    replaced = {"model_type": family, "architectures": None, "num_hidden_layers": num_layers}
    block = LlamaConfig.from_dict({**settings.values, **replaced, "layer_types": kinds}, _FILE)
    if not kinds and family == "llama" and settings.flag("use_sliding_window"):
        kinds = ["sliding_attention"] * num_layers
    # In a head these count whatever the block's family.
    windows = [settings.integer("sliding_window", None) if "sliding" in kind else None for kind in kinds]
    has_bias = settings.flag("attention_bias")
    has_qkv_bias = has_bias or settings.flag("qkv_bias")
    if family == "qwen2":  # its blocks always have these biases, but heads built from its config may not
        has_qkv_bias = f"{prefix}.self_attn.q_proj.bias" in tensors
    return dataclasses.replace(
        block,
        windows=tuple(windows or block.windows),
        has_qk_norm=f"{prefix}.self_attn.q_norm.weight" in tensors,
        has_qkv_bias=has_qkv_bias,
        has_output_bias=has_bias,
    )


def _aux_layers(settings: Settings, nested: Settings, num_layers: int) -> tuple[int, ...]:
    check_num_target_layers(settings, num_layers)
    # The first key counts layers by their inputs, and the others by their outputs.
    keys = [(settings, _LAYER_IDS, 0), (nested, _LAYER_IDS, 1), (settings, "target_layer_ids", 1)]
    holder, name, shift = next((key for key in keys if key[0].integers(key[1])), keys[0])
    given = holder.integers(name) or list(default_aux_layers(num_layers))
    layers = tuple(layer + shift for layer in given)
    if not all(0 <= layer <= num_layers for layer in layers):
        raise ValueError(f"{_FILE}: {name}={given} does not fit a target of {num_layers} layers.")
    if settings.integer("num_aux_hidden_states", len(layers)) != len(layers):
        settings.refuse("num_aux_hidden_states", f"needs as many {_LAYER_IDS}, not {list(layers)}")
    return layers
