"""Reads and checks the new weights of `Engine.update_weights`. Nothing here changes the engine."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from tpu_spec.models import checkpoint
from tpu_spec.models.checkpoint import Name
from tpu_spec.models.config import LlamaConfig
from tpu_spec.models.target_copies import TargetCopy
from tpu_spec.models.weights import LlamaWeights, WeightReader, read_llama, resolve_dtype
from tpu_spec.proposers.eagle.checkpoint import mtp_prefix, read_mtp
from tpu_spec.proposers.interface import Proposer
from tpu_spec.proposers.loading import Draft, plan_proposer, split_draft, with_overrides
from tpu_spec.proposers.vocabulary import HeadTarget
from tpu_spec.runtime.loading import read_config
from tpu_spec.runtime.programs import Programs

Source = Name | Mapping[str, Any]  # a checkpoint, or its tensors
# How a draft was saved, which says nothing about what it computes.
_INCIDENTAL_KEYS = {"_name_or_path", "dtype", "torch_dtype", "transformers_version", "speculators_version"}


class Checkpoints:
    """What `Engine.from_pretrained` loaded, so that other checkpoints of the same shape can be."""

    def __init__(self, model: Name, draft: Draft, draft_config: Any, dtype: Any, mesh: Mesh | None) -> None:
        platform = jax.default_backend()
        self.blank = WeightReader(None, resolve_dtype(dtype, platform), platform, mesh)
        self.settings, self.draft_config = _settings_of(model), draft_config
        self.config = LlamaConfig.from_dict(self.settings)
        self.lookup, self.drafter = split_draft(draft)
        has_config = _is_name(self.drafter) and self.drafter not in ("ngram", "mtp")
        self.draft_settings = _settings_of(self.drafter) if has_config else None

    def read_target(self, source: Source) -> LlamaWeights:
        if not isinstance(source, Mapping):
            _check_same(source, vars(read_config(source)), vars(self.config))
        return read_llama(self._reader_of(source), self.config)

    def holds_the_draft(self, source: Any) -> bool:
        """A trainer that has no MTP layer gives a dictionary without one, and the engine keeps its own."""
        if self.drafter != "mtp" or not isinstance(source, Mapping):
            return self.drafter == "mtp" and _is_name(source)
        prefix = mtp_prefix(source, len(self.config.windows))
        return any(name.startswith(f"{prefix}.") for name in source)

    def read_draft(self, source: Source, weights: LlamaWeights) -> tuple[Any, tuple[TargetCopy, ...]]:
        """Returns a proposer's `params` and `target_copies`. For "mtp", `source` is a whole model."""
        target = HeadTarget.of(self.config, weights)
        if isinstance(source, Mapping) or self.drafter == "mtp":
            settings = with_overrides(self.settings, self.draft_config)
            config, params = read_mtp(self._reader_of(source), settings, target)
            return params, config.target_copies
        if self.draft_settings is None:
            raise ValueError("draft is a folder, but this engine's drafter was not loaded from one.")
        _check_same(source, _settings_of(source), self.draft_settings)
        draft = [self.lookup, source] if self.lookup else source
        proposer = plan_proposer(draft, self.draft_config, model=None).load(self.blank, target)
        assert proposer is not None
        return proposer.params, proposer.target_copies

    def _reader_of(self, source: Source) -> WeightReader:
        read = checkpoint.TensorsInMemory if isinstance(source, Mapping) else checkpoint.open_tensors
        return dataclasses.replace(self.blank, tensors=read(source))  # type: ignore[arg-type]


class Follower(NamedTuple):
    """How one of the drafter's arrays is made from the target's."""

    source: int  # a place in `Programs.weights`
    remake: Callable[[jax.Array], jax.Array]


