"""Reads a Llama-family `config.json`, and refuses by name what the model code does not implement."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from tpu_spec.models.rope import Rope

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mimo": "MiMoForCausalLM",  # Qwen2, with MTP layers
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# Options that change the mathematics, with the values that this code implements. Null counts as absent.
_FIXED_OPTIONS: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_mrope": (False,),
    "quantization_config": (),
    "dual_chunk_attention_config": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
}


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
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        family = config.get("model_type")
        if family not in _ARCHITECTURES:
            raise ValueError(
                f"model_type {family!r} is not supported. Use one of: {', '.join(_ARCHITECTURES)}."
            )
        for architecture in config.get("architectures") or ():
            if architecture != _ARCHITECTURES[family]:
                raise ValueError(
                    f"The architecture {architecture} is not supported. Use a {_ARCHITECTURES[family]}."
                )
        for name, implemented in _FIXED_OPTIONS.items():
            if config.get(name) not in (None, *implemented):
                raise ValueError(f"config.json has {name}={config[name]!r}, which is not supported.")
        try:
            return cls._read(config, family)
        except KeyError as error:
            raise ValueError(f"config.json lacks {error.args[0]}.") from None

    @classmethod
    def _read(cls, config: Mapping[str, Any], family: str) -> Self:
        hidden_size, num_heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
        num_kv_heads = _size(config, "num_key_value_heads", num_heads)
        if num_heads % num_kv_heads:
            raise ValueError(
                f"num_key_value_heads={num_kv_heads} must divide num_attention_heads={num_heads}."
            )
        head_dim = _size(config, "head_dim", 128 if family == "qwen3" else hidden_size // num_heads)
        has_attention_bias = family in ("llama", "qwen3") and bool(config.get("attention_bias"))
        return cls(
            vocab_size=_size(config, "vocab_size"),
            hidden_size=hidden_size,
            intermediate_size=_size(config, "intermediate_size"),
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            norm_eps=config.get("rms_norm_eps", 1e-6),
            rope=Rope.from_config(config, head_dim),
            windows=_windows(config, family, _size(config, "num_hidden_layers")),
            has_qkv_bias=family in ("qwen2", "mimo") or has_attention_bias,
            has_output_bias=has_attention_bias,
            has_mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
            has_qk_norm=family == "qwen3",
            ties_embeddings=bool(config.get("tie_word_embeddings")),
            num_mtp_layers=config.get("num_nextn_predict_layers") or 0,
        )


def _size(config: Mapping[str, Any], name: str, default: int | None = None) -> int:
    size = config[name] if default is None else config.get(name) or default
    if not isinstance(size, int) or size < 1:
        raise ValueError(f"config.json has {name}={size!r}, which must be a positive integer.")
    return size


def _windows(config: Mapping[str, Any], family: str, num_layers: int) -> tuple[int | None, ...]:
    if family == "mistral":
        return (config.get("sliding_window", 4096),) * num_layers
    window = (
        config.get("sliding_window", 4096) if family != "llama" and config.get("use_sliding_window") else None
    )
    first_sliding = config.get("max_window_layers", 28)
    kinds = config.get("layer_types") or [
        "sliding_attention" if layer >= first_sliding else "full_attention" for layer in range(num_layers)
    ]
    if len(kinds) != num_layers or not {*kinds} <= {"full_attention", "sliding_attention"}:
        raise ValueError(
            f"layer_types must give full_attention or sliding_attention for {num_layers} layers."
        )
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
