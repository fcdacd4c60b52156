"""Turns a `draft=` value into a proposer."""

import dataclasses
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from tpu_spec.models import checkpoint
from tpu_spec.models.checkpoint import Name
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.linear import Linear
from tpu_spec.models.llama import build_llama
from tpu_spec.models.settings import Settings
from tpu_spec.models.target_copies import TargetCopy
from tpu_spec.models.weights import WeightReader, read_llama, resolve_dtype
from tpu_spec.proposers.adapters import target_weights
from tpu_spec.proposers.block.checkpoint import check_supported, read_dflash
from tpu_spec.proposers.block.config import is_dflash
from tpu_spec.proposers.block.proposer import DFlashSpeculator
from tpu_spec.proposers.draft_model import DraftModelProposer
from tpu_spec.proposers.eagle.checkpoint import is_head, read_eagle, read_mtp, usual_tensors
from tpu_spec.proposers.eagle.proposer import EagleSpeculator
from tpu_spec.proposers.hybrid import HybridProposer
from tpu_spec.proposers.interface import Proposer
from tpu_spec.proposers.lookup.ngram import NgramProposer
from tpu_spec.proposers.lookup.suffix import SuffixProposer
from tpu_spec.proposers.vocabulary import HeadTarget
from tpu_spec.text.tokenizer import Tokenizer, find_tokenizer

Draft = Name | Proposer | Sequence[Name | Proposer] | None

_SUFFIX_SETTINGS = tuple(field.name for field in dataclasses.fields(SuffixProposer))
_NESTED = ("eagle_config", "dflash_config", "transformer_layer_config")
_SPECULATORS_TYPES = ("eagle3", "dflash", "dspark")


class DraftCheckpoint(NamedTuple):
    kind: str  # "eagle", "mtp", "block", or "model" for a whole language model
    settings: dict[str, Any]  # its config.json, with `draft_config`
    tensors: checkpoint.Tensors | None

    def load(self, reader: WeightReader, target: HeadTarget) -> Proposer:
        reader = dataclasses.replace(reader, tensors=self.tensors)
        where: dict[str, Any] = {"platform": reader.platform, "mesh": reader.mesh}
        if self.kind == "model":
            config = LlamaConfig.from_dict(self.settings)
            return DraftModelProposer(build_llama(config, read_llama(reader, config), **where))
        if self.kind == "block":
            return DFlashSpeculator(*read_dflash(reader, self.settings, target), **where)
        read = read_mtp if self.kind == "mtp" else read_eagle
        return EagleSpeculator(*read(reader, self.settings, target), **where)


class DraftPlan(NamedTuple):
    """A `draft=` value, checked as far as it can be before the target's weights are read."""

    lookup: SuffixProposer | None
    drafter: Proposer | DraftCheckpoint | None

    def load(self, reader: WeightReader, target: Any) -> Proposer | None:
        """`reader` gives the dtype and the devices. `target` is a `HeadTarget`, which only a head needs."""
        lookup, drafter = self
        if isinstance(drafter, DraftCheckpoint):
            drafter = drafter.load(reader, target)
        return HybridProposer(lookup, drafter) if lookup and drafter else lookup or drafter


def load_proposer(
    draft: Draft,
    draft_config: Mapping[str, Any] | None = None,
    *,
    embedding: Any = None,  # [>=V, H]
    lm_head: Any = None,  # [H, >=V]
    num_target_layers: int | None = None,
    vocab_size: int | None = None,
    model: Name | None = None,
    dtype: Any = None,
) -> Proposer | None:
    """Loads a drafter for a target of your own, and checks that it fits. A lookup needs only `draft`.

    Args:
        draft: as in `Engine.from_pretrained`.
        draft_config: settings that replace those in the draft's `config.json`.
        embedding: the target's, as a JAX array or a torch tensor. A head without its own shares it.
        lm_head: the target's, likewise. None if it is the embedding.
        num_target_layers: how many layers the target has.
        vocab_size: by default the embedding's rows.
        model: the target's Hugging Face Hub name or folder, for the draft "mtp".
        dtype: by default that of `lm_head`, or of `embedding`.
    """
    plan, platform = plan_proposer(draft, draft_config, model=model), jax.default_backend()
    kind = plan.drafter.kind if isinstance(plan.drafter, DraftCheckpoint) else None
    if kind is None or (kind == "model" and embedding is None):
        return plan.load(WeightReader(None, kind and resolve_dtype(dtype, platform), platform), None)
    if embedding is None or num_target_layers is None:
        raise ValueError(f"{draft=} needs the target's embedding and num_target_layers.")
    table, head, dtype, mesh = target_weights(embedding, lm_head, dtype)
    sizes = vocab_size or len(table), num_target_layers
    target = HeadTarget(table, None if head is None else Linear(head), *sizes)
    proposer = plan.load(WeightReader(None, dtype, platform, mesh), target)
    assert proposer is not None
    # The arrays may have been moved to the drafter's mesh, and a weight update knows only the caller's own.
    for moved, given in ((table, embedding), (head, lm_head)):
        if moved is not given:
            source, copies = weakref.ref(given), proposer.target_copies
            traced = (dataclasses.replace(x, source=source) if x.source() is moved else x for x in copies)
            proposer.target_copies = (*traced, TargetCopy(moved, source))
    return proposer