class WeightUpdates:
    """Arrays go by their places in `Programs.weights`. One that the drafter shares has the target's place.

    Attributes:
        checkpoints: for an engine from `from_pretrained`.
        following: the drafter's arrays that are made from the target's.
    """

    def __init__(self, programs: Programs, target: Any, proposer: Proposer | None) -> None:
        self.checkpoints: Checkpoints | None = None
        self._unflatten, self._shapes = programs.unflatten, programs.unflatten(programs.weights)
        self._num_in_target = len(jax.tree.leaves(target))
        self._draft_places = programs.places[self._num_in_target :]
        self._firsts = jax.tree.leaves(programs.step.weights.proposer)
        self.following = self._followers(target, proposer.params, proposer.target_copies) if proposer else {}
        self._at_start = self.following

    def prepare(
        self, current: list[jax.Array], target: Any, draft: Any
    ) -> tuple[list[jax.Array], dict[int, Follower]]:
        """Returns what replaces `current` and `following`."""
        weights, following, checkpoints = list(current), self.following, self.checkpoints
        if target is None and draft is None:
            raise ValueError("update_weights needs the target's weights, draft=, or both.")
        if checkpoints is None and (_is_name(target) or _is_name(draft)):
            raise ValueError("Only an engine from from_pretrained can read a folder. Pass a pytree.")
        draft_source = draft if _is_name(draft) else None
        if checkpoints and draft is None and checkpoints.holds_the_draft(target):
            draft_source = target
        if target is not None:
            if checkpoints and (_is_name(target) or isinstance(target, Mapping)):
                target = checkpoints.read_target(target)
            for place, array in enumerate(_checked_leaves("weights", target, self._shapes.target).values()):
                weights[place] = _put_like(array, current[place])
        if checkpoints and draft_source is not None:
            target = self._unflatten(weights).target
            draft, copies = checkpoints.read_draft(draft_source, target)
            self._put_draft(weights, draft, {})
            following = self._followers(target, draft, copies)
        elif draft is not None:
            following = self._put_draft(weights, draft, self._at_start)
        for place, (source, remake) in following.items():
            weights[place] = _put_like(remake(weights[source]), current[place])
        return weights, following

    def _put_draft(self, weights: list[Any], draft: Any, at_start: dict[int, Any]) -> dict[int, Follower]:
        """Writes into `weights`. Returns the followers that `draft` leaves as they were at the start."""
        arrays, following = _checked_leaves("draft", draft, self._shapes.proposer).items(), {}
        for (name, array), place, first in zip(arrays, self._draft_places, self._firsts, strict=True):
            if place < self._num_in_target:
                if not (array is first or _are_equal(array, weights[place])):
                    raise ValueError(f"{name} is shared with the target, so it cannot differ from it.")
            elif place in at_start and _are_equal(array, first):
                following[place] = at_start[place]
            else:
                weights[place] = _put_like(array, weights[place])
        return following

    def _followers(self, target: Any, draft: Any, copies: Sequence[TargetCopy]) -> dict[int, Follower]:
        sources, followers = {id(array): place for place, array in enumerate(jax.tree.leaves(target))}, {}
        for place, array in zip(self._draft_places, jax.tree.leaves(draft), strict=True):
            made = [(copy.source(), copy.remake) for copy in copies if copy.array is array]
            for source, remake in [*made, (array, lambda source: source)]:
                if place >= self._num_in_target and id(source) in sources:
                    followers[place] = Follower(sources[id(source)], remake)
        return followers


def _are_equal(array: Any, other: Any) -> bool:
    return array is other or np.array_equal(array, other)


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


def _is_name(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _settings_of(name: Name) -> dict[str, Any]:
    return {key: x for key, x in checkpoint.read_config(name).items() if key not in _INCIDENTAL_KEYS}


def _check_same(source: Name, new: Mapping[str, Any], old: Mapping[str, Any]) -> None:
    for key in {**old, **new}:
        if new.get(key) != old.get(key):
            raise ValueError(
                f"{os.fspath(source)} has {key}={new.get(key)!r}, but the engine has {old.get(key)!r}."
            )
