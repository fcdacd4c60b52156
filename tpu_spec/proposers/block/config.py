"""Reads a DFlash or DSpark `config.json`, as z-lab, SpecForge, DeepSpec or `speculators` writes it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.settings import Settings
from tpu_spec.proposers.block.model import DFlashConfig
from tpu_spec.proposers.eagle.config import BLOCK_KEYS, INERT_KEYS, check_num_target_layers, refuse_unknown

_FILE = "The drafter's config.json"
_MAX_SLOTS = 256
_KEYS = {
    "aux_hidden_state_layer_ids", "block_size", "causal", "dflash_config", "draft_vocab_size",
    "input_embedding_scale", "logit_scale", "markov_rank", "mask_token_id", "num_target_layers",
    "output_multiplier", "sample_from_anchor", "sliding_window_non_causal", "speculators_model_type",
    "target_hidden_size", "target_layer_ids", "transformer_layer_config",
    # Of the training run, and of the confidence head, which steps of one fixed shape have no use for.
    "confidence_head_alpha", "confidence_head_with_markov", "enable_confidence_head", "loss_decay_gamma",
    "max_anchors", "num_anchors",
}  # fmt: skip
_FIXED_OPTIONS: dict[str, tuple[Any, ...]] = {
    "markov_head_type": ("vanilla",),
    "projector_type": ("dspark",),  # SpecForge's other one is Domino's recurrent head
    "attention_mode": ("gqa", "mha"),  # it only restates the numbers of heads
    "use_aux_hidden_state": (True,),
    "is_neox_style": (True,),
    "attention_sink_bias": (False,),
    "use_swa": (False,),
    "swa_window_size": (0,),
}


class DFlashSizes(NamedTuple):
    """What only the reading of the tensors needs."""

    target_hidden_size: int
    draft_vocab_size: int | None
    markov_rank: int
    has_own_vocabulary: bool  # whether the format stores an embedding and an LM head


def is_dflash(config: Mapping[str, Any]) -> bool:
    """Also true of DFlash2, which `check_variant` refuses."""
    return "dflash_config" in config or any(name in _kind(config) for name in ("dflash", "dspark"))


def check_variant(config: Mapping[str, Any]) -> None:
    """Refuses what needs no weights to be refused."""
    settings = _flattened(config)
    if "dflash2" in _kind(config) or settings.get("selector_rank") or settings.get("conv_kernel_size"):
        raise ValueError(
            "DFlash2 drafters are not supported: their convolutions and candidate selector are not"
            " implemented. Use a DFlash or DSpark drafter."
        )
    settings.require(_FIXED_OPTIONS)
    refuse_unknown(settings, BLOCK_KEYS | INERT_KEYS | _KEYS | _FIXED_OPTIONS.keys())


def read_dflash_config(config: Mapping[str, Any], num_target_layers: int) -> tuple[DFlashConfig, DFlashSizes]:
    check_variant(config)
    settings, is_speculators = _flattened(config), "speculators_model_type" in config
    is_dspark = "dspark" in _kind(config) or settings.get("projector_type") == "dspark"
    is_specforge = "dflash_config" in config and not is_speculators
    check_num_target_layers(settings, num_target_layers)
    block, is_sliding = _read_block(settings)
    # These two defaults are vLLM's. A `speculators` config without the key is older than the key.
    is_non_causal = settings.flag("sliding_window_non_causal", is_speculators and not is_dspark)
    samples_from_anchor = settings.flag("sample_from_anchor", is_dspark and not is_speculators)
    is_causal = [sliding and not is_non_causal for sliding in is_sliding]
    for name in ("is_causal", "causal"):
        is_causal = [settings.flag(name, default) for default in is_causal]
    default_slots = 8 if is_speculators else 7 if is_dspark else 16
    drafter = DFlashConfig(
        block=block,
        taps=_taps(settings, is_speculators, len(is_sliding), num_target_layers),
        num_slots=settings.integer("block_size", default_slots, low=2 - samples_from_anchor, high=_MAX_SLOTS),
        mask_token_id=settings.integer("mask_token_id", low=0, high=block.vocab_size - 1),
        samples_from_anchor=samples_from_anchor,
        is_causal=tuple(is_causal),
        window_from_anchor=is_speculators,
        embedding_scale=settings.number("input_embedding_scale", 1),
        logit_scale=settings.number("output_multiplier", 1) * settings.number("logit_scale", 1),
        logit_cap=settings.number("final_logit_softcapping", 0, above=-1) or None,
    )
    return drafter, DFlashSizes(
        target_hidden_size=settings.integer("target_hidden_size", block.hidden_size),
        draft_vocab_size=settings.integer("draft_vocab_size", None, high=block.vocab_size),
        markov_rank=settings.integer("markov_rank", 256 if is_dspark and not is_specforge else 0, low=0),
        has_own_vocabulary=is_dspark and not (is_speculators or is_specforge),
    )


def _kind(config: Mapping[str, Any]) -> str:
    return f"{config.get('speculators_model_type') or config.get('architectures')}".lower()


def _flattened(config: Mapping[str, Any]) -> Settings:
    top = Settings(config, _FILE)
    parts = (top.nested("transformer_layer_config"), top, top.nested("dflash_config"))
    values = {name: value for part in parts for name, value in part.values.items() if value is not None}
    return Settings(
        values | {"model_type": parts[0].get("model_type", top.get("model_type", "qwen3"))}, _FILE
    )


def _read_block(settings: Settings) -> tuple[LlamaConfig, list[bool]]:
    """Returns Qwen3 blocks, whatever family the config names, and which of them slide."""
    read_here = dict.fromkeys(("architectures", "is_causal", "final_logit_softcapping"))
    block = LlamaConfig.from_dict({**settings.values, **read_here}, _FILE)
    is_sliding = [window is not None for window in block.windows]
    if kinds := settings.texts("layer_types"):
        is_sliding = [kind == "sliding_attention" for kind in kinds]
        window = settings.integer("sliding_window", None) if any(is_sliding) else None
        block = dataclasses.replace(block, windows=tuple(window if slides else None for slides in is_sliding))
    has_bias = settings.flag("attention_bias")
    block = dataclasses.replace(block, has_qk_norm=True, has_qkv_bias=has_bias, has_output_bias=has_bias)
    return block, is_sliding


def spread_layer_ids(count: int, num_target_layers: int) -> list[int]:
    """Returns z-lab's default `target_layer_ids`."""
    if count == 1:
        return [num_target_layers // 2]
    return [round(1 + index * (num_target_layers - 4) / (count - 1)) for index in range(count)]


def _taps(settings: Settings, is_speculators: bool, count: int, num_layers: int) -> tuple[int | None, ...]:
    inputs, outputs = "aux_hidden_state_layer_ids", "target_layer_ids"
    name = inputs if is_speculators or settings.get(inputs) else outputs
    if name == inputs:
        if not (layers := settings.integers(inputs)):
            raise ValueError(f"{_FILE} lacks {inputs}.")
    else:
        layers = [layer + 1 for layer in settings.integers(outputs) or spread_layer_ids(count, num_layers)]
    if not all(0 <= layer <= num_layers for layer in layers):
        settings.refuse(name, f"does not fit a target of {num_layers} layers")
    # Outputs index Transformers' `hidden_states`, whose last entry has been through the final norm.
    return tuple(None if name == outputs and layer == num_layers else layer for layer in layers)
