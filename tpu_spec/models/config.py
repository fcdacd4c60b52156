"""Reads a Llama-family `config.json`, and refuses by name what the model code does not implement."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from tpu_spec.models.rope import Rope
from tpu_spec.models.settings import Settings

# Each `model_type`, with its context length where the config gives none.
FAMILIES = {
    "llama": 2048,
    "mimo": 32_768,  # Qwen2, with MTP layers
    "ministral": 131_072,  # Mistral, with `layer_types`
    "mistral": 131_072,
    "qwen2": 32_768,
    "qwen3": 32_768,
}
# Options that change the mathematics, with the values that this code implements.
FIXED_OPTIONS: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_mrope": (False,),
    "partial_rotary_factor": (1,),
    "quantization": ({},),
    "quantization_config": ({},),
    "compression_config": ({},),
    "dual_chunk_attention_config": ({},),
    "per_layer_config": ({},),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
}
MAX_LAYERS = 4096
_MAX_HEAD_DIM = 4096
_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Rope
    windows: tuple[int | None, ...]  # each layer's sliding window
    has_qkv_bias: bool
    has_output_bias: bool
    has_mlp_bias: bool
    has_qk_norm: bool
    ties_embeddings: bool
    num_mtp_layers: int

    @classmethod
    def from_dict(cls, config: Mapping[str, Any], file: str = "config.json") -> Self:
        """`file` is what errors call the config."""
        settings = Settings(config, file)
        family = settings.choice("model_type", None, FAMILIES)
        if {*map(str.lower, settings.texts("architectures"))} - {f"{name}forcausallm" for name in FAMILIES}:
            settings.refuse("architectures", f"is not supported. Use the ForCausalLM class of {family}")
        settings.require(FIXED_OPTIONS)

        hidden_size, num_heads = settings.integer("hidden_size"), settings.integer("num_attention_heads")
        num_kv_heads = settings.integer("num_key_value_heads", num_heads)
        if num_heads % num_kv_heads:
            settings.refuse("num_key_value_heads", f"must divide num_attention_heads={num_heads}")
        head_dim = settings.integer("head_dim", 128 if family == "qwen3" else hidden_size // num_heads)
        if head_dim % 2 or not 0 < head_dim <= _MAX_HEAD_DIM:
            raise ValueError(
                f"{file} gives a head_dim of {head_dim} (by default hidden_size / num_attention_heads),"
                f" which must be even and from 2 to {_MAX_HEAD_DIM}."
            )
        norm_eps = config.get("rms_norm_eps", 1e-6)
        if isinstance(norm_eps, bool) or not isinstance(norm_eps, int | float) or not 0 <= norm_eps <= 1:
            settings.refuse("rms_norm_eps", "must be a number from 0 to 1")
        has_attention_bias = family in ("llama", "qwen3") and settings.flag("attention_bias")
        return cls(
            vocab_size=settings.integer("vocab_size"),
            hidden_size=hidden_size,
            intermediate_size=settings.integer("intermediate_size"),
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            norm_eps=norm_eps,
            rope=Rope.from_settings(settings, head_dim, FAMILIES[family]),
            windows=_windows(settings, family),
            has_qkv_bias=family in ("qwen2", "mimo") or has_attention_bias,
            has_output_bias=has_attention_bias,
            has_mlp_bias=family == "llama" and settings.flag("mlp_bias"),
            has_qk_norm=family == "qwen3",
            ties_embeddings=settings.flag("tie_word_embeddings"),
            num_mtp_layers=settings.integer("num_nextn_predict_layers", 0, low=0, high=MAX_LAYERS),
        )


def _windows(settings: Settings, family: str) -> tuple[int | None, ...]:
    num_layers = settings.integer("num_hidden_layers", high=MAX_LAYERS)
    is_mistral = family in ("mistral", "ministral")
    kinds = settings.texts("layer_types")
    if kinds and (len(kinds) != num_layers or not {*kinds} <= {_FULL, _SLIDING}):
        settings.refuse("layer_types", f"must give {_FULL} or {_SLIDING} for each of {num_layers} layers")
    if family == "llama" or not (is_mistral or settings.flag("use_sliding_window")):
        return (None,) * num_layers
    # Here null differs from absent: it means no window.
    window = settings.integer("sliding_window", None if "sliding_window" in settings.values else 4096)
    if not kinds:
        first_sliding = 0 if is_mistral else settings.integer("max_window_layers", 28, low=0)
        kinds = [_SLIDING if layer >= first_sliding else _FULL for layer in range(num_layers)]
    return tuple(window if kind == _SLIDING else None for kind in kinds)
