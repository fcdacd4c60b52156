"""Loads a target and its proposer by hub name or folder. Everything that can be refused early is."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tpu_spec.models import checkpoint, head_checkpoint
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.head_checkpoint import HeadTarget
from tpu_spec.models.head_outline import outline_from_config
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
    model: Name,
    draft: Name | Proposer | None,
    draft_config: Mapping[str, Any] | None,
    dtype: Any,
    *,
    mesh: jax.sharding.Mesh | None = None,
    shapes_for: str | None = None,
) -> Pretrained:
    """With `shapes_for`, a platform, no weights are fetched, and the parameters are their shapes there."""
    platform = shapes_for or jax.default_backend()
    loader = _Loader(WeightReader(None, resolve_dtype(dtype, platform), platform, mesh), shapes_for is None)
    folder = checkpoint.find_folder(model, with_weights=False)
    config, tokenizer = read_config(folder), find_tokenizer(folder)
    load_proposer = loader.plan_proposer(model, tokenizer, draft, draft_config)
    weights = read_llama(loader.reader_for(model), config)
    proposer = load_proposer(
        HeadTarget(weights.embedding, weights.lm_head, config.vocab_size, len(config.windows))
    )
    aux_layers = proposer.aux_layers if proposer else ()
    target = build_llama(config, weights, platform=platform, mesh=mesh, aux_layers=aux_layers)
    return Pretrained(target, proposer, tokenizer, read_eos_token_ids(folder, tokenizer))


@dataclasses.dataclass(frozen=True)
class _Loader:
    blank: WeightReader
    with_weights: bool

    def reader_for(self, name: Name, settings: Mapping[str, Any] | None = None) -> WeightReader:
        """`settings` is a draft's configuration, from which its layout is guessed if it has no weights."""
        folder = checkpoint.find_folder(name, with_weights=self.with_weights)
        if self.with_weights:
            return dataclasses.replace(self.blank, tensors=checkpoint.Tensors(folder))
        if settings is None:
            return self.blank
        return dataclasses.replace(self.blank, tensors=outline_from_config(folder, settings))

    def plan_proposer(
        self, model: Name, tokenizer: Tokenizer | None, draft: Any, overrides: Mapping[str, Any] | None
    ) -> Callable[[HeadTarget], Proposer | None]:
        """Checks what it can before the target's weights are read, and returns the rest of the work."""
        if not isinstance(overrides, Mapping | None):
            raise ValueError(f"draft_config must map settings to values, not {overrides!r}.")
        if draft is None or draft == "ngram" or isinstance(draft, Proposer):
            if overrides:
                raise ValueError(
                    f"draft_config is for a draft that is loaded from a checkpoint, not {draft=}."
                )
            return lambda _: NgramProposer() if draft == "ngram" else draft
        name = model if draft == "mtp" else draft
        folder = checkpoint.find_folder(name, with_weights=False)
        settings = checkpoint.read_json(folder / "config.json") | dict(overrides or {})
        if draft == "mtp":
            return functools.partial(
                self._head, head_checkpoint.read_mtp, self.reader_for(name, settings), settings
            )
        if tokenizer and (drafts := find_tokenizer(folder)) and not tokenizer.has_same_tokens(drafts):
            raise ValueError(
                f"The draft {os.fspath(draft)!r} has another tokenizer than the model."
                " Use one of the same family, or 'ngram'."
            )
        reader = self.reader_for(name, settings)
        if head_checkpoint.is_head(reader.tensors):
            return functools.partial(self._head, head_checkpoint.read_eagle, reader, settings)
        config, where = LlamaConfig.from_dict(settings), self._where
        return lambda _: DraftModelProposer(build_llama(config, read_llama(reader, config), **where))

    def _head(
        self, read: Any, reader: WeightReader, settings: Mapping[str, Any], target: HeadTarget
    ) -> Proposer:
        return EagleSpeculator(*read(reader, settings, target), **self._where)

    @property
    def _where(self) -> dict[str, Any]:
        return {"platform": self.blank.platform, "mesh": self.blank.mesh}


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
