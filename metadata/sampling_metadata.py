"""A batch of requests as fixed-shape device arrays."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from tpu_spec.metadata import jax_arrays, layout
from tpu_spec.metadata.array_libraries import library_of
from tpu_spec.metadata.buckets import next_bucket
from tpu_spec.metadata.input_batch import read_input_batch
from tpu_spec.metadata.layout import COLUMN, Capacities, Settings, Tables
from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.params import SamplingParams, parse_integer
from tpu_spec.metadata.request_list import add_request, add_requests

_DEFAULT_CAPACITIES = Capacities()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TPUSupportedSamplingMetadata:
    """The parameters and token history of a padded batch. Make one with `from_params` or `from_input_batch`.

    This is a pytree whose structure and shapes depend only on the padded batch size, the vocabulary and
    the capacities, so one executable serves every mix of parameters. Equal batches share their device
    arrays: do not donate them. On a torch device the leaves are tensors.
    """

    _packed: jax.Array  # i32[B, columns]
    _tables: Tables
    vocab_size: int | None  # None: every column of the logits counts
    _capacities: Any  # given as `Capacities`, and kept as a tuple of its sizes
    _host_packed: np.ndarray | None = None  # the settings as they were packed, for those that never change

    def __post_init__(self) -> None:
        # JAX compares static fields in every call, and turns a Ctrl-C in a Python `__eq__` into a ValueError.
        if not isinstance(self._capacities, tuple):
            object.__setattr__(self, "_capacities", dataclasses.astuple(self._capacities))

    @classmethod
    def from_params(
        cls,
        params: Sequence[SamplingParams],
        padded_num_reqs: int | None = None,
        vocab_size: int | None = None,
        *,
        eos_token_ids: Sequence[int] = (),
        prompt_token_ids: Sequence[Sequence[int] | None] | None = None,
        output_token_ids: Sequence[Sequence[int] | None] | None = None,
        capacities: Capacities = _DEFAULT_CAPACITIES,
        device: Any = None,
    ) -> Self:
        """Packs one row per request. Each unseeded request gets a fresh seed.

        Args:
            params: one per request.
            padded_num_reqs: the number of rows. By default the next power of two, and at least 8.
            vocab_size: columns of the logits from here on are padding. By default every column counts.
            eos_token_ids: they stop every request without `ignore_eos`.
            prompt_token_ids: one list per request. `repetition_penalty` needs it, and positions count
                from its end.
            output_token_ids: one list per request: what it has generated so far.
            capacities: the room for each request's lists.
            device: a JAX device, a torch device or its name ("xla"), or None for JAX's default.

        Raises:
            ValueError: naming the request and the field that does not fit.
        """
        if isinstance(params, SamplingParams):
            raise ValueError("params must be a list of SamplingParams, one per request.")
        if padded_num_reqs is None:
            padded_num_reqs = next_bucket(len(params))
        batch = HostBatch(_num_rows(padded_num_reqs, len(params)), vocab_size, capacities)
        add_requests(batch, params, eos_token_ids, prompt_token_ids, output_token_ids)
        return cls._from_host(batch, "device", device)

    @classmethod
    def from_input_batch(
        cls,
        input_batch: Any,
        padded_num_reqs: int,
        xla_device: Any,
        generate_params_if_all_greedy: bool = False,
        *,
        capacities: Capacities = _DEFAULT_CAPACITIES,
    ) -> Self:
        """Packs vLLM's `InputBatch`, with the signature of vLLM's own class.

        Args:
            input_batch: docs/metadata.md lists the fields that are read. None is written.
            padded_num_reqs: the number of rows.
            xla_device: a JAX device, a torch device or its name, or None for JAX's default.
            generate_params_if_all_greedy: read temperature and filters even if the batch is all greedy.
            capacities: the room for each request's lists.
        """
        num_rows = _num_rows(padded_num_reqs, input_batch.num_reqs)
        batch = read_input_batch(
            input_batch, num_rows, capacities, read_filters_if_all_greedy=generate_params_if_all_greedy
        )
        return cls._from_host(batch, "xla_device", xla_device)

    @classmethod
    def _from_host(cls, batch: HostBatch, name: str, device: Any) -> Self:
        packed, tables = library_of(device, default=jax_arrays).upload(batch, name, device)
        return cls(packed, tables, batch.vocab_size, batch.capacities, batch.packed)

    def advance(self, token_ids: Any) -> Self:  # i32[B] or i32[B, n]
        """Returns the metadata with these tokens appended to each request's output. -1 is skipped.

        Tokens on a torch accelerator take the metadata there, so that they never visit the host.
        """
        packed, tables = self._library(token_ids).advance((self._packed, self._tables), token_ids)
        return dataclasses.replace(self, _packed=packed, _tables=tables)

    def replace_row(
        self,
        row: int,
        params: SamplingParams | None,
        *,
        eos_token_ids: Sequence[int] = (),
        prompt_token_ids: Sequence[int] | None = None,
        output_token_ids: Sequence[int] = (),
    ) -> Self:
        """Returns the metadata with a new request in one row, or for None with padding there.

        The other rows keep their seeds and history, and nothing is read back from the device. The keywords
        are those of `from_params`, for this one request.
        """
        row = parse_integer("row", row, high=self.padded_num_reqs - 1)
        batch = HostBatch(1, self.vocab_size, self.capacities)
        if params is not None:
            add_request(batch, 0, params, eos_token_ids, prompt_token_ids, output_token_ids)
        is_row = np.arange(self.padded_num_reqs)[:, None] == row
        tables = {name: np.zeros(x.shape, x.dtype) for name, x in batch.shapes.items()} | batch.tables
        new, old = (batch.packed, Tables(**tables)), (self._packed, self._tables)  # type: ignore[arg-type]
        packed, tables = self._library().select_rows(is_row, new, old)
        on_host = None if self._host_packed is None else np.where(is_row, batch.packed, self._host_packed)
        return dataclasses.replace(self, _packed=packed, _tables=tables, _host_packed=on_host)

    def finished(self, token_ids: Any) -> Any:  # i32[B] or i32[B, n] -> bool[B]
        """Says which rows have ended, for the metadata that `advance(token_ids)` returned.

        Those are the rows with a stop token among `token_ids`, those that have reached `max_tokens`, and
        padding. A stop token is not remembered: replace its row, or keep the flag. A failed row
        shows in `status`.
        """
        return self._library(token_ids).finished(self._packed, token_ids)

    def copy_(self, other: Self) -> Self:
        """Gives torch metadata the requests and history of `other`, and returns it.

        On CUDA this overwrites the tensors in place, so that a captured graph replays with the new requests.
        Do not use what `advance` returned before: it shares tensors with this.
        """
        if not isinstance(other, TPUSupportedSamplingMetadata):
            raise ValueError(f"other must be a TPUSupportedSamplingMetadata, not {type(other).__name__}.")
        for name in ("padded_num_reqs", "vocab_size", "capacities"):
            if (theirs := getattr(other, name)) != (ours := getattr(self, name)):
                raise ValueError(f"other has {name}={theirs}, but this metadata has {ours}.")
        old, new = (self._packed, self._tables), (other._packed, other._tables)
        packed, tables = self._library().overwrite(old, new)
        vars(self).update(_packed=packed, _tables=tables, _host_packed=other._host_packed)
        return self

    @property
    def capacities(self) -> Capacities:
        return layout.capacities_of(self._capacities)

    @property
    def padded_num_reqs(self) -> int:
        return self._packed.shape[0]

    @property
    def temperature(self) -> jax.Array:  # f32[B]
        return self._column("temperature")

    @property
    def min_p(self) -> jax.Array:  # f32[B]
        return self._column("min_p")

    @property
    def top_k(self) -> jax.Array:  # i32[B]
        return self._column("top_k")

    @property
    def top_p(self) -> jax.Array:  # f32[B]
        return self._column("top_p")

    @property
    def positions(self) -> jax.Array:  # i32[B]
        """The index in its sequence of each request's next token. `sample` and `verify` default to it."""
        return self._column("position")

    @property
    def generators(self) -> dict[int, Any]:
        """Always empty, as in vLLM on TPU. Seeds are part of the arrays."""
        return {}

    @property
    def all_greedy(self) -> bool:
        return bool((self._on_host().view(np.float32)[:, COLUMN["temperature"]] <= 0).all())

    @property
    def logprobs(self) -> bool:
        """Whether any request asks for logprobs."""
        return bool((self._on_host()[:, COLUMN["num_logprobs"]] >= 0).any())

    @property
    def no_penalties(self) -> bool:
        return not self._on_host()[:, COLUMN["has_penalties"]].any()

    def _on_host(self) -> Any:  # i32[B, columns]
        # The flags stay out of the pytree: there they would either key the compile cache or come back
        # stale from it. So metadata that a jitted function returned reads them from the device, once.
        if self._host_packed is None:
            vars(self).update(_host_packed=self._library().to_numpy(self._packed))
        return self._host_packed

    def _column(self, name: str) -> Any:  # [B]
        return self._library().column(self._packed, name, self._on_host)

    def _library(self, *other_arrays: Any) -> Any:
        return library_of(self._packed, *other_arrays, default=jax_arrays)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(padded_num_reqs={self.padded_num_reqs}, vocab_size={self.vocab_size})"


