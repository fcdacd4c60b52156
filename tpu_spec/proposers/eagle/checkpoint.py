"""Reads a head from a published EAGLE, EAGLE-3 or MTP checkpoint, and checks that it fits its target."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from tpu_spec.models.checkpoint import TensorNames, Tensors
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.settings import Settings
from tpu_spec.models.weights import WeightReader, read_block, refuse_unread
from tpu_spec.proposers.eagle.config import read_head_config
from tpu_spec.proposers.eagle.model import HeadConfig, HeadWeights
from tpu_spec.proposers.vocabulary import HeadTarget, check_fit, draft_vocabulary, read_vocabulary

# What training keeps beside a head, and norms that the config may turn off.
_UNUSED_TENSORS = ("verifier_", "t2d", "input_norm.weight", "fc_norm.")
_MIMO_LAYER = "model.mtp_layers.0"


def is_head(tensors: Tensors | None) -> bool:
    names = tensors.unread if tensors else ()
    return any(name.startswith(("fc.", "midlayer.")) or ".hidden_norm." in name for name in names)


def usual_tensors(settings: Mapping[str, Any]) -> TensorNames:
    """Returns the names that decide a head's layout, as they usually are for this config.

    A first-generation EAGLE head's config is that of a one-layer model, so it is taken for one.
    """
    kind = f"{settings.get('architectures')} {settings.get('speculators_model_type')}".lower()
    if "eagle3" not in kind and "draft_vocab_size" not in settings:
        return TensorNames({f"{_MIMO_LAYER}."} if settings.get("model_type") == "mimo" else ())
    names = {"fc.weight", "layers.0.hidden_norm.weight", "lm_head.weight"}
    if settings.get("draft_vocab_size"):
        names.add("d2t")
    if is_deepspec := "qwen3eagle3" in kind:
        names.add("layers.1.hidden_norm.weight")
    block = Settings(settings).nested("transformer_layer_config").values
    if block or is_deepspec or settings.get("target_hidden_size") not in (None, settings.get("hidden_size")):
        names.add("embed_tokens.weight")
    if is_deepspec or block.get("model_type") == "qwen3":
        names.add("layers.0.self_attn.q_norm.weight")
    return TensorNames(names)


def read_eagle(
    reader: WeightReader, raw_config: Mapping[str, Any], target: HeadTarget
) -> tuple[HeadConfig, HeadWeights]:
    """Reads the original EAGLE and EAGLE-3 layouts, and the `speculators` format."""
    tensors = reader.tensors
    assert tensors is not None, "a head's layout shows only in its tensors"
    prefixes = (
        x for x in ("midlayer.0", "midlayer") if any(name.startswith(f"{x}.") for name in tensors.unread)
    )
    first = next(prefixes, "layers.0")
    later = "midlayer" if first == "midlayer.0" else "layers"
    config, settings = read_head_config(raw_config, tensors, first, target.num_layers)
    block, vocab_size, target_width = config.block, target.vocab_size, target.embedding.shape[1]
    width, is_eagle3 = block.hidden_size, config.method == "eagle3"
    check_fit("vocab_size", block.vocab_size, vocab_size)
    if not is_eagle3 or settings.get("target_hidden_size"):
        check_fit(
            "target_hidden_size" if is_eagle3 else "hidden_size",
            settings.get("target_hidden_size") or width,
            target_width,
        )

    first_block = read_block(
        reader, block, first, input_width=2 * width if is_eagle3 else width, has_input_norm=is_eagle3
    )
    others = [f"{later}.{i}" for i in range(1, len(block.windows))]
    all_read_the_token = is_eagle3 and f"{later}.1.hidden_norm.weight" in tensors
    later_width = 2 * width if all_read_the_token else width
    blocks = (first_block, *(read_block(reader, block, name, input_width=later_width) for name in others))
    vocabulary, copies = read_vocabulary(
        reader, target, width, draft_vocabulary(tensors, settings, vocab_size)
    )

    if is_eagle3:
        count = len(config.aux_layers)
        ends = {
            "fc": reader.linear({"fc": width}, count * target_width),
            "aux_norm": reader.weight("input_norm", count * target_width)
            if settings.get("norm_before_fc")
            else None,
            "aux_norms": tuple(
                reader.weight(f"fc_norm.{i}", target_width) for i in range(count) if settings.get("fc_norm")
            ),
            "state_norm": reader.weight(f"{first}.hidden_norm", width),
            "final_norm": reader.weight("norm", width),
            "later_state_norms": tuple(
                reader.weight(f"{name}.hidden_norm", width) for name in others if all_read_the_token
            ),
        }
    else:
        ends = {"fc": reader.linear({"fc": width}, 2 * width, settings["bias"])}
    harmless = _UNUSED_TENSORS if is_eagle3 else _UNUSED_TENSORS[:2]
    refuse_unread((name for name in reader.unread if not name.startswith(harmless)), "The head")
    return dataclasses.replace(config, target_copies=copies), HeadWeights(blocks=blocks, **vocabulary, **ends)


def mtp_prefix(names: Iterable[str], num_layers: int) -> str:
    """Returns where a model with these tensors keeps its first MTP layer, if it has one."""
    is_mimo = any(name.startswith("model.mtp_layers.") for name in names)
    return _MIMO_LAYER if is_mimo else f"model.layers.{num_layers}"


def read_mtp(
    reader: WeightReader, raw_config: Mapping[str, Any], target: HeadTarget
) -> tuple[HeadConfig, HeadWeights]:
    """Reads the first MTP layer from a model's own checkpoint, under MiMo's names or DeepSeek's."""
    tensors, block = reader.tensors, LlamaConfig.from_dict(raw_config)
    assert tensors is not None, "a head's layout shows only in its tensors"
    if not block.num_mtp_layers:
        raise ValueError("The model has no MTP layers: its config.json sets no num_nextn_predict_layers.")
    vocab_size, width, num_layers = target.vocab_size, target.embedding.shape[1], len(block.windows)
    check_fit("vocab_size", block.vocab_size, vocab_size)
    check_fit("hidden_size", block.hidden_size, width)
    prefix = mtp_prefix(tensors.unread, num_layers)
    is_mimo = prefix == _MIMO_LAYER
    names = (
        ("input_proj", "token_layernorm", "hidden_layernorm", "final_layernorm")
        if is_mimo
        else ("eh_proj", "enorm", "hnorm", "shared_head.norm")
    )
    fc, token_norm, state_norm, final_norm = (f"{prefix}.{name}" for name in names)
    modules = f"{prefix}.embed_tokens", f"{prefix}.shared_head.head"
    vocabulary, copies = read_vocabulary(reader, target, width, None, modules)
    config = HeadConfig(
        method="mtp",
        block=dataclasses.replace(block, windows=(None,)),
        aux_layers=() if Settings(raw_config).flag("mtp_reads_normed_state") else (num_layers,),
        state_first=is_mimo,
        feeds_back_normed=True,
        target_copies=copies,
    )
    weights = HeadWeights(
        **vocabulary,
        fc=reader.linear({fc: width}, 2 * width),
        blocks=(read_block(reader, block, prefix),),
        token_norm=reader.weight(token_norm, width),
        state_norm=reader.weight(state_norm, width),
        final_norm=reader.weight(final_norm, width),
    )
    refuse_unread(name for name in reader.unread if name.startswith(f"{prefix}."))
    return config, weights
