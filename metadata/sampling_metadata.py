"""A batch of requests as fixed-shape device arrays."""

import dataclasses
import reprlib
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from tpu_spec.metadata import jax_arrays, layout
from tpu_spec.metadata.array_libraries import library_of
from tpu_spec.metadata.input_batch import read_input_batch
from tpu_spec.metadata.layout import COLUMN, Capacities, Settings, Tables
from tpu_spec.metadata.packing import HostBatch, naming_request
from tpu_spec.metadata.params import ENGINE_PARAMETERS, SamplingParams, in_use, parse_integer, parse_list
from tpu_spec.metadata.thinking import ThinkingTags

_DEFAULT_CAPACITIES = Capacities()


def _column(name: str) -> Any:
    return property(lambda meta: meta._library().column(meta._packed, name, meta._on_host))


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

    temperature = _column("temperature")  # f32[B]
    min_p = _column("min_p")  # f32[B]
    top_k = _column("top_k")  # i32[B]
    top_p = _column("top_p")  # f32[B]
    # The index in its sequence of each request's next token. `sample` and `verify` default to it.
    positions = _column("position")  # i32[B]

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
        thinking_tags: ThinkingTags | None = None,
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
            thinking_tags: what opens and closes a thinking block. `thinking_token_budget` needs them.
            capacities: the room for each request's lists.
            device: a JAX device, a torch device or its name ("xla"), or None for JAX's default.

        Raises:
            ValueError: naming the request and the field that does not fit.
        """
        if isinstance(params, SamplingParams):
            raise ValueError("params must be a list of SamplingParams, one per request.")
        if padded_num_reqs is None:
            padded_num_reqs = max(8, 1 << (len(params) - 1).bit_length())
        batch = HostBatch(_num_rows(padded_num_reqs, len(params)), vocab_size, capacities)
        prompts = _per_request("prompt_token_ids", prompt_token_ids, len(params))
        outputs = _per_request("output_token_ids", output_token_ids, len(params))
        shared = {"eos_token_ids": eos_token_ids, "thinking_tags": thinking_tags}
        for row, request in enumerate(params):
            with naming_request(row):
                _add(batch, row, request, prompts[row], outputs[row], **shared)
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
        batch = read_input_batch(input_batch, num_rows, capacities, generate_params_if_all_greedy)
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
        thinking_tags: ThinkingTags | None = None,
    ) -> Self:
        """Returns the metadata with a new request in one row, or for None with padding there.

        The other rows keep their seeds and history, and nothing is read back from the device. The keywords
        are those of `from_params`, for this one request.
        """
        row = parse_integer("row", row, high=self.padded_num_reqs - 1)
        batch = HostBatch(1, self.vocab_size, self.capacities)
        if params is not None:
            shared = {"eos_token_ids": eos_token_ids, "thinking_tags": thinking_tags}
            _add(batch, 0, params, prompt_token_ids, output_token_ids, **shared)
        is_row = np.arange(self.padded_num_reqs)[:, None] == row
        new, old = (batch.packed, batch.all_tables()), (self._packed, self._tables)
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
    def is_thinking(self) -> jax.Array:  # bool[B]
        """Whether each sequence ends inside a thinking block. Without `thinking_tags` none does."""
        has_tags, count = (self._packed[:, COLUMN[x]] for x in ("has_thinking_tags", "num_thinking_tokens"))
        return (has_tags != 0) & (count >= 0)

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
    packed: Any = jax.ShapeDtypeStruct(batch.packed.shape, np.int32)
    return TPUSupportedSamplingMetadata(packed, Tables(**batch.shapes), vocab_size, capacities)


def with_settings(meta: TPUSupportedSamplingMetadata, **columns: jax.Array) -> TPUSupportedSamplingMetadata:
    """Returns the metadata with the named settings replaced."""
    return dataclasses.replace(meta, _packed=layout.with_settings(meta._packed, **columns), _host_packed=None)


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


def _per_request(name: str, lists: Sequence[Any] | None, num_reqs: int) -> Sequence[Any]:
    if lists is not None and len(lists) != num_reqs:
        raise ValueError(f"{name} has {len(lists)} lists, but there are {num_reqs} requests.")
    return [None] * num_reqs if lists is None else list(lists)


def _add(batch: HostBatch, row: int, params: SamplingParams, prompt: Any, output: Any, **shared: Any) -> None:
    for name in in_use(params, ENGINE_PARAMETERS) if isinstance(params, SamplingParams) else ():
        if name != "stop":  # which is left to the caller's detokenizer
            value = reprlib.repr(getattr(params, name))
            raise ValueError(f"{name}={value} needs an Engine. Here a request is one row of logits.")
    prompt = None if prompt is None else parse_list("prompt_token_ids", prompt)
    output = () if output is None else output
    batch.add(row, params, prompt_token_ids=prompt, output_token_ids=output, **shared)
