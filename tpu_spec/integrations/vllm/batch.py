"""Stands in for tpu-inference's sampling metadata: a step's requests, in the order of its rows of logits."""

import dataclasses
import weakref
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tpu_inference.layers.common.sharding import ShardingAxisName

from tpu_spec.integrations.vllm import admission
from tpu_spec.integrations.vllm.request import Request, largest
from tpu_spec.metadata import device_cache
from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.sampling_metadata import (
    TPUSupportedSamplingMetadata,
    from_host,
    settings_of,
    with_settings,
)


@dataclasses.dataclass
class _Sizes:
    vocab_size: int | None = None
    num_drafts: int = 0


# Warm-up builds its metadata without a batch, so it takes these from the newest one.
_newest = _Sizes()
_requests: weakref.WeakKeyDictionary[Any, dict[str, Request]] = weakref.WeakKeyDictionary()


def track(input_batch: Any) -> None:
    _requests[input_batch] = {}
    _newest.vocab_size, _newest.num_drafts = input_batch.vocab_size, input_batch.num_speculative_tokens


def record(input_batch: Any, state: Any) -> None:
    """Keeps what `InputBatch` drops of a request that joins it."""
    requests = _requests[input_batch]
    for req_id in requests.keys() - input_batch.req_id_to_index.keys():
        del requests[req_id]
    if state.sampling_params is not None:  # a pooling request has none
        requests[state.req_id] = Request(state, input_batch.vocab_size)


