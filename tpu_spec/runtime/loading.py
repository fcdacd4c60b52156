"""Loads a target and its proposer by hub name or folder. Everything that can be refused early is."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tpu_spec.models import checkpoint
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.interface import Model
from tpu_spec.models.llama import build_llama
from tpu_spec.models.weights import LlamaWeights, WeightReader, read_llama
from tpu_spec.proposers import Proposer
from tpu_spec.proposers.eagle.checkpoint import HeadTarget
from tpu_spec.proposers.loading import Draft, plan_proposer
from tpu_spec.text.tokenizer import Tokenizer, find_tokenizer, read_eos_token_ids

Name = str | os.PathLike[str]
DTYPES = ("float32", "bfloat16", "float16")


class Pretrained(NamedTuple):
    model: Model
    proposer: Proposer | None
    tokenizer: Tokenizer | None
    eos_token_ids: tuple[int, ...]


def load_pretrained(
    model: Name,
    draft: Draft,
    draft_config: Mapping[str, Any] | None,
    dtype: Any,
    *,
    mesh: jax.sharding.Mesh | None = None,
    shapes_for: str | None = None,
) -> Pretrained:
    """With `shapes_for`, a platform, no weights are fetched, and the parameters are their shapes there."""
    platform = shapes_for or jax.default_backend()
    reader = WeightReader(None, resolve_dtype(dtype, platform), platform, mesh)
    folder = checkpoint.find_folder(model, with_weights=False)
    config, tokenizer = read_config(folder), find_tokenizer(folder)
    load_proposer = plan_proposer(
        draft, draft_config, model=model, tokenizer=tokenizer, blank=reader, with_weights=shapes_for is None
    )
    if shapes_for is None:
        tensors = checkpoint.Tensors(checkpoint.find_folder(model, with_weights=True))
        reader = dataclasses.replace(reader, tensors=tensors)
    weights = read_llama(reader, config)
    proposer = load_proposer(
        HeadTarget(weights.embedding, weights.lm_head, config.vocab_size, len(config.windows))
    )
    aux_layers = proposer.aux_layers if proposer else ()
    target = build_llama(config, weights, platform=platform, mesh=mesh, aux_layers=aux_layers)
    return Pretrained(target, proposer, tokenizer, read_eos_token_ids(folder, tokenizer))


def read_config(folder: Path) -> LlamaConfig:
    return LlamaConfig.from_dict(checkpoint.read_json(folder / "config.json"))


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
