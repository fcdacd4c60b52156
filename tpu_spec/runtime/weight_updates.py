"""Reads and checks the new weights of `Engine.update_weights`, and moves weights off the devices and back."""

import dataclasses
import os
import reprlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from tpu_spec.runtime.parked import Weight, is_discarded, on_devices, parked
from tpu_spec.runtime.programs import Programs
from tpu_spec.runtime.tensor_stream import read_stream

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

    def read_target(
        self, source: Any, old: LlamaWeights, partial: bool
    ) -> tuple[list[Weight], Source | None]:
        """Returns the new leaves from a folder or from named tensors, and the source of a new MTP layer.

        A trainer that has no MTP layer gives tensors without one, and the engine keeps its own.
        """
        has_mtp = self.drafter == "mtp"
        if _is_name(source):
            _check_same(source, vars(read_config(source)), vars(self.config))
            new = read_llama(self._reader_of(source), self.config)
            return [*_checked_leaves("weights", new, old).values()], source if has_mtp else None
        pairs = _checked_pairs(source.items() if isinstance(source, Mapping) else source)
        arrays, others = read_stream(
            pairs, self.blank, self.config, old, partial=partial, keeps_others=has_mtp
        )
        prefix = mtp_prefix(others, len(self.config.windows))
        return arrays, others if has_mtp and any(name.startswith(f"{prefix}.") for name in others) else None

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
        owns_drafter: whether the engine loaded the drafter itself, and so may delete its arrays.
    """

    def __init__(self, programs: Programs, target: Any, proposer: Proposer | None) -> None:
        self.checkpoints: Checkpoints | None = None
        self.owns_drafter = False
        self._unflatten, self._shapes = programs.unflatten, programs.unflatten(programs.weights)
        self._num_in_target = len(jax.tree.leaves(target))
        self._draft_places = programs.places[self._num_in_target :]
        firsts = dict(
            zip(self._draft_places, jax.tree.leaves(proposer.params if proposer else ()), strict=True)
        )
        # The drafter's arrays at the start. The target's among them must not outlive an update.
        self._first_shared = weakref.WeakValueDictionary(
            {at: x for at, x in firsts.items() if at < self._num_in_target}
        )
        self._first_own = {at: x for at, x in firsts.items() if at >= self._num_in_target}
        self.following = self._followers(target, proposer.params, proposer.target_copies) if proposer else {}
        self._at_start = self.following

    def prepare(
        self, current: list[Weight], target: Any, draft: Any, partial: bool
    ) -> tuple[list[Weight], dict[int, Follower]]:
        """Returns what replaces `current` and `following`, and changes neither."""
        weights, following, checkpoints = list(current), self.following, self.checkpoints
        if target is None and draft is None:
            raise ValueError("update_weights needs the target's weights, draft=, or both.")
        if checkpoints is None and (_is_name(target) or _is_name(draft)):
            raise ValueError("Only an engine from from_pretrained can read a folder. Pass a pytree.")
        if partial and (target is None or _is_name(target)):
            raise ValueError(
                "partial=True needs weights that are a dictionary, a stream of pairs or a pytree."
            )
        draft_source = draft if _is_name(draft) else None
        if checkpoints and (_is_name(target) or isinstance(target, Mapping) or _is_stream(target)):
            arrays, mtp = checkpoints.read_target(target, self._unflatten(current).target, partial)
            weights[: len(arrays)], draft_source = arrays, mtp if draft is None else draft_source
        elif target is not None:
            for place, array in self._target_leaves(target, partial):
                weights[place] = _put_like(array, current[place])
        if checkpoints and draft_source is not None:
            weights = list(self.restored(weights))
            target = self._unflatten(weights).target
            draft, copies = checkpoints.read_draft(draft_source, target)
            self._put_draft(weights, draft, {})
            following = self._followers(target, draft, copies)
        elif draft is not None:
            weights = list(self.restored(weights))
            following = self._put_draft(weights, draft, self._at_start)
        for place, (source, remake) in following.items():
            if draft is not None or weights[source] is not current[source]:
                weights[place] = _put_like(remake(on_devices(weights[source])), current[place])
        return weights, following

    def parked(self, weights: list[Weight], *, discards_target: bool) -> list[Weight]:
        """The drafter's own arrays are always kept, since a trainer does not have them."""
        first_kept = self._num_in_target if discards_target else 0
        return [parked(array, keeps_values=place >= first_kept) for place, array in enumerate(weights)]

    def free_drafter(self) -> None:
        """A `Proposer` holds the arrays that it started with."""
        if self.owns_drafter:
            arrays, self.owns_drafter = self._first_own, False
            self._first_own = {at: parked(arrays[at], keeps_values=True) for at in self._at_start}
            for array in arrays.values():
                array.delete()

    def restored(self, weights: list[Weight]) -> list[jax.Array]:
        for name, array in _named_leaves("weights", self._unflatten(weights).target).items():
            if is_discarded(array):
                raise ValueError(f"sleep() discarded {name}. Give it to update_weights first.")
        return [*map(on_devices, weights)]

    def _target_leaves(self, target: Any, partial: bool) -> Iterator[tuple[int, Any]]:
        """Yields each array of a pytree or a stream with its place, once it has been checked."""
        is_stream = _is_stream(target)
        wanted = _named_leaves("weights", self._shapes.target, is_dotted=is_stream)
        pairs = target if is_stream else _named_leaves("weights", target).items()
        return _checked_arrays(_checked_pairs(pairs) if is_stream or partial else pairs, wanted, partial)

    def _put_draft(self, weights: list[Any], draft: Any, at_start: dict[int, Any]) -> dict[int, Follower]:
        """Writes into `weights`. Returns the followers that `draft` leaves as they were at the start."""
        arrays, following = _checked_leaves("draft", draft, self._shapes.proposer).items(), {}
        for (name, array), place in zip(arrays, self._draft_places, strict=True):
            if place < self._num_in_target:
                if not (array is self._first_shared.get(place) or _are_equal(array, weights[place])):
                    raise ValueError(f"{name} is shared with the target, so it cannot differ from it.")
            elif place in at_start and _are_equal(array, on_devices(self._first_own[place])):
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


