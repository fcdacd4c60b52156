"""Loads a target and its proposer by hub name or folder. Everything that can be refused early is."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tpu_spec.models import checkpoint
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.head_checkpoint import is_head
from tpu_spec.models.interface import Model
from tpu_spec.models.llama import build_llama
from tpu_spec.models.tokenizer import Tokenizer, find_tokenizer, read_eos_token_ids
from tpu_spec.models.weights import LlamaWeights, WeightReader, read_llama
from tpu_spec.proposers import DraftModelProposer, EagleSpeculator, NgramProposer, Proposer

Name = str | os.PathLike[str]
DTYPES = ("float32", "bfloat16", "float16")


class Pretrained(NamedTuple):
    model: Model
    proposer: Proposer | None
    tokenizer: Tokenizer | None
    eos_token_ids: tuple[int, ...]


def load_pretrained(
    model: Name, draft: Name | Proposer | None, draft_config: Mapping[str, Any] | None, dtype: Any
) -> Pretrained:
    platform = jax.default_backend()
    dtype = resolve_dtype(dtype, platform)
    folder = checkpoint.find_folder(model, with_weights=False)
    config, tokenizer = read_config(folder), find_tokenizer(folder)
    if draft is None or draft == "ngram" or isinstance(draft, Proposer):
        if draft_config:
            raise ValueError(
                f"draft_config is for a draft that is loaded from a checkpoint, not for {draft=}."
            )
    elif draft != "mtp":
        drafts_tokenizer = find_tokenizer(checkpoint.find_folder(draft, with_weights=False))
        if tokenizer and drafts_tokenizer and not tokenizer.has_same_tokens(drafts_tokenizer):
            raise ValueError(
                f"The draft {os.fspath(draft)!r} has another tokenizer than the model."
                " Use one of the same family, or 'ngram'."
            )
    weights = read_weights(model, config, dtype)
    load_head = functools.partial(
        EagleSpeculator.from_pretrained,
        embedding=weights.embedding,
        lm_head=weights.lm_head and weights.lm_head.weight,
        num_target_layers=len(config.windows),
        dtype=dtype,
        config=draft_config,
    )

    proposer: Proposer | None
    if draft is None or isinstance(draft, Proposer):
        proposer = draft
    elif draft == "ngram":
        proposer = NgramProposer()
    elif draft == "mtp":
        proposer = load_head(model, method="mtp")
    elif is_head(checkpoint.Tensors(draft := checkpoint.find_folder(draft, with_weights=True))):
        proposer = load_head(draft)
    else:
        drafts_config = read_config(draft, draft_config)
        proposer = DraftModelProposer(
            build_llama(drafts_config, read_weights(draft, drafts_config, dtype), platform=platform)
        )
    target = build_llama(
        config, weights, platform=platform, aux_layers=proposer.aux_layers if proposer else ()
    )
    return Pretrained(target, proposer, tokenizer, read_eos_token_ids(folder, tokenizer))


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> LlamaConfig:
    return LlamaConfig.from_dict(checkpoint.read_json(folder / "config.json") | dict(overrides or {}))


def read_weights(name: Name, config: LlamaConfig, dtype: Any) -> LlamaWeights:
    tensors = checkpoint.Tensors(checkpoint.find_folder(name, with_weights=True))
    return read_llama(WeightReader(tensors, dtype, jax.default_backend()), config)


def resolve_dtype(dtype: Any, platform: str) -> Any:
    if dtype is None:
        return jnp.dtype("float32" if platform == "cpu" else "bfloat16")
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = str(dtype).removeprefix("torch.")
    if name not in DTYPES or (platform, name) == ("tpu", "float16"):
        raise ValueError(f"{dtype=} must be float32, bfloat16 or, off a TPU, float16.")
    return jnp.dtype(name)
