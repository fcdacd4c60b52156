"""Owns the state on the device and dispatches programs on it. No request's call here waits for a result."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tpu_spec.compilation import compile_cache
from tpu_spec.metadata import jax_arrays
from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata
from tpu_spec.models.interface import ExtraInput
from tpu_spec.models.parallel import put_copies
from tpu_spec.proposers.interface import SCOPE_WORDS
from tpu_spec.runtime.fused_step import FusedStep, Report, State
from tpu_spec.runtime.programs import Programs, mesh_sharding, usual_numerics


class PrefillRow(NamedTuple):
    slot: int
    positions: range
    known_token: int
    num_logprobs: int
    extra_inputs: Mapping[str, np.ndarray]  # for the whole prompt


class Runner:
    def __init__(self, step: FusedStep) -> None:
        self.programs = Programs(step)
        self.step, self._config = self.programs.step, step.config
        self.num_late_compiles = 0  # of programs that a request had to wait for
        arrays = dict(zip(self.programs.places, jax.tree.leaves(step.weights), strict=True)).values()
        on_device = {id(x): x if mesh_sharding(x) else self._put(x) for x in arrays}
        self.weights: list[Any] = [on_device[id(x)] for x in arrays]  # in the order of `Programs.weights`
        self._executables: dict[str, jax.stages.Compiled] = {}
        self._state: State | None = None
        self._latest_inputs: dict[Any, tuple[np.ndarray, jax.Array]] = {}

    def compile(self, name: str) -> jax.stages.Compiled:
        if name not in self._executables:
            self._executables[name] = self.programs[name].compile()
        return self._executables[name]

    def admit(self, slot: int, token_ids: np.ndarray, batch: HostBatch, scope: bytes | None) -> None:
        mesh = self.step.target.mesh
        arrays = jax_arrays.upload(batch, "mesh", mesh and jax.NamedSharding(mesh, jax.P()))
        self._state = self._executable("admit")(
            self._take_state(),
            self._integers("slot", [slot]),
            TPUSupportedSamplingMetadata(*arrays, batch.vocab_size, batch.capacities),
            self._put(np.pad(token_ids, (0, self._config.max_model_len - len(token_ids)))[None]),
            self._integers("length", [len(token_ids)]),
            self._input("scope", np.frombuffer(scope or bytes(4 * SCOPE_WORDS), np.int32)[None]),
        )

    def start_without_prefill(self, prompts: np.ndarray, batch: HostBatch) -> None:  # i32[B, T]
        """Makes the first B slots decode from whatever the cache holds, which is enough to time a step."""
        for slot, prompt in enumerate(prompts):
            self.admit(slot, prompt, batch, None)
        state, is_decoding = self._take_state(), np.arange(self._config.max_num_seqs) < len(prompts)
        state = state._replace(table=state.table._replace(is_decoding=self._put(is_decoding)))
        self._state = jax.block_until_ready(state)

    def wait(self) -> None:
        jax.block_until_ready(self._state)

    def clear(self) -> None:
        """Drops the state, with the KV caches and whatever else a proposer has kept."""
        self._state = None

    def prefill(
        self,
        rows: Sequence[PrefillRow],
        size: int,  # a key of `prefill_widths`
        block_tables: np.ndarray,  # i32[len(rows), P]
        grammar_bitmask: np.ndarray | None,
    ) -> Report:
        """Runs one chunk of each row."""
        padding = PrefillRow(self._config.max_num_seqs, range(0), -1, -1, {})
        rows = [*rows, *[padding] * (size - len(rows))]
        chunks = [(x.positions.start, len(x.positions), x.known_token, x.num_logprobs) for x in rows]
        return self._call(
            self.programs.prefill_name(size),
            self._integers("slot", [row.slot for row in rows]),
            self._input("prefill's blocks", _pad_rows(block_tables, size, 0)),
            self._integers("chunks", chunks),
            self._bitmask(grammar_bitmask, size, 1),
            {name: self._extra_input(name, rows) for name in self.step.target.extra_inputs},
        )

    def decode(
        self,
        slots: Sequence[int],
        block_tables: np.ndarray,  # i32[len(slots), P]
        k: int,
        num_steps: int,
        grammar_bitmask: np.ndarray | None,
    ) -> Report:
        """Row i of the inputs and of the report belongs to `slots[i]`."""
        size = self._config.bucket_for(len(slots))
        return self._call(
            self.programs.decode_name(size, k),
            self._integers("slots", [*slots, *[self._config.max_num_seqs] * (size - len(slots))]),
            self._input("blocks", _pad_rows(block_tables, size, 0)),
            self._constant(num_steps, jax.ShapeDtypeStruct((), np.int32)),
            self._bitmask(grammar_bitmask, size, k + 1),
        )

    def _extra_input(self, name: str, rows: Sequence[PrefillRow]) -> ExtraInput:
        token, is_given = self.step.target.extra_inputs[name], [name in row.extra_inputs for row in rows]
        shape = (len(rows), self._config.prefill_widths[len(rows)], *token.shape)
        if any(is_given):
            padded = np.zeros(shape, token.dtype)
            for index in np.flatnonzero(is_given).tolist():
                _, positions, *_, extra_inputs = rows[index]
                padded[index, : len(positions)] = extra_inputs[name][positions.start : positions.stop]
            values = self._put(padded)
        else:
            values = self._constant(0, jax.ShapeDtypeStruct(shape, token.dtype))
        return ExtraInput(values, self._input(name, np.array(is_given)))

    def _executable(self, name: str) -> jax.stages.Compiled:
        if name not in self._executables:
            self.num_late_compiles += 1
            with compile_cache.using(self._config.cache_dir):
                self.compile(name)
        return self._executables[name]

    def _call(self, name: str, *inputs: Any) -> Report:
        self._state, report = self._executable(name)(self.weights, self._take_state(), *inputs)
        return report

    def _take_state(self) -> State:
        """A call consumes the state, so one that is interrupted must leave none behind to be used again."""
        state, self._state = self._state, None
        return self._executable("start")() if state is None else state

    def _bitmask(self, bitmask: np.ndarray | None, num_reqs: int, num_positions: int) -> jax.Array:
        if bitmask is None:
            return self._constant(-1, self.programs.grammar_bitmask(num_reqs, num_positions))
        return self._put(_pad_rows(bitmask, num_reqs, -1))

    def _integers(self, name: str, values: Any) -> jax.Array:
        return self._input(name, np.array(values, np.int32))

    def _input(self, name: str, values: np.ndarray) -> jax.Array:
        """Returns the values on the device, with a copy only if they differ from the last of this name."""
        key = (name, values.shape)
        if key not in self._latest_inputs or not np.array_equal(self._latest_inputs[key][0], values):
            self._latest_inputs[key] = (values, self._put(values))
        return self._latest_inputs[key][1]

    def _constant(self, value: int, like: jax.ShapeDtypeStruct) -> jax.Array:
        key = (value, like.shape, like.dtype)
        if key not in self._latest_inputs:
            values = np.full(like.shape, value, like.dtype)
            self._latest_inputs[key] = (values, self._put(values))
        return self._latest_inputs[key][1]

    @usual_numerics()
    def _put(self, values: np.ndarray) -> jax.Array:
        return put_copies(values, self.step.target.mesh)


def _pad_rows(rows: np.ndarray, count: int, value: int) -> np.ndarray:
    return np.concatenate([rows, np.full((count - len(rows), *rows.shape[1:]), value, rows.dtype)])
