"""Turns a `draft=` value into a proposer."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tpu_spec.models import checkpoint
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.llama import build_llama
from tpu_spec.models.settings import Settings, with_overrides
from tpu_spec.models.weights import WeightReader, read_llama
from tpu_spec.proposers.block.checkpoint import check_supported, read_dflash
from tpu_spec.proposers.block.config import is_dflash
from tpu_spec.proposers.block.proposer import DFlashSpeculator
from tpu_spec.proposers.draft_model import DraftModelProposer
from tpu_spec.proposers.eagle.checkpoint import HeadTarget, is_head, read_eagle, read_mtp
from tpu_spec.proposers.eagle.head_outline import outline_from_config
from tpu_spec.proposers.eagle.proposer import EagleSpeculator
from tpu_spec.proposers.hybrid import HybridProposer
from tpu_spec.proposers.interface import Proposer
from tpu_spec.proposers.lookup.ngram import NgramProposer
from tpu_spec.proposers.lookup.suffix import SuffixProposer
from tpu_spec.text.tokenizer import Tokenizer, find_tokenizer

Name = str | os.PathLike[str]
Draft = Name | Proposer | Sequence[Name | Proposer] | None
Plan = Callable[[HeadTarget], Proposer | None]

_SUFFIX_SETTINGS = tuple(field.name for field in dataclasses.fields(SuffixProposer))
_SPECULATORS_TYPES = ("eagle3", "dflash", "dspark")


def plan_proposer(
    draft: Draft,
    overrides: Mapping[str, Any] | None,
    *,
    model: Name,
    tokenizer: Tokenizer | None,
    blank: WeightReader,
    with_weights: bool,
) -> Plan:
    """Checks what it can before the target's weights are read, and returns the rest of the work.

    `blank` is a reader without tensors. Without weights, the proposer's parameters are their shapes.
    """
    if not isinstance(overrides, Mapping | None):
        raise ValueError(f"draft_config must map settings to values, not {overrides!r}.")
    settings = dict(overrides or {})
    lookup, drafter = _split(draft)
    if lookup == "suffix":
        if drafter is None and "sure_match" in settings:
            raise ValueError("draft_config has sure_match, which needs a second drafter: ['suffix', HEAD].")
        lookup = SuffixProposer(**{name: settings.pop(name) for name in _SUFFIX_SETTINGS if name in settings})
    load: Plan
    if drafter is None or drafter == "ngram" or isinstance(drafter, Proposer):
        if settings:
            raise ValueError(f"draft_config has {next(iter(settings))}, which does not apply to {draft=}.")

        def load(_: HeadTarget) -> Proposer | None:
            return NgramProposer() if drafter == "ngram" else drafter
    else:
        load = _plan_checkpoint(drafter, settings, model, tokenizer, blank, with_weights)

    def combine(target: HeadTarget) -> Proposer | None:
        loaded = load(target)
        return HybridProposer(lookup, loaded) if lookup and loaded else lookup or loaded

    return combine


def _split(draft: Any) -> tuple[Any, Any]:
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


def _plan_checkpoint(
    draft: Name,
    overrides: Mapping[str, Any],
    model: Name,
    tokenizer: Tokenizer | None,
    blank: WeightReader,
    with_weights: bool,
) -> Plan:
    name = model if draft == "mtp" else draft
    folder = checkpoint.find_folder(name, with_weights=False)
    if misplaced := [key for key in _SUFFIX_SETTINGS if key in overrides]:
        raise ValueError(f"draft_config has {misplaced[0]}, which applies only to the draft 'suffix'.")
    settings = with_overrides(checkpoint.read_json(folder / "config.json"), overrides)
    Settings(settings, "The draft's config.json").choice(
        "speculators_model_type", "eagle3", _SPECULATORS_TYPES
    )
    if (
        draft != "mtp"
        and tokenizer
        and (own := find_tokenizer(folder))
        and not tokenizer.has_same_tokens(own)
    ):
        raise ValueError(
            f"The draft {os.fspath(draft)!r} has another tokenizer than the model."
            " Use one of the same family, or 'ngram'."
        )
    is_block_drafter = draft != "mtp" and is_dflash(settings)
    if is_block_drafter:
        check_supported(folder, settings)
    tensors: checkpoint.Tensors | None = None
    if with_weights:
        tensors = checkpoint.Tensors(checkpoint.find_folder(name, with_weights=True))
    elif checkpoint.has_weights(folder) or not is_block_drafter:
        tensors = outline_from_config(folder, settings)
    reader = dataclasses.replace(blank, tensors=tensors)
    where: dict[str, Any] = {"platform": blank.platform, "mesh": blank.mesh}
    if is_block_drafter:
        return lambda target: DFlashSpeculator(*read_dflash(reader, settings, target), **where)
    if draft == "mtp" or is_head(tensors):
        read = read_mtp if draft == "mtp" else read_eagle
        return lambda target: EagleSpeculator(*read(reader, settings, target), **where)
    config = LlamaConfig.from_dict(settings)
    return lambda _: DraftModelProposer(build_llama(config, read_llama(reader, config), **where))
