"""Owns the state on the device and dispatches programs on it. No call here waits for a result."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata
from tpu_spec.models.interface import ExtraInput
from tpu_spec.runtime.fused_step import FusedStep, Report, Request, State
from tpu_spec.runtime.programs import Programs


def _integers(*rows: Any) -> np.ndarray:
    return np.array(rows, np.int32)


class Runner:
    def __init__(self, step: FusedStep) -> None:
        self.step = step
        self.programs = Programs(step)
        self._config = step.config
        self._weights = jax.device_put(self.programs.weights)
        self._executables: dict[str, jax.stages.Compiled] = {}
        self._state: State | None = None
        self._latest_inputs: dict[Any, tuple[np.ndarray, jax.Array]] = {}

    def compile(self, name: str) -> jax.stages.Compiled:
        if name not in self._executables:
            self._executables[name] = self.programs[name].compile()
        return self._executables[name]

    def admit(self, slot: int, prompt: np.ndarray, meta: TPUSupportedSamplingMetadata) -> None:
        config = self._config
        token_ids = np.pad(prompt, (0, config.max_model_len - len(prompt)))
        block_table = slot * config.blocks_per_sequence + np.arange(config.blocks_per_sequence)
        slot_ids, tokens, length, blocks = jax.device_put(
            [_integers(x) for x in (slot, token_ids, len(prompt), block_table)]
        )
        self._state = self.compile("admit")(
            self._take_state(), slot_ids, Request(tokens, length, blocks, meta)
        )

    def prefill(
        self,
        slot: int,
        start: int,
        grammar_bitmask: np.ndarray | None,
        extra_inputs: Mapping[str, np.ndarray],
    ) -> Report:
        """Runs the chunk from `start` on. `extra_inputs` covers the whole prompt."""
        width, chunks = self._config.prefill_chunk_size, {}
        for name, token in self.step.target.extra_inputs.items():
            values = np.zeros((1, width, *token.shape), token.dtype)
            if name in extra_inputs:
                given = extra_inputs[name][start : start + width]
                values[0, : len(given)] = given
            chunks[name] = ExtraInput(
                self._input(name, values), self._input(name, np.array([name in extra_inputs]))
            )
        inputs = self._input("slot", _integers(slot)), self._input("start", _integers(start))
        return self._call("prefill", *inputs, self._bitmask(grammar_bitmask, 1, 1), chunks)

    def decode(self, slots: Sequence[int], num_steps: int, grammar_bitmask: np.ndarray | None) -> Report:
        """Row i of `grammar_bitmask` and of the report belongs to `slots[i]`."""
        size = next(size for size in self._config.batch_buckets if size >= len(slots))
        slot_ids = _integers(*slots, *[self._config.max_num_seqs] * (size - len(slots)))
        return self._call(
            f"decode {size}",
            self._input("slots", slot_ids),
            self._input("num_steps", np.array(num_steps, np.int32)),
            self._bitmask(grammar_bitmask, size, self.step.num_drafts + 1),
        )

    def _call(self, name: str, *inputs: Any) -> Report:
        self._state, report = self.compile(name)(self._weights, self._take_state(), *inputs)
        return report

    def _take_state(self) -> State:
        """A call consumes the state, so one that is interrupted must leave none behind to be used again."""
        state, self._state = self._state, None
        return self.compile("start")() if state is None else state

    def _bitmask(self, bitmask: np.ndarray | None, num_reqs: int, num_positions: int) -> jax.Array:
        shape = self.programs.grammar_bitmask(num_reqs, num_positions).shape
        if bitmask is None:
            return self._input("no grammar", np.broadcast_to(np.int32(-1), shape), is_constant=True)
        return jax.device_put(
            np.pad(bitmask, ((0, num_reqs - len(bitmask)), (0, 0), (0, 0)), constant_values=-1)
        )

    def _input(self, name: str, values: np.ndarray, *, is_constant: bool = False) -> jax.Array:
        """Returns the values on the device, with a copy only if they differ from the last of this name."""
        key = (name, values.shape)
        latest = self._latest_inputs.get(key)
        if latest is None or not (is_constant or np.array_equal(latest[0], values)):
            latest = self._latest_inputs[key] = (values, jax.device_put(np.array(values)))
        return latest[1]