jax.tree_util.register_dataclass(
    TPUSupportedSamplingMetadata,
    data_fields=["_packed", "_tables"],
    meta_fields=["vocab_size", "_capacities"],
    drop_fields=["_host_packed"],
)


# The rest of the package reads the arrays through these functions, which keeps their layout out of the
# class's public surface.


def metadata_shape(num_rows: int, vocab_size: int, capacities: Capacities) -> TPUSupportedSamplingMetadata:
    """Returns metadata whose leaves are `jax.ShapeDtypeStruct`, to compile with."""
    batch = HostBatch(num_rows, vocab_size, capacities)
    leaves: dict[str, Any] = {"packed": jax.ShapeDtypeStruct(batch.packed.shape, np.int32), **batch.shapes}
    return TPUSupportedSamplingMetadata(leaves.pop("packed"), Tables(**leaves), vocab_size, capacities)


def with_settings(meta: TPUSupportedSamplingMetadata, **columns: jax.Array) -> TPUSupportedSamplingMetadata:
    """Returns the metadata with the named settings replaced."""
    bits = {name: jax.lax.bitcast_convert_type(values, jnp.int32) for name, values in columns.items()}
    return dataclasses.replace(meta, _packed=layout.with_settings(meta._packed, **bits), _host_packed=None)


def settings_of(meta: TPUSupportedSamplingMetadata) -> Settings:
    return layout.unpack_settings(meta._packed)


def packed_of(meta: TPUSupportedSamplingMetadata) -> jax.Array:  # i32[B, columns]
    return meta._packed


def capacity_sizes_of(meta: TPUSupportedSamplingMetadata) -> tuple[int, ...]:
    return meta._capacities


def tables_of(meta: TPUSupportedSamplingMetadata) -> Tables:
    return meta._tables


def stop_token_ids_of(meta: TPUSupportedSamplingMetadata) -> jax.Array:  # i32[B, S], padded with -1
    return meta._packed[:, layout.FIRST_STOP_COLUMN :]


def is_stop_token(meta: TPUSupportedSamplingMetadata, token_ids: jax.Array) -> jax.Array:  # [B, n] -> bool
    return (token_ids >= 0) & jnp.any(token_ids[:, :, None] == stop_token_ids_of(meta)[:, None], axis=2)


def _num_rows(padded_num_reqs: int, num_reqs: int) -> int:
    return parse_integer("padded_num_reqs", padded_num_reqs, low=max(num_reqs, 1))
