"""Reads a head from a published EAGLE, EAGLE-3 or MTP checkpoint, and checks that it fits its target."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from tpu_spec.models import parallel
from tpu_spec.models.checkpoint import Tensors
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.layers import Linear
from tpu_spec.models.settings import Settings
from tpu_spec.models.target_copies import TargetCopy, copy_rows
from tpu_spec.models.weights import WeightReader, read_block, refuse_unread
from tpu_spec.proposers.eagle.config import read_head_config
from tpu_spec.proposers.eagle.model import HeadConfig, HeadWeights

# What training keeps beside a head, and norms that the config may turn off.
_UNUSED_TENSORS = ("verifier_", "t2d", "input_norm.weight", "fc_norm.")
_MIMO_LAYER = "model.mtp_layers.0"


class HeadTarget(NamedTuple):
    """What a head needs to know of its target, or may share with it."""

    embedding: jax.Array  # [>=V, Ht]
    lm_head: Linear | None  # None when it is the embedding
    vocab_size: int
    num_layers: int


def is_head(tensors: Tensors | None) -> bool:
    names = tensors.unread if tensors else ()
    return any(name.startswith(("fc.", "midlayer.")) or ".hidden_norm." in name for name in names)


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
    if "embed_tokens.weight" in tensors:
        embedding = reader.embedding("embed_tokens", vocab_size, width)
    else:
        embedding = shared("embed_tokens", target.embedding, width, target_width)
    target_ids = draft_vocabulary(tensors, settings, vocab_size)
    columns = reader.split(vocab_size if target_ids is None else len(target_ids))
    if "lm_head.weight" in tensors:
        lm_head: Linear | None = reader.linear({"lm_head": columns}, width)
    else:
        rows, copies = target_rows(reader, target, target_ids, embedding)
        lm_head = shared("lm_head", rows, width, target_width)
        config = dataclasses.replace(config, target_copies=copies)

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
    outside = columns.width * len(columns.parts)
    index = None if target_ids is None else reader.integers(draft_index(target_ids, vocab_size, outside))
    return config, HeadWeights(embedding=embedding, blocks=blocks, lm_head=lm_head, draft_index=index, **ends)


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
    own_embedding, own_lm_head = f"{prefix}.embed_tokens", f"{prefix}.shared_head.head"
    embedding = (
        reader.embedding(own_embedding, vocab_size, width)
        if f"{own_embedding}.weight" in tensors
        else target.embedding
    )
    lm_head, copies = (
        (reader.linear({own_lm_head: reader.split(vocab_size)}, width), ())
        if f"{own_lm_head}.weight" in tensors
        else target_rows(reader, target, None, embedding)
    )
    config = HeadConfig(
        method="mtp",
        block=dataclasses.replace(block, windows=(None,)),
        aux_layers=() if Settings(raw_config).flag("mtp_reads_normed_state") else (num_layers,),
        state_first=is_mimo,
        feeds_back_normed=True,
        target_copies=copies,
    )
    weights = HeadWeights(
        embedding=embedding,
        fc=reader.linear({fc: width}, 2 * width),
        blocks=(read_block(reader, block, prefix),),
        lm_head=lm_head,
        token_norm=reader.weight(token_norm, width),
        state_norm=reader.weight(state_norm, width),
        final_norm=reader.weight(final_norm, width),
    )
    refuse_unread(name for name in reader.unread if name.startswith(f"{prefix}."))
    return config, weights


def target_rows(
    reader: WeightReader, target: HeadTarget, target_ids: np.ndarray | None, embedding: jax.Array
) -> tuple[Linear | None, tuple[TargetCopy, ...]]:
    """Returns the target's LM head for these ids, and how it was copied if it had to be.

    None means that the head's `embedding` is just that.
    """
    if target_ids is None:
        if target.lm_head.weight.dtype == reader.dtype if target.lm_head else embedding is target.embedding:
            return target.lm_head, ()
        target_ids = np.arange(target.vocab_size)
    part = jax.ShapeDtypeStruct(
        (target.embedding.shape[1], reader.split(len(target_ids)).width), reader.dtype
    )
    like: Any = parallel.joined(part, reader.mesh, 1)
    if not reader.has_values:
        return Linear(like), ()
    ids = reader.integers(np.resize(target_ids, like.shape[1]).astype(np.int32))
    source = target.lm_head.weight if target.lm_head else target.embedding
    copy = copy_rows(source, ids, like, is_embedding=target.lm_head is None)
    return Linear(copy.array), (copy,)


def draft_index(target_ids: np.ndarray, vocab_size: int, outside: int) -> np.ndarray:  # i32[V]
    index = np.full(vocab_size, outside, np.int32)
    index[target_ids] = np.arange(len(target_ids))
    return index


def draft_vocabulary(tensors: Tensors, settings: Mapping[str, Any], vocab_size: int) -> np.ndarray | None:
    """Returns the target id of each draft id, or None if they are the same."""
    is_reduced = "speculators_model_type" in settings and ("d2t" in tensors or "t2d" in tensors)
    size = settings.get("draft_vocab_size") or (min(32_000, vocab_size) if is_reduced else vocab_size)
    if "d2t" not in tensors and size == vocab_size:
        return None
    if "d2t" not in tensors and "t2d" in tensors:
        name, target_ids = "t2d", np.flatnonzero(tensors.read("t2d", (vocab_size,), is_weight=False))
    else:  # d2t holds offsets
        offsets = tensors.read("d2t", (size,), is_weight=False).astype(np.int64)
        name, target_ids = "d2t", np.arange(size) + offsets
    if len(np.unique(target_ids)) != size or not 0 <= target_ids.min() <= target_ids.max() < vocab_size:
        raise ValueError(
            f"{name} must map {size} draft ids to different ids in the target's vocabulary of {vocab_size}."
        )
    return None if np.array_equal(target_ids, np.arange(vocab_size)) else target_ids


def check_fit(name: str, value: int, target_value: int) -> None:
    if value != target_value:
        raise ValueError(
            f"The head has {name}={value}, but its target has {target_value}. It was made for another model."
        )


def shared(name: str, weights: Any, width: int, target_width: int) -> Any:
    if width != target_width:
        raise ValueError(
            f"The head has no {name}, and at width {width} cannot share the target's, of {target_width}."
        )
    return weights