def mesh_axes(mesh: Mesh, names: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return tuple(name for name in ((names,) if isinstance(names, str) else names or ()) if name in mesh.shape)


def by_rank(mesh: Mesh) -> NamedSharding:
    """Splits the first dimension between the data-parallel ranks."""
    return NamedSharding(mesh, PartitionSpec(mesh_axes(mesh, ShardingAxisName.ATTN_DATA)))


class Rows(NamedTuple):
    """All that the device knows of a step's requests."""

    meta: TPUSupportedSamplingMetadata
    columns: jax.Array  # i32[B, 3], in one copy: the three properties below

    @property
    def positions(self) -> jax.Array:
        return self.columns[:, 0]

    @property
    def is_seeded(self) -> jax.Array:
        return self.columns[:, 1] != 0

    @property
    def fallback_token_ids(self) -> jax.Array:
        return self.columns[:, 2]

    def keyed(self, key: jax.Array, keeps_seed: jax.Array) -> TPUSupportedSamplingMetadata:
        """Returns the metadata with `key` mixed into the other rows' seeds."""
        bits = jax.random.bits(key, (2, len(self.columns)), jnp.uint32).view(jnp.int32)
        low, high = jnp.where(keeps_seed, 0, bits)
        settings = settings_of(self.meta)
        return with_settings(self.meta, seed_low=settings.seed_low ^ low, seed_high=settings.seed_high ^ high)

    def after(self, token_ids: jax.Array) -> "Rows":  # i32[B] or i32[B, n], padded with -1
        count = (token_ids.reshape(len(token_ids), -1) >= 0).sum(axis=1, dtype=jnp.int32)
        return Rows(self.meta.advance(token_ids), self.columns.at[:, 0].add(count))


class Drawn(NamedTuple):
    """The newest call's results, kept for the calls that the runner makes after it."""

    token_ids: jax.Array  # i32[B], or once verified i32[B, K + 1]
    logits: jax.Array  # what `sample` was given
    draft_token_ids: jax.Array | None = None  # i32[B, K]


@jax.tree_util.register_pytree_node_class
class SamplingMetadata:
    """Has the constructor of tpu-inference's class, which its warm-up calls, and `from_input_batch`."""

    def __init__(
        self,
        temperature: jax.Array | None = None,
        top_k: jax.Array | None = None,
        top_p: jax.Array | None = None,
        _cache_collision_dummy: jax.Array | None = None,  # one program serves every setting here
        do_sampling: bool = False,
        logprobs: bool = False,
    ) -> None:
        self._filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p} if do_sampling else {}
        self.do_sampling, self.logprobs = do_sampling, logprobs
        self.num_drafts = _newest.num_drafts
        self.rows: Rows | None = None
        self.step_keys: jax.Array | None = None  # in the on-device loop, the key of each step
        self.drawn: Drawn | None = None

    @classmethod
    def from_input_batch(
        cls,
        mesh: Mesh,
        input_batch: Any,
        padded_num_reqs: int,
        req_indices_dp: dict[int, list[int]],
        sharding: jax.sharding.Sharding | None = None,
    ) -> Self:
        """Rank r's requests start at row r * B / ranks. They are sharded so, whatever `sharding` says."""
        known, rows_per_rank = _requests[input_batch], padded_num_reqs // len(req_indices_dp)
        requests = {
            rank * rows_per_rank + place: known[input_batch.req_ids[index]]
            for rank, indices in req_indices_dp.items()
            for place, index in enumerate(indices)
            if input_batch.req_ids[index] in known
        }
        num_drafts = input_batch.num_speculative_tokens
        capacities = largest(request.capacities(num_drafts + 1) for request in requests.values())
        batch = HostBatch(padded_num_reqs, input_batch.vocab_size, capacities)
        columns = np.zeros((padded_num_reqs, 3), np.int32)
        for row, request in requests.items():
            request.write(batch, row)
            columns[row] = request.position, request.is_seeded, request.fallback_token_id

        metadata = cls(logprobs=bool(input_batch.max_num_logprobs))
        metadata.do_sampling = not all(request.is_plain_greedy for request in requests.values())
        metadata.num_drafts, metadata.rows = num_drafts, _upload(batch, columns, mesh)
        return metadata

    def rows_on(self, mesh: Mesh, num_rows: int, width: int | None = None) -> Rows:
        """Returns the rows. Metadata from the constructor gets them here, for logits of this width."""
        if self.rows is None:
            vocab_size = min(filter(None, (_newest.vocab_size, width)), default=None)
            batch = HostBatch(num_rows, vocab_size, admission.CAPACITIES)
            batch.write(slice(None), is_request=1, **{name: _on_host(x) for name, x in self._filters.items()})
            self.rows = _upload(batch, np.zeros((num_rows, 3), np.int32), mesh)
        return self.rows

    def rows_for_next_step(self, mesh: Mesh, logits: jax.Array, num_rows: int) -> Rows:
        """Metadata that is used again first takes in the tokens that it gave, so no noise repeats."""
        rows = self.rows_on(mesh, num_rows, logits.shape[-1])
        if self.drawn is not None:
            self.rows = rows = jax.device_put(_after(rows, self.drawn.token_ids), by_rank(mesh))
            self.drawn = None
        return rows

    def for_loop(self, mesh: Mesh, num_rows: int, step_keys: jax.Array) -> Self:
        step_keys = jax.device_put(step_keys, NamedSharding(mesh, PartitionSpec()))
        return self.tree_unflatten(self.logprobs, (self.rows_on(mesh, num_rows), step_keys))

    def tree_flatten(self) -> tuple[tuple[Rows | None, jax.Array | None], bool]:
        if self.rows is None and self._filters:
            raise ValueError(
                "Metadata from the constructor cannot be passed to jax.jit. Use from_input_batch."
            )
        return (self.rows, self.step_keys), self.logprobs

    @classmethod
    def tree_unflatten(cls, logprobs: bool, children: tuple[Rows | None, jax.Array | None]) -> Self:
        metadata = cls(logprobs=logprobs)
        metadata.do_sampling, (metadata.rows, metadata.step_keys) = True, children
        return metadata


_after = jax.jit(Rows.after)


def _upload(batch: HostBatch, columns: np.ndarray, mesh: Mesh) -> Rows:
    return Rows(from_host(batch, by_rank(mesh)), **device_cache.put({"columns": columns}, by_rank(mesh)))


def _on_host(array: Any) -> np.ndarray:
    if getattr(array, "is_fully_addressable", True):
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)
