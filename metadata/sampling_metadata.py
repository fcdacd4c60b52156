"""A batch of requests as fixed-shape device arrays."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from tpu_spec import torch_devices
from tpu_spec.metadata import device_cache, history, layout, tensor_calls, tensors
from tpu_spec.metadata.buckets import next_bucket
from tpu_spec.metadata.input_batch import read_input_batch
from tpu_spec.metadata.layout import COLUMN, Capacities, Settings, Tables
from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.params import SamplingParams, parse_integer, parse_list

_DEFAULT_CAPACITIES = Capacities()
_unpack_settings = jax.jit(layout.unpack_settings)
# The public columns of each live settings table, by the table's id. An entry goes with its table.
_public_columns: dict[int, Settings] = {}


class _Flags(NamedTuple):
    all_greedy: bool
    logprobs: bool
    no_penalties: bool

    @classmethod
    def of(cls, packed: np.ndarray) -> Self:
        return cls(
            all_greedy=bool((packed.view(np.float32)[:, COLUMN["temperature"]] <= 0).all()),
            logprobs=bool((packed[:, COLUMN["num_logprobs"]] >= 0).any()),
            no_penalties=not packed[:, COLUMN["has_penalties"]].any(),
        )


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
        prompts = _per_request("prompt_token_ids", prompt_token_ids, len(params))
        outputs = _per_request("output_token_ids", output_token_ids, len(params))
        for row, (request, prompt, output) in enumerate(zip(params, prompts, outputs, strict=True)):
            try:
                _add(batch, row, request, eos_token_ids, prompt, output)
            except ValueError as error:
                raise ValueError(f"Request {row}: {error}") from None
        return cls._from_host(batch, tensors.parse_device("device", device))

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
            input_batch: docs/sampling.md lists the fields that are read. None is written.
            padded_num_reqs: the number of rows.
            xla_device: a JAX device, a torch device or its name, or None for JAX's default.
            generate_params_if_all_greedy: read temperature and filters even if the batch is all greedy.
            capacities: the room for each request's lists.
        """
        num_rows = _num_rows(padded_num_reqs, input_batch.num_reqs)
        batch = read_input_batch(
            input_batch, num_rows, capacities, read_filters_if_all_greedy=generate_params_if_all_greedy
        )
        return cls._from_host(batch, tensors.parse_device("xla_device", xla_device))

    @classmethod
    def _from_host(cls, batch: HostBatch, device: Any) -> Self:
        packed, tables = device_cache.upload(batch, device)
        return cls(packed, tables, batch.vocab_size, batch.capacities, batch.packed)

    def advance(self, token_ids: Any) -> Self:  # i32[B] or i32[B, n]
        """Returns the metadata with these tokens appended to each request's output. -1 is skipped.

        Tokens on a torch accelerator take the metadata there, so that they never visit the host.
        """
        if device_of(self) is None and not (tensors.is_tensor(token_ids) and token_ids.device.type != "cpu"):
            return self._appended(as_integers("token_ids", token_ids), None)
        if tensors.is_being_compiled(token_ids) and token_ids.device == device_of(self):
            from tpu_spec.metadata import history_operator

            return self._appended(token_ids, history_operator.call)
        return tensors.call_uncompiled(self._advance_tensors, token_ids)

    def _advance_tensors(self, token_ids: Any) -> Self:
        device = device_of(self)
        if tensors.is_tensor(token_ids) and token_ids.device.type != "cpu" and token_ids.device != device:
            return self._moved(token_ids.device)._advance_tensors(token_ids)
        token_ids = tensors.to_device("token_ids", token_ids, device)
        return self._appended(token_ids, torch_devices.runner_for(device))

    def _appended(self, token_ids: Any, run: Callable[..., Any] | None) -> Self:
        arguments = {
            "packed": self._packed,
            "tables": self._tables,
            "token_ids": self._one_row_each(token_ids),
        }
        packed, changed = run(history.append_tokens, arguments) if run else history.append_tokens(**arguments)
        # Not `_replace`, which gives an empty tuple under torch 2.11's `torch.compile`.
        tables = [changed.get(name, self._tables[place]) for place, name in enumerate(Tables._fields)]
        return dataclasses.replace(self, _packed=packed, _tables=Tables(*tables))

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
            _add(batch, 0, params, eos_token_ids, prompt_token_ids, output_token_ids)
        is_row = np.arange(self.padded_num_reqs)[:, None] == row
        tables = {name: np.zeros(x.shape, x.dtype) for name, x in batch.shapes.items()} | batch.tables
        old, new = (
            (self._packed, self._tables),
            (batch.packed, Tables._make(tables[name] for name in Tables._fields)),
        )
        if (device := device_of(self)) is None:
            packed, tables = _select_rows(is_row, new, old)
        else:
            is_row_there, new = jax.tree.map(lambda x: tensors.from_numpy(x, device), (is_row, new))
            packed, tables = jax.tree.map(lambda a, b: a.where(is_row_there, b), new, old)
        on_host = None if self._host_packed is None else np.where(is_row, batch.packed, self._host_packed)
        return dataclasses.replace(self, _packed=packed, _tables=tables, _host_packed=on_host)

    def finished(self, token_ids: Any) -> Any:  # i32[B] or i32[B, n] -> bool[B]
        """Says which rows have ended, for the metadata that `advance(token_ids)` returned.

        Those are the rows with a stop token among `token_ids`, those that have reached `max_tokens`, and
        padding. A stop token is not remembered: replace its row, or keep the flag. A failed row
        shows in `status`.
        """
        if (device := tensor_calls.device_among((token_ids, self._packed))) is None:
            token_ids = as_integers("token_ids", token_ids)
            return _jitted_finished(self._packed, self._one_row_each(token_ids))
        token_ids, packed = (tensors.to_device("token_ids", x, device) for x in (token_ids, self._packed))
        return _finished(packed, self._one_row_each(token_ids))

    def _one_row_each(self, token_ids: Any) -> Any:
        if token_ids.ndim not in (1, 2) or token_ids.shape[0] != self.padded_num_reqs:
            rows = self.padded_num_reqs
            raise ValueError(f"token_ids.shape={tuple(token_ids.shape)} must be ({rows},) or ({rows}, n).")
        if "int" not in str(token_ids.dtype):
            raise ValueError(f"token_ids must hold integers, not {token_ids.dtype}.")
        return token_ids

    def copy_(self, other: Self) -> Self:
        """Gives torch metadata the requests and history of `other`, and returns it.

        On CUDA this overwrites the tensors in place, so that a captured graph replays with the new requests.
        What `advance` returned shares tensors with this, and is spoiled.
        """
        if (device := device_of(self)) is None:
            raise ValueError("copy_ is for metadata on a torch device: JAX arrays cannot be overwritten.")
        if not isinstance(other, TPUSupportedSamplingMetadata):
            raise ValueError(f"other must be a TPUSupportedSamplingMetadata, not {type(other).__name__}.")
        for name in ("padded_num_reqs", "vocab_size", "capacities"):
            if (theirs := getattr(other, name)) != (ours := getattr(self, name)):
                raise ValueError(f"other has {name}={theirs}, but this metadata has {ours}.")
        packed, tables = other._arrays_on(device)
        if device.type in tensors.SHARING_DEVICE_TYPES:  # other batches hold these tensors too
            vars(self).update(_packed=packed, _tables=tables)
        else:
            for target, source in zip(jax.tree.leaves(self), (packed, *tables), strict=True):
                if target is not source:
                    target.copy_(source)
        vars(self).update(_host_packed=other._host_packed)
        vars(self).pop("_flags", None)
        return self

    def _arrays_on(self, device: Any) -> tuple[Any, Tables]:
        return jax.tree.map(lambda x: tensors.to_device("meta", x, device), (self._packed, self._tables))

    def _moved(self, device: Any) -> Self:
        packed, tables = self._arrays_on(device)
        if device.type not in tensors.SHARING_DEVICE_TYPES:
            packed, tables = jax.tree.map(lambda tensor: tensor.clone(), (packed, tables))
        return dataclasses.replace(self, _packed=packed, _tables=tables)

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
        if device_of(self) is None:
            return self._jax_columns().position
        return tensors.column(self._packed, "position")

    @property
    def generators(self) -> dict[int, Any]:
        """Always empty, as in vLLM on TPU. Seeds are part of the arrays."""
        return {}

    @property
    def all_greedy(self) -> bool:
        return self._flags.all_greedy

    @property
    def logprobs(self) -> bool:
        """Whether any request asks for logprobs."""
        return self._flags.logprobs

    @property
    def no_penalties(self) -> bool:
        return self._flags.no_penalties

    @functools.cached_property
    def _flags(self) -> _Flags:
        # The flags stay out of the pytree: there they would either key the compile cache or come back
        # stale from it. So metadata that a jitted function returned reads them from the device, once.
        return _Flags.of(self._packed_on_host())

    def _packed_on_host(self) -> np.ndarray:  # i32[B, columns]
        return tensors.to_numpy(self._packed) if self._host_packed is None else self._host_packed

    def _column(self, name: str) -> Any:  # [B]
        if (device := device_of(self)) is None:
            return getattr(self._jax_columns(), name)
        if device.type not in tensors.SHARING_DEVICE_TYPES:
            return tensors.column(self._packed, name)
        # Cut from the table on the device, it would make a lazy graph depend on whether it was read before.
        return device_cache.shared_copy(name, tensors.column(self._packed_on_host(), name), device)

    def _jax_columns(self) -> Settings:
        if isinstance(self._packed, jax.core.Tracer):
            return settings_of(self)
        key = id(self._packed)
        if key not in _public_columns:
            with jax.ensure_compile_time_eval():  # never cache a tracer
                _public_columns[key] = _unpack_settings(self._packed)
            weakref.finalize(self._packed, _public_columns.pop, key, None)
        return _public_columns[key]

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


