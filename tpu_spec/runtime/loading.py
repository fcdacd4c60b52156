"""Loads a target and its proposer by hub name or folder. Everything that can be refused early is."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from tpu_spec.models import checkpoint
from tpu_spec.models.checkpoint import Name
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.interface import Model
from tpu_spec.models.llama import build_llama
from tpu_spec.models.weights import WeightReader, read_llama, resolve_dtype
from tpu_spec.proposers import Proposer
from tpu_spec.proposers.loading import Draft, plan_proposer
from tpu_spec.proposers.vocabulary import HeadTarget
from tpu_spec.text.tokenizer import Tokenizer, find_tokenizer, read_eos_token_ids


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
    plan = plan_proposer(draft, draft_config, model=model, tokenizer=tokenizer, with_weights=not shapes_for)
    if shapes_for is None:
        reader = dataclasses.replace(reader, tensors=checkpoint.open_tensors(model))
    weights = read_llama(reader, config)
    proposer = plan.load(reader, HeadTarget.of(config, weights))
    aux_layers = proposer.aux_layers if proposer else ()
    target = build_llama(config, weights, platform=platform, mesh=mesh, aux_layers=aux_layers)
    return Pretrained(target, proposer, tokenizer, read_eos_token_ids(folder, tokenizer))


def read_config(name: Name) -> LlamaConfig:
    return LlamaConfig.from_dict(checkpoint.read_config(name))
