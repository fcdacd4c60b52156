"""Stands in for a draft's tensors, so that it can be compiled for without its weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tpu_spec.models.checkpoint import Outline, Tensors, has_weights
from tpu_spec.models.settings import Settings


def outline_from_config(folder: Path, settings: Mapping[str, Any]) -> Outline:
    """Takes the tensors' names from the weights if they are there, and else assumes the usual layout.

    A first-generation EAGLE head's config is that of a one-layer model, so it is taken for one.
    """
    if has_weights(folder):
        names = Tensors(folder).unread
        return Outline(names | {"d2t"} if "t2d" in names else names)  # only d2t makes sense as zeros
    kind = f"{settings.get('architectures')} {settings.get('speculators_model_type')}".lower()
    if "eagle3" not in kind and "draft_vocab_size" not in settings:
        return Outline({"model.mtp_layers.0."} if settings.get("model_type") == "mimo" else ())
    names = {"fc.weight", "layers.0.hidden_norm.weight", "lm_head.weight"}
    if settings.get("draft_vocab_size"):
        names.add("d2t")
    is_deepspec = "qwen3eagle3" in kind
    if is_deepspec:
        names.add("layers.1.hidden_norm.weight")
    block = Settings(settings).nested("transformer_layer_config").values
    if block or is_deepspec or settings.get("target_hidden_size") not in (None, settings.get("hidden_size")):
        names.add("embed_tokens.weight")
    if is_deepspec or block.get("model_type") == "qwen3":
        names.add("layers.0.self_attn.q_norm.weight")
    return Outline(names)
