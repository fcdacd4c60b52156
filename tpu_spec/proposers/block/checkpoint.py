"""Reads a DFlash or DSpark drafter's tensors, and checks that it fits its target."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tpu_spec.models import parallel
from tpu_spec.models.checkpoint import TensorNames
from tpu_spec.models.weights import WeightReader, read_block, refuse_unread
from tpu_spec.proposers.block.config import check_variant, read_dflash_config
from tpu_spec.proposers.block.model import DFlashConfig, DFlashWeights
from tpu_spec.proposers.vocabulary import HeadTarget, check_fit, draft_vocabulary, read_vocabulary

_UNUSED_TENSORS = ("verifier_", "t2d", "d2t", "confidence_head.")
_MARKOV = "markov_head.markov_w"


def check_supported(folder: Path, config: Mapping[str, Any]) -> None:
    """Needs no weights, so that it can come before their download."""
    check_variant(config)
    if (folder / "mask_embedding.pt").exists():
        raise ValueError(f"{folder} has a mask_embedding.pt, which is not supported.")


def read_dflash(
    reader: WeightReader, raw_config: Mapping[str, Any], target: HeadTarget
) -> tuple[DFlashConfig, DFlashWeights]:
    """A `reader` without tensors gives the shapes of what the config's format usually stores."""
    config, sizes = read_dflash_config(raw_config, target.num_layers)
    shape, vocab_size, target_width = config.block, target.vocab_size, target.embedding.shape[1]
    width, is_reduced = shape.hidden_size, sizes.draft_vocab_size not in (None, vocab_size)
    check_fit("vocab_size", shape.vocab_size, vocab_size)
    check_fit("target_hidden_size", sizes.target_hidden_size, target_width)
    tensors = reader.tensors
    if tensors is None:
        stored = {"embed_tokens.weight": sizes.has_own_vocabulary, "d2t": is_reduced}
        stored["lm_head.weight"] = sizes.has_own_vocabulary or is_reduced
        tensors = TensorNames(name for name, is_stored in stored.items() if is_stored)
        reader = dataclasses.replace(reader, tensors=tensors)

    settings = {**raw_config, "draft_vocab_size": sizes.draft_vocab_size}
    target_ids = draft_vocabulary(tensors, settings, vocab_size)
    vocabulary, copies = read_vocabulary(reader, target, width, target_ids)
    columns = reader.split(vocab_size if target_ids is None else len(target_ids))

    layers = [f"layers.{i}" for i in range(len(shape.windows))]
    keys, rank = parallel.split_heads(shape, reader.mesh)[1], sizes.markov_rank
    fc_outputs = width if width % parallel.num_chips(reader.mesh) else reader.split(width)
    weights = DFlashWeights(
        **vocabulary,
        fc=reader.linear({"fc": fc_outputs}, len(config.taps) * target_width),
        context_norm=reader.weight("hidden_norm", width),
        blocks=tuple(read_block(reader, shape, layer) for layer in layers),
        context_kv=tuple(
            reader.linear({f"{layer}.self_attn.{x}_proj": keys for x in "kv"}, width, shape.has_qkv_bias)
            for layer in layers
        ),
        final_norm=reader.weight("norm", width),
        markov_in=reader.embedding(f"{_MARKOV}1", vocab_size, rank) if rank else None,
        markov_out=reader.linear({f"{_MARKOV}2": columns}, rank) if rank else None,
    )
    refuse_unread((name for name in reader.unread if not name.startswith(_UNUSED_TENSORS)), "The drafter")
    return dataclasses.replace(config, target_copies=copies), weights
