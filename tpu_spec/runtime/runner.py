"""Owns the state on the device and dispatches programs on it. No request's call here waits for a result."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tpu_spec.compilation import compile_cache
from tpu_spec.core.jax_settings import usual_numerics
from tpu_spec.metadata.layout import Tables
from tpu_spec.metadata.packing import HostBatch
from tpu_spec.models.interface import ExtraInput
from tpu_spec.models.parallel import put_copies
from tpu_spec.proposers.interface import SCOPE_WORDS
from tpu_spec.runtime.fused_step import FusedStep, State
from tpu_spec.runtime.programs import Programs, mesh_sharding
from tpu_spec.runtime.report import PackedReport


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
        self._spacers: list[jax.Array] = []  # they keep the allocator's gaps apart
        self._joining: dict[int, tuple[np.ndarray, HostBatch]] = {}  # by slot; see `FusedStep.admit`
        self._latest_inputs: dict[Any, tuple[np.ndarray, jax.Array]] = {}

    def compile(self, name: str) -> jax.stages.Compiled:
        if name not in self._executables:
            self._executables[name] = self.programs[name].compile()
        return self._executables[name]

    def admit(self, slot: int, token_ids: np.ndarray, batch: HostBatch, scope: bytes | None) -> None:
        """The request reaches the device before the next call, together with others."""
        scope_words = np.frombuffer(scope or bytes(4 * SCOPE_WORDS), np.int32)
        padding = np.zeros(self._config.max_model_len - len(token_ids), np.int32)
        parts = [slot, len(token_ids)], scope_words, token_ids, padding, batch.packed[0]
        self._joining[slot] = np.concatenate(parts, dtype=np.int32), batch

    def _admit_joining(self) -> None:
        joining, self._joining = [*self._joining.values()], {}
        size = self._config.num_admitted_at_once
        for start in range(0, len(joining), size):
            records, batches = zip(*joining[start : start + size], strict=True)
            tables = Tables._make(self._table(name, batches, size) for name in Tables._fields)
            padded = self._put(_pad_rows(np.stack(records), size, self._config.max_num_seqs))
            state = self._take_state()
            self._state = state._replace(table=self._executable("admit")(state.table, padded, tables))

    def _table(self, name: str, batches: Sequence[HostBatch], size: int) -> jax.Array:
        one = batches[0].shapes[name]
        like = jax.ShapeDtypeStruct((size, one.shape[1]), one.dtype)
        if not any(name in batch.tables for batch in batches):
            return self._constant(0, like)
        rows = [batch.tables.get(name, np.zeros(one.shape, one.dtype)) for batch in batches]
        return self._input(name, _pad_rows(np.concatenate(rows), size, 0))

    def start_without_prefill(self, prompts: np.ndarray, batch: HostBatch) -> None:  # i32[B, T]
        """Makes the first B slots decode from whatever the cache holds, which is enough to time a step."""
        for slot, prompt in enumerate(prompts):
            self.admit(slot, prompt, batch, None)
        self._admit_joining()
        state, is_decoding = self._take_state(), np.arange(self._config.max_num_seqs) < len(prompts)
        state = state._replace(table=state.table._replace(is_decoding=self._put(is_decoding)))
        self._state = jax.block_until_ready(state)

    def wait(self) -> None:
        jax.block_until_ready(self._state)

    def clear(self) -> None:
        """Drops the state, with the KV caches and whatever else a proposer has kept."""
        self._state, self._spacers, self._joining = None, [], {}

    def prefill(
        self,
        rows: Sequence[PrefillRow],
        size: int,  # a key of `prefill_widths`
        block_tables: np.ndarray,  # i32[len(rows), P]
        grammar_bitmask: np.ndarray | None,
    ) -> PackedReport:
        """Runs one chunk of each row."""
        padding = PrefillRow(self._config.max_num_seqs, range(0), -1, -1, {})
        rows = [*rows, *[padding] * (size - len(rows))]
        chunks = [(x.slot, x.positions.start, len(x.positions), x.known_token, x.num_logprobs) for x in rows]
        return self._call(
            self.programs.prefill_name(size),
            self._rows("chunks", chunks, block_tables),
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
    ) -> PackedReport:
        """Row i of the inputs and of the report belongs to `slots[i]`."""
        size = self._config.bucket_for(len(slots))
        return self._call(
            self.programs.decode_name(size, k),
            self._rows("slots", [*slots, *[self._config.max_num_seqs] * (size - len(slots))], block_tables),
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

    def _call(self, name: str, *inputs: Any) -> PackedReport:
        self._admit_joining()
        self._state, report = self._executable(name)(self.weights, self._take_state(), *inputs)
        return report

    def _take_state(self) -> State:
        """A call consumes the state, so one that is interrupted must leave none behind to be used again."""
        state, self._state = self._state, None
        if state is None:
            state, pairs = self._executable("start")()
            self._spacers = [spacer for _, spacer in pairs]
        return state

    def _bitmask(self, bitmask: np.ndarray | None, num_reqs: int, num_positions: int) -> jax.Array:
        if bitmask is None:
            return self._constant(-1, self.programs.grammar_bitmask(num_reqs, num_positions))
        return self._put(_pad_rows(bitmask, num_reqs, -1))

    def _rows(self, name: str, columns: Sequence[Any], block_tables: np.ndarray) -> jax.Array:
        """Joins each row's integers and its block table, which padding lacks."""
        return self._input(
            name, np.column_stack([np.array(columns, np.int32), _pad_rows(block_tables, len(columns), 0)])
        )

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
