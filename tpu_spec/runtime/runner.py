"""Owns the state on the device and dispatches programs on it. No call here waits for a result."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tpu_spec.metadata.layout import Tables
from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata
from tpu_spec.models.interface import ExtraInput
from tpu_spec.models.parallel import put_copies
from tpu_spec.runtime import compile_cache
from tpu_spec.runtime.fused_step import Chunk, FusedStep, Report, Request, State
from tpu_spec.runtime.programs import Programs, mesh_sharding, usual_numerics


class Runner:
    def __init__(self, step: FusedStep) -> None:
        self.step = step
        self.programs = Programs(step)
        self.num_late_compiles = 0  # of programs that a request had to wait for
        self._config = step.config
        self._weights = [x if mesh_sharding(x) else self._put(x) for x in self.programs.weights]
        self._executables: dict[str, jax.stages.Compiled] = {}
        self._state: State | None = None
        self._latest_inputs: dict[Any, tuple[np.ndarray, jax.Array]] = {}

    def compile(self, name: str) -> jax.stages.Compiled:
        if name not in self._executables:
            self._executables[name] = self.programs[name].compile()
        return self._executables[name]

    def admit(self, slot: int, token_ids: np.ndarray, batch: HostBatch) -> None:
        tables = {
            name: self._input(name, batch.tables[name]) if name in batch.tables else self._constant(0, shape)
            for name, shape in batch.shapes.items()
        }
        request = Request(
            self._put(np.pad(token_ids, (0, self._config.max_model_len - len(token_ids)))[None]),
            self._integers("length", [len(token_ids)]),
            TPUSupportedSamplingMetadata(
                self._input("settings", batch.packed), Tables(**tables), batch.vocab_size, batch.capacities
            ),
        )
        self._state = self._executable("admit")(self._take_state(), self._integers("slot", [slot]), request)

    def prefill(
        self,
        slot: int,
        positions: range,
        known_token: int,
        block_tables: np.ndarray,  # i32[1, P]
        grammar_bitmask: np.ndarray | None,
        extra_inputs: Mapping[str, np.ndarray],
    ) -> Report:
        """Runs one chunk. `extra_inputs` covers the whole prompt."""
        width, extras = self._config.prefill_chunk_size, {}
        for name, token in self.step.target.extra_inputs.items():
            if name in extra_inputs:
                padded = np.zeros((1, width, *token.shape), token.dtype)
                padded[0, : len(positions)] = extra_inputs[name][positions.start : positions.stop]
                values = self._put(padded)
            else:
                values = self._constant(0, jax.ShapeDtypeStruct((1, width, *token.shape), token.dtype))
            extras[name] = ExtraInput(values, self._input(name, np.array([name in extra_inputs])))
        chunk = Chunk(
            self._integers("start", [positions.start]),
            self._integers("num_tokens", [len(positions)]),
            self._integers("known_token", [known_token]),
        )
        rows = self._integers("slot", [slot]), self._input("prefill's blocks", block_tables)
        return self._call("prefill", *rows, chunk, self._bitmask(grammar_bitmask, 1, 1), extras)

    def decode(
        self,
        slots: Sequence[int],
        block_tables: np.ndarray,  # i32[len(slots), P]
        num_steps: int,
        grammar_bitmask: np.ndarray | None,
    ) -> Report:
        """Row i of the inputs and of the report belongs to `slots[i]`."""
        size = next(size for size in self._config.batch_buckets if size >= len(slots))
        return self._call(
            f"decode {size}",
            self._integers("slots", [*slots, *[self._config.max_num_seqs] * (size - len(slots))]),
            self._input("blocks", _pad_rows(block_tables, size, 0)),
            self._integers("num_steps", num_steps),
            self._bitmask(grammar_bitmask, size, self.step.num_drafts + 1),
        )

    def _executable(self, name: str) -> jax.stages.Compiled:
        if name not in self._executables:
            self.num_late_compiles += 1
            with compile_cache.using(self._config.cache_dir):
                self.compile(name)
        return self._executables[name]

    def _call(self, name: str, *inputs: Any) -> Report:
        self._state, report = self._executable(name)(self._weights, self._take_state(), *inputs)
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
