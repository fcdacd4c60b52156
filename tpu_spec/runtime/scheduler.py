"""Moves requests through the engine's slots. Each round is dispatched before the one before it is read.

Nothing here depends on timing, so hosts that are given the same requests dispatch the same calls.
"""

import collections
import copy
import dataclasses
import operator
from collections.abc import Hashable
from typing import NamedTuple

import jax
import numpy as np

from tpu_spec.runtime.blocks import BlockAllocator
from tpu_spec.runtime.fused_step import Report
from tpu_spec.runtime.generation import Generation
from tpu_spec.runtime.outputs import StreamUpdate
from tpu_spec.runtime.runner import Runner
from tpu_spec.runtime.stats import EngineStats


@dataclasses.dataclass(eq=False)
class _Seat:
    """One stay of a request in a slot."""

    slot: int
    generation: Generation
    prefill_length: int
    # A resumed request prefills all but its last token, and takes that one in place of a draw. It then
    # stands exactly where it stood, so even the methods whose noise depends on the round repeat their text.
    known_token: int  # -1 for a new request
    num_prefilled: int = 0  # dispatched, not necessarily done
    max_unread: int = 0  # the most tokens that the calls in flight can add
    next_drafts: list[int] = dataclasses.field(default_factory=list)

    @property
    def is_prefilled(self) -> bool:
        return self.num_prefilled == self.prefill_length


class _Call(NamedTuple):
    seats: list[_Seat]  # by row of the report
    report: Report
    max_tokens: int  # that it can add to a request