def _named_leaves(name: str, tree: Any, *, is_dotted: bool = False) -> dict[str, Any]:
    """Names each leaf as an expression that starts with `name`, or as a stream does."""
    keystr = jax.tree_util.keystr
    return {
        keystr(path, simple=True, separator=".") if is_dotted else name + keystr(path): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _checked_leaves(name: str, tree: Any, shapes: Any) -> dict[str, Any]:
    """Returns a whole pytree's arrays by name, in the order of `shapes`."""
    wanted = _named_leaves(name, shapes)
    given = dict(_checked_arrays(_named_leaves(name, tree).items(), wanted, partial=False))
    return {path: given[place] for place, path in enumerate(wanted)}


def _checked_arrays(
    pairs: Iterable[tuple[str, Any]], wanted: Mapping[str, Any], partial: bool
) -> Iterator[tuple[int, Any]]:
    """Yields each array with its index in `wanted`."""
    missing = {path: place for place, path in enumerate(wanted)}
    for path, array in pairs:
        if path not in wanted:
            raise ValueError(f"{path} is not among the engine's weights, such as {next(iter(wanted), None)}.")
        if not isinstance(array, jax.Array | np.ndarray | np.generic):
            raise ValueError(f"{path} must be a JAX or NumPy array, not a {type(array).__name__}.")
        if isinstance(array, jax.Array) and array.is_deleted():
            raise ValueError(f"{path} has been deleted or donated.")
        like, dtype = wanted[path], jax.dtypes.canonicalize_dtype(array.dtype)
        if (array.shape, dtype) != (like.shape, like.dtype):
            raise ValueError(
                f"{path} is {dtype}{list(array.shape)}, but must be {like.dtype}{list(like.shape)}."
            )
        yield missing.pop(path), array
    if missing and not partial:
        raise ValueError(f"{next(iter(missing))} is missing.")


def _is_stream(weights: Any) -> bool:
    """A list may also be a pytree, but none of that holds a text."""
    if type(weights) in (list, tuple):
        return any(map(_is_pair, weights))
    is_leaf = jax.tree_util.all_leaves([weights])
    return is_leaf and isinstance(weights, Iterable) and not hasattr(weights, "shape")


def _is_pair(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[0], str)


def _checked_pairs(entries: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for entry in entries:
        if not _is_pair(entry):
            raise ValueError(f"weights must give pairs of a name and a tensor, not {reprlib.repr(entry)}.")
        if entry[0] in seen:
            raise ValueError(f"weights gives {entry[0]} twice.")
        seen.add(entry[0])
        yield entry
    if not seen:
        raise ValueError("weights is empty. A generator can be read only once.")


def _put_like(array: Any, old: Weight) -> jax.Array:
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
