"""Moves requests through the engine's slots. Each round is dispatched before the one before it is read."""

import collections
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata
from tpu_spec.runtime.fused_step import Report
from tpu_spec.runtime.generation import Generation
from tpu_spec.runtime.outputs import StreamUpdate
from tpu_spec.runtime.runner import Runner


class _Call(NamedTuple):
    generations: list[Generation]  # by row of the report
    report: Report


class Scheduler:
    def __init__(
        self, runner: Runner, generations: Iterable[Generation], eos_token_ids: Sequence[int]
    ) -> None:
        self._runner, self._config, self._eos_token_ids = runner, runner.step.config, eos_token_ids
        self._waiting = collections.deque(generations)
        self._slots: dict[int, Generation] = {}  # oldest first
        self._unread: collections.deque[_Call] = collections.deque()

    def run(self) -> Iterator[StreamUpdate]:
        while self._waiting or self._slots:
            num_older_calls = len(self._unread)
            self._admit()
            self._prefill()
            if any(generation.grammar for generation in self._decoding().values()):
                # A grammar's masks follow from the latest tokens and drafts, so the host has to catch up.
                yield from self._read(len(self._unread))
                num_older_calls = 0
            self._decode()
            yield from self._read(num_older_calls)

    def _admit(self) -> None:
        for slot in range(self._config.max_num_seqs):
            if self._waiting and slot not in self._slots:
                generation = self._slots[slot] = self._waiting.popleft()
                meta = TPUSupportedSamplingMetadata.from_params(
                    [generation.params],
                    padded_num_reqs=1,
                    vocab_size=self._runner.step.target.vocab_size,
                    eos_token_ids=self._eos_token_ids,
                    prompt_token_ids=[generation.prompt.tolist()],
                    capacities=self._config.request_capacities,
                )
                self._runner.admit(slot, generation.prompt, meta)

    def _prefill(self) -> None:
        """Runs a bounded number of chunks, so that a long prompt does not hold up decoding."""
        num_chunks = 0
        for slot, generation in self._slots.items():
            while not generation.is_prefilled and num_chunks < self._config.max_num_seqs:
                start = generation.num_prefilled
                generation.num_prefilled += self._config.prefill_chunk_size
                bitmask = self._grammar_bitmask([generation], 1) if generation.is_prefilled else None
                report = self._runner.prefill(slot, start, bitmask, generation.extra_inputs)
                if generation.is_prefilled:
                    self._unread.append(_Call([generation], report))
                num_chunks += 1

    def _decoding(self) -> dict[int, Generation]:
        return {slot: generation for slot, generation in self._slots.items() if generation.is_prefilled}

    def _decode(self) -> None:
        if decoding := self._decoding():
            generations = list(decoding.values())
            bitmask = self._grammar_bitmask(generations, self._runner.step.num_drafts + 1)
            num_steps = self._config.num_steps if bitmask is None else 1
            self._unread.append(_Call(generations, self._runner.decode(list(decoding), num_steps, bitmask)))

    def _grammar_bitmask(self, generations: list[Generation], num_positions: int) -> np.ndarray | None:
        if not any(generation.grammar for generation in generations):
            return None
        bitmask = np.full(
            self._runner.programs.grammar_bitmask(len(generations), num_positions).shape, -1, np.int32
        )
        for generation, rows in zip(generations, bitmask, strict=True):
            generation.fill_bitmasks(rows)
        return bitmask

    def _read(self, num_calls: int) -> Iterator[StreamUpdate]:
        for _ in range(num_calls):
            generations, report = self._unread.popleft()
            steps, next_drafts = jax.device_get(report)
            slot_of = {generation: slot for slot, generation in self._slots.items()}
            for row, generation in enumerate(generations):
                if generation not in slot_of:  # it finished in an earlier call
                    continue
                generation.record(jax.tree.map(operator.itemgetter((slice(None), row)), steps))
                generation.next_drafts = [token for token in next_drafts[row].tolist() if token >= 0]
                generation.advance_grammar()
                if generation.is_finished:
                    del self._slots[slot_of[generation]]
                yield generation.take_update()