def plan_proposer(
    draft: Draft,
    overrides: Mapping[str, Any] | None,
    *,
    model: Name | None,
    tokenizer: Tokenizer | None = None,
    with_weights: bool = True,
) -> DraftPlan:
    """Without weights, the proposer's parameters will be their shapes."""
    if not isinstance(overrides, Mapping | None):
        raise ValueError(f"draft_config must map settings to values, not {overrides!r}.")
    settings = dict(overrides or {})
    lookup, drafter = split_draft(draft)
    if lookup == "suffix":
        if drafter is None and "sure_match" in settings:
            raise ValueError("draft_config has sure_match, which needs a second drafter: ['suffix', HEAD].")
        lookup = SuffixProposer(**{name: settings.pop(name) for name in _SUFFIX_SETTINGS if name in settings})
    if drafter is None or drafter == "ngram" or isinstance(drafter, Proposer):
        if settings:
            raise ValueError(f"draft_config has {next(iter(settings))}, which does not apply to {draft=}.")
        return DraftPlan(lookup, NgramProposer() if drafter == "ngram" else drafter)
    if misplaced := [key for key in _SUFFIX_SETTINGS if key in settings]:
        raise ValueError(f"draft_config has {misplaced[0]}, which applies only to the draft 'suffix'.")
    if drafter != "mtp":
        return DraftPlan(lookup, _open_checkpoint(drafter, settings, tokenizer, with_weights))
    if model is None:
        raise ValueError("The draft 'mtp' needs model=, the name or folder of the target.")
    return DraftPlan(lookup, _open_checkpoint(model, settings, None, with_weights)._replace(kind="mtp"))


def split_draft(draft: Any) -> tuple[Any, Any]:
    """Returns the suffix lookup and the other drafter. Either may be None."""
    parts = [] if draft is None else list(draft) if isinstance(draft, list | tuple) else [draft]
    lookups = [part for part in parts if part == "suffix" or isinstance(part, SuffixProposer)]
    others = [part for part in parts if part not in lookups]
    is_known = all(isinstance(part, str | os.PathLike | Proposer) for part in parts)
    if not is_known or len(lookups) > 1 or len(others) > 1 or (draft is not None and not parts):
        raise ValueError(
            f"{draft=} must be a name, a folder or a Proposer, or a list of 'suffix' and one of those."
        )
    return next(iter(lookups), None), next(iter(others), None)


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns a draft's config with the caller's `draft_config` in it.

    An object such as `eagle_config` is merged into the config's own. Any other key also replaces its
    namesakes inside those objects.
    """
    merged = dict(config)
    for name, value in (overrides or {}).items():
        holders = [key for key in _NESTED if isinstance(merged.get(key), Mapping) and name in merged[key]]
        if name in _NESTED and value and all(isinstance(x, Mapping) for x in (value, merged.get(name))):
            value = {**merged[name], **value}
        # At the top level the layer ids count otherwise than nested ones, and already take precedence.
        if name == "eagle_aux_hidden_state_layer_ids":
            holders = []
        merged |= {key: {**merged[key], name: value} for key in holders}
        if name in merged or not holders:
            merged[name] = value
    return merged


def _open_checkpoint(
    name: Name, overrides: Mapping[str, Any], tokenizer: Tokenizer | None, with_weights: bool
) -> DraftCheckpoint:
    folder = checkpoint.find_folder(name, with_weights=False)
    settings = with_overrides(checkpoint.read_config(folder), overrides)
    Settings(settings, "The draft's config.json").choice(
        "speculators_model_type", "eagle3", _SPECULATORS_TYPES
    )
    if tokenizer and (own := find_tokenizer(folder)) and not tokenizer.has_same_tokens(own):
        raise ValueError(
            f"The draft {os.fspath(name)!r} has another tokenizer than the model."
            " Use one of the same family, or 'ngram'."
        )
    if is_block := is_dflash(settings):
        check_supported(folder, settings)
    tensors: checkpoint.Tensors | None
    if with_weights:
        tensors = checkpoint.open_tensors(name)
    elif checkpoint.has_weights(folder):
        names = checkpoint.Tensors(folder).unread  # of the two maps of ids, only d2t makes sense as zeros
        tensors = checkpoint.TensorNames(names | {"d2t"} if "t2d" in names else names)
    else:
        tensors = None if is_block else usual_tensors(settings)
    return DraftCheckpoint(
        "block" if is_block else "eagle" if is_head(tensors) else "model", settings, tensors
    )
