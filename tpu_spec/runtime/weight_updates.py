"""Reads and checks the new weights of `Engine.update_weights`. Nothing here changes the engine."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from tpu_spec.metadata import tensors
from tpu_spec.models import checkpoint
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.head_checkpoint import HeadTarget
from tpu_spec.models.weights import LlamaWeights, WeightReader, read_llama
from tpu_spec.proposers.loading import Draft, plan_proposer
from tpu_spec.runtime.loading import Name, read_config, resolve_dtype
from tpu_spec.runtime.programs import Programs

# How a draft was saved, which says nothing about what it computes.
_INCIDENTAL_KEYS = {"_name_or_path", "dtype", "torch_dtype", "transformers_version", "speculators_version"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpoints:
    """What `Engine.from_pretrained` loaded, so that other checkpoints of the same shape can be."""

    config: LlamaConfig
    blank: WeightReader
    drafts: list[Any]  # the parts of `draft=`
    draft_config: Mapping[str, Any] | None
    draft_settings: Mapping[str, Any] | None  # the draft's config.json, if it has one

    @classmethod
    def of(
        cls,
        model: Name,
        draft: Draft,
        draft_config: Mapping[str, Any] | None,
        dtype: Any,
        mesh: jax.sharding.Mesh | None,
    ) -> Self:
        platform = jax.default_backend()
        drafts: list[Any] = list(draft) if isinstance(draft, list | tuple) else [draft]
        return cls(
            config=read_config(checkpoint.find_folder(model, with_weights=False)),
            blank=WeightReader(None, resolve_dtype(dtype, platform), platform, mesh),
            drafts=drafts,
            draft_config=draft_config,
            draft_settings=next((_settings_of(part) for part in drafts if _is_checkpoint(part)), None),
        )

    def read_target(self, source: Name | Mapping[str, Any]) -> LlamaWeights:
        stored: checkpoint.Tensors
        if isinstance(source, Mapping):
            arrays: dict[str, Any] = {name: _OnHost(array) for name, array in source.items()}
            stored = checkpoint.TensorsInMemory(arrays)
        else:
            config = read_config(checkpoint.find_folder(source, with_weights=False))
            _check_same(source, vars(config), vars(self.config))
            stored = checkpoint.Tensors(checkpoint.find_folder(source, with_weights=True))
        return read_llama(dataclasses.replace(self.blank, tensors=stored), self.config)

    def read_draft(self, source: Name, target: LlamaWeights) -> Any:
        """For "mtp", `source` is a whole model."""
        if "mtp" not in self.drafts:
            if self.draft_settings is None:
                raise ValueError("draft is a folder, but this engine's drafter was not loaded from one.")
            _check_same(source, _settings_of(source), self.draft_settings)
        load = plan_proposer(
            [source if _is_checkpoint(part) else part for part in self.drafts],
            self.draft_config,
            model=source,
            tokenizer=None,
            blank=self.blank,
            with_weights=True,
        )
        sizes = self.config.vocab_size, len(self.config.windows)
        proposer = load(HeadTarget(target.embedding, target.lm_head, *sizes))
        assert proposer is not None
        return proposer.params


def updated_weights(
    programs: Programs, current: list[jax.Array], checkpoints: Checkpoints | None, target: Any, draft: Any
) -> list[jax.Array]:
    """Returns what replaces `current`, which is in the order of `Programs.weights`."""
    if target is None and draft is None:
        raise ValueError("update_weights needs the target's weights, draft=, or both.")
    if checkpoints is None and (_is_name(target) or _is_name(draft)):
        raise ValueError("Only an engine from from_pretrained can read a folder. Pass a pytree of arrays.")
    if checkpoints and "mtp" in checkpoints.drafts and _is_name(target) and draft is None:
        draft = target
    shapes, weights = programs.unflatten(programs.weights), list(current)
    num_in_target = len(jax.tree.leaves(shapes.target))
    if target is not None:
        if checkpoints and (_is_name(target) or isinstance(target, Mapping)):
            target = checkpoints.read_target(target)
        for place, array in enumerate(_checked_leaves("weights", target, shapes.target).values()):
            weights[place] = _put_like(array, current[place])
    if draft is not None:
        if checkpoints and _is_name(draft):
            draft = checkpoints.read_draft(draft, programs.unflatten(weights).target)
        arrays = _checked_leaves("draft", draft, shapes.proposer)
        at_start = jax.tree.leaves(programs.step.weights.proposer)
        for (name, array), place, first in zip(
            arrays.items(), programs.places[num_in_target:], at_start, strict=True
        ):
            if place >= num_in_target:
                weights[place] = _put_like(array, current[place])
            elif not (array is first or array is weights[place] or np.array_equal(array, weights[place])):
                raise ValueError(f"{name} is shared with the target, so it cannot differ from the target's.")
    return weights


def _checked_leaves(name: str, tree: Any, shapes: Any) -> dict[str, Any]:
    given, wanted = (
        {name + jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(x)}
        for x in (tree, shapes)
    )
    if missing := [path for path in wanted if path not in given]:
        raise ValueError(f"{missing[0]} is missing.")
    for path, array in given.items():
        if path not in wanted:
            raise ValueError(f"{path} is not among the engine's weights.")
        if not isinstance(array, jax.Array | np.ndarray | np.generic):
            raise ValueError(f"{path} must be a JAX or NumPy array, not a {type(array).__name__}.")
        if isinstance(array, jax.Array) and array.is_deleted():
            raise ValueError(f"{path} has been deleted or donated.")
        like, dtype = wanted[path], jax.dtypes.canonicalize_dtype(array.dtype)
        if (array.shape, dtype) != (like.shape, like.dtype):
            raise ValueError(
                f"{path} is {dtype}{list(array.shape)}, but must be {like.dtype}{list(like.shape)}."
            )
    return {path: given[path] for path in wanted}


def _put_like(array: Any, old: jax.Array) -> jax.Array:
    # To split one device's array over several, JAX would compile a program.
    if isinstance(array, jax.Array) and (array.sharding.num_devices > 1 or old.sharding.num_devices == 1):
        return jax.device_put(array, old.sharding)
    values = np.array(array, old.dtype)  # a copy, since a CPU device would share the caller's memory
    return jax.make_array_from_callback(old.shape, old.sharding, lambda index: values[index])


@dataclasses.dataclass(frozen=True)
class _OnHost:
    """Copies a tensor only when it is read, so that the host never holds a whole model."""

    array: Any

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        is_tensor = tensors.is_tensor(self.array)
        return np.asarray(self.array.detach().cpu().float() if is_tensor else self.array, dtype)


def _is_name(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_checkpoint(draft: Any) -> bool:
    return _is_name(draft) and draft not in ("ngram", "suffix", "mtp")


def _settings_of(name: Name) -> dict[str, Any]:
    settings = checkpoint.read_json(checkpoint.find_folder(name, with_weights=False) / "config.json")
    return {key: value for key, value in settings.items() if key not in _INCIDENTAL_KEYS}


def _check_same(source: Name, new: Mapping[str, Any], old: Mapping[str, Any]) -> None:
    for key in {**old, **new}:
        if new.get(key) != old.get(key):
            raise ValueError(
                f"{os.fspath(source)} has {key}={new.get(key)!r}, but the engine has {old.get(key)!r}."
            )