def device_of(meta: TPUSupportedSamplingMetadata) -> Any:
    """Returns the torch device that holds the metadata, or None for JAX arrays."""
    return meta._packed.device if tensors.is_tensor(meta._packed) else None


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


def as_integers(name: str, values: Any) -> Any:
    """Returns an integer array that `jax.jit` takes as one argument, without compiling anything."""
    if not isinstance(values, jax.Array):
        values = np.asarray(values)
        if values.size == 0 or values.dtype.kind in "iu":
            values = values.astype(np.int32)
    if not jnp.issubdtype(values.dtype, jnp.integer):
        raise ValueError(f"{name} must hold integers, not {values.dtype}.")
    return values


def _add(
    batch: HostBatch, row: int, params: SamplingParams, eos: Sequence[int], prompt: Any, output: Any
) -> None:
    if isinstance(params, SamplingParams) and (params.n != 1 or params.prompt_logprobs is not None):
        name = "n" if params.n != 1 else "prompt_logprobs"
        raise ValueError(
            f"{name}={getattr(params, name)} needs an Engine. Here a request is one row of logits."
        )
    prompt = None if prompt is None else parse_list("prompt_token_ids", prompt)
    output = () if output is None else output
    batch.add(row, params, eos_token_ids=eos, prompt_token_ids=prompt, output_token_ids=output)


@jax.jit
def _select_rows(is_new: Any, new: Any, old: Any) -> Any:  # bool[B, 1], [1, n] each, [B, n] each
    return jax.tree.map(functools.partial(jnp.where, is_new), new, old)


def _finished(packed: Any, token_ids: Any) -> Any:
    """In operators that JAX and torch share."""
    tokens = token_ids[:, None, None] if token_ids.ndim == 1 else token_ids[:, :, None]
    has_stopped = ((tokens == packed[:, None, layout.FIRST_STOP_COLUMN :]) & (tokens >= 0)).any(2).any(1)
    return has_stopped | (packed[:, COLUMN["max_tokens_left"]] == 0) | (packed[:, COLUMN["is_request"]] == 0)


_jitted_finished = jax.jit(_finished)


def _num_rows(padded_num_reqs: int, num_reqs: int) -> int:
    return parse_integer("padded_num_reqs", padded_num_reqs, low=max(num_reqs, 1))


def _per_request(name: str, lists: Sequence[Any] | None, num_reqs: int) -> Sequence[Any]:
    if lists is None:
        return [None] * num_reqs
    if len(lists) != num_reqs:
        raise ValueError(f"{name} has {len(lists)} lists, but there are {num_reqs} requests.")
    return lists