class Scheduler:
    """`add` and `abort` only append to queues, so other threads may call them while `step` runs.

    Attributes:
        requests: those that have not had their last update, by id.
    """

    def __init__(self, runner: Runner) -> None:
        self.requests: dict[Hashable, Generation] = {}
        self._runner, self._config = runner, runner.step.config
        self._num_drafts = runner.step.num_drafts
        self._blocks = BlockAllocator(self._config)
        self._waiting: collections.deque[Generation] = collections.deque()
        self._aborted: collections.deque[Generation] = collections.deque()
        self._seats: dict[int, _Seat] = {}  # by slot, oldest first
        self._unread: collections.deque[_Call] = collections.deque()
        self._updates: list[StreamUpdate] = []
        self._stats = EngineStats(
            num_blocks=self._blocks.num_free,
            num_free_blocks=self._blocks.num_free,
            drafted_by_position=[0] * self._num_drafts,
            accepted_by_position=[0] * self._num_drafts,
        )

    @property
    def num_waiting(self) -> int:
        return len(self.requests) - len(self._seats)

    @property
    def has_work(self) -> bool:
        return bool(self.requests or self._updates)

    def stats(self) -> EngineStats:
        return dataclasses.replace(
            copy.deepcopy(self._stats),
            num_waiting=self.num_waiting,
            num_running=len(self._seats),
            num_free_blocks=self._blocks.num_free,
            num_compiles=self._runner.num_late_compiles,
        )

    def add(self, generation: Generation) -> None:
        self.requests[generation.request_id] = generation
        self._waiting.append(generation)

    def abort(self, request_id: Hashable) -> None:
        if generation := self.requests.get(request_id):
            self._aborted.append(generation)

    def step(self) -> list[StreamUpdate]:
        try:
            self._run_round()
        except BaseException:  # Ctrl-C, for one. The device's state may be lost, but the host's is enough.
            self._unread.clear()
            for seat in reversed(list(self._seats.values())):
                self._requeue(seat)
            self._blocks = BlockAllocator(self._config)
            self._aborted += [generation for generation in self._waiting.copy() if generation.is_finished]
            raise
        updates, self._updates = self._updates, []
        return updates

    def _run_round(self) -> None:
        self._end_aborted()
        self._make_room()
        num_older_calls = len(self._unread)
        self._admit()
        self._prefill()
        if any(seat.generation.grammar for seat in self._decoding()):
            # A grammar's masks follow from the latest tokens and drafts, so the host has to catch up.
            self._read(len(self._unread))
            num_older_calls = 0
        self._decode()
        self._read(num_older_calls)
        if not self._seats:
            self._unread.clear()

    def _end_aborted(self) -> None:
        while self._aborted:
            generation = self._aborted.popleft()
            if self.requests.get(generation.request_id) is generation:
                generation.abort()
                self._publish(generation)

    def _make_room(self) -> None:
        """Gets every running request the blocks for another round, by preempting the youngest if need be."""
        while not all(map(self._reserve, self._seats.values())):
            if self._unread:  # some requests will have finished, and the others grown by less than they could
                self._read(len(self._unread))
            else:
                self._requeue(next(reversed(self._seats.values())))
                self._stats.num_preemptions += 1

    def _reserve(self, seat: _Seat) -> bool:
        num_tokens = seat.generation.max_length
        # With blocks for every slot a request takes its own at once, and its table is copied only once.
        if self._config.pool_size < self._config.max_num_seqs * self._config.blocks_per_sequence:
            # The prefill's token, the next call's tokens, and the drafts that follow them.
            ahead = 1 + self._config.num_steps * (self._num_drafts + 1) + self._num_drafts
            num_tokens = min(num_tokens, seat.generation.length + seat.max_unread + ahead)
        return self._blocks.reserve(seat.slot, num_tokens)

    def _requeue(self, seat: _Seat) -> None:
        self._waiting.appendleft(seat.generation)
        self._vacate(seat.slot)

    def _vacate(self, slot: int) -> None:
        del self._seats[slot]
        self._blocks.release(slot)

    def _admit(self) -> None:
        """Takes requests in order. One that has to wait for blocks is not overtaken, so it cannot starve."""
        free_slots = [slot for slot in reversed(range(self._config.max_num_seqs)) if slot not in self._seats]
        while self._waiting and free_slots:
            generation = self._waiting[0]
            if generation.is_finished:  # aborted while it waited
                self._waiting.popleft()
                continue
            known_token = generation.token_ids[-1] if generation.token_ids else -1
            seat = _Seat(free_slots[-1], generation, generation.length - (known_token >= 0), known_token)
            if not self._reserve(seat):
                return
            self._seats[free_slots.pop()] = seat
            self._waiting.popleft()
            try:
                inputs = generation.take_inputs()
            except ValueError as error:  # the output so far has outgrown a capacity
                generation.fail(str(error))
                self._publish(generation)
            else:
                self._runner.admit(seat.slot, *inputs)

    def _prefill(self) -> None:
        """Runs a bounded number of chunks, so that a long prompt does not hold up decoding."""
        num_chunks = 0
        for seat in self._seats.values():
            while not seat.is_prefilled and num_chunks < self._config.max_num_seqs:
                self._prefill_chunk(seat)
                num_chunks += 1

    def _prefill_chunk(self, seat: _Seat) -> None:
        generation, start = seat.generation, seat.num_prefilled
        # Extra inputs cover the prompt alone, and a chunk has them for all its tokens or for none.
        extra_inputs = generation.extra_inputs if start < len(generation.prompt) else {}
        end = len(generation.prompt) if extra_inputs else seat.prefill_length
        seat.num_prefilled = end = min(end, start + self._config.prefill_chunk_size)
        draws = seat.is_prefilled and seat.known_token < 0
        report = self._runner.prefill(
            seat.slot,
            range(start, end),
            seat.known_token,
            self._blocks.tables([seat.slot]),
            self._grammar_bitmask([seat], 1) if draws else None,
            extra_inputs,
        )
        self._stats.num_prefill_tokens += end - start
        if seat.is_prefilled:
            self._expect(_Call([seat], report, int(draws)))

    def _decoding(self) -> list[_Seat]:
        return [seat for seat in self._seats.values() if seat.is_prefilled]

    def _decode(self) -> None:
        if seats := self._decoding():
            bitmask = self._grammar_bitmask(seats, self._num_drafts + 1)
            num_steps = self._config.num_steps if bitmask is None else 1
            slots = [seat.slot for seat in seats]
            report = self._runner.decode(slots, self._blocks.tables(slots), num_steps, bitmask)
            self._expect(_Call(seats, report, num_steps * (self._num_drafts + 1)))

    def _grammar_bitmask(self, seats: list[_Seat], num_positions: int) -> np.ndarray | None:
        if not any(seat.generation.grammar for seat in seats):
            return None
        shape = self._runner.programs.grammar_bitmask(len(seats), num_positions).shape
        bitmask = np.full(shape, -1, np.int32)
        for seat, rows in zip(seats, bitmask, strict=True):
            seat.generation.fill_bitmasks(seat.next_drafts, rows)
        return bitmask

    def _expect(self, call: _Call) -> None:
        self._unread.append(call)
        for seat in call.seats:
            seat.max_unread += call.max_tokens

    def _read(self, num_calls: int) -> None:
        for _ in range(num_calls):
            seats, report, max_tokens = self._unread.popleft()
            steps, next_drafts = jax.device_get(report)
            for row, seat in enumerate(seats):
                if self._seats.get(seat.slot) is not seat:  # it has left since the call was dispatched
                    continue
                seat.max_unread -= max_tokens
                seat.next_drafts = [token for token in next_drafts[row].tolist() if token >= 0]
                if max_tokens:
                    own_steps = jax.tree.map(operator.itemgetter((slice(None), row)), steps)
                    seat.generation.record(own_steps, self._stats)
                    self._publish(seat.generation)

    def _publish(self, generation: Generation) -> None:
        update = generation.take_update()
        self._updates.append(update)
        if update.output:
            for slot in [slot for slot, seat in self._seats.items() if seat.generation is generation]:
                self._vacate(slot)
            del self.requests[generation.request_id]
            self._stats.num_finished[update.output.finish_reason] += 1
