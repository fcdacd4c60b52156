"""Opens a drafter's checkpoint for a caller who has their own target."""

import dataclasses
import os
import weakref
from collections.abc import Mapping
from typing import Any

import jax

from tpu_spec.models import checkpoint
from tpu_spec.models.layers import Linear
from tpu_spec.models.settings import with_overrides
from tpu_spec.models.target_copies import TargetCopy
from tpu_spec.models.weights import WeightReader
from tpu_spec.proposers.adapters import target_weights
from tpu_spec.proposers.block.checkpoint import check_supported
from tpu_spec.proposers.block.config import is_dflash
from tpu_spec.proposers.eagle.checkpoint import HeadTarget


def open_draft(
    name: str | os.PathLike[str],
    embedding: jax.Array,  # [V, Ht]
    lm_head: jax.Array | None,  # [Ht, V]
    num_target_layers: int,
    dtype: Any,
    config: Mapping[str, Any] | None,
) -> tuple[WeightReader, dict[str, Any], HeadTarget]:
    """Returns the arguments of `read_eagle`, `read_mtp` or `read_dflash`."""
    folder = checkpoint.find_folder(name, with_weights=True)
    settings = with_overrides(checkpoint.read_json(folder / "config.json"), config)
    if is_dflash(settings):
        check_supported(folder, settings)
    embedding, lm_head, dtype, mesh = target_weights(embedding, lm_head, dtype)
    target = HeadTarget(
        embedding, None if lm_head is None else Linear(lm_head), len(embedding), num_target_layers
    )
    return WeightReader(checkpoint.Tensors(folder), dtype, jax.default_backend(), mesh), settings, target


def copies_from_given(
    copies: tuple[TargetCopy, ...], target: HeadTarget, embedding: Any, lm_head: Any
) -> tuple[TargetCopy, ...]:
    """Traces a drafter's arrays back to the caller's own, which `open_draft` may have moved to its mesh."""
    for moved, given in ((target.embedding, embedding), (target.lm_head and target.lm_head.weight, lm_head)):
        if moved is not given:
            source = weakref.ref(given)
            traced = (dataclasses.replace(x, source=source) if x.source() is moved else x for x in copies)
            copies = (*traced, TargetCopy(moved, source))
    return copies
