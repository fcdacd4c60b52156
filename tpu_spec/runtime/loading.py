"""Loads a target and its proposer by hub name or folder. Everything that can be refused early is."""

import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tpu_spec.models import checkpoint, llama
from tpu_spec.models.interface import Model
from tpu_spec.models.tokenizer import Tokenizer, find_tokenizer, read_eos_token_ids
from tpu_spec.proposers import DraftModelProposer, NgramProposer, Proposer

Name = str | os.PathLike[str]
DTYPES = ("float32", "bfloat16", "float16")


class Pretrained(NamedTuple):
    model: Model
    proposer: Proposer | None
    tokenizer: Tokenizer | None
    eos_token_ids: tuple[int, ...]


def load_pretrained(model: Name, draft: Name | Proposer | None, dtype: Any) -> Pretrained:
    platform = jax.default_backend()
    dtype = resolve_dtype(dtype, platform)
    folder = checkpoint.find_folder(model, with_weights=False)
    config, tokenizer = llama.read_config(folder), find_tokenizer(folder)
    proposer: Proposer | None
    if draft is None or isinstance(draft, Proposer):
        proposer = draft
    elif draft == "ngram":
        proposer = NgramProposer()
    else:
        proposer = _load_draft_model(draft, tokenizer, dtype, platform)
    target = llama.build_llama(
        config, checkpoint.find_folder(model, with_weights=True), dtype=dtype, platform=platform
    )
    return Pretrained(target, proposer, tokenizer, read_eos_token_ids(folder, tokenizer))


def _load_draft_model(draft: Name, target_tokenizer: Tokenizer | None, dtype: Any, platform: str) -> Proposer:
    folder = checkpoint.find_folder(draft, with_weights=False)
    config, tokenizer = llama.read_config(folder), find_tokenizer(folder)
    if tokenizer and target_tokenizer and not tokenizer.has_same_tokens(target_tokenizer):
        raise ValueError(
            f"The draft {os.fspath(draft)!r} has another tokenizer than the model. Use one of the same family, or 'ngram'."
        )
    folder = checkpoint.find_folder(draft, with_weights=True)
    return DraftModelProposer(llama.build_llama(config, folder, dtype=dtype, platform=platform))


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
