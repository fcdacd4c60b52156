"""Moves requests through the engine's slots. Each round is dispatched before the one before it is read.

Nothing here depends on timing, so hosts that are given the same requests dispatch the same calls.
"""

import collections
import copy
import dataclasses
import itertools
import operator
import threading
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from tpu_spec.metadata.draw_params import Status
from tpu_spec.runtime.auto_k import AutoK, Choice
from tpu_spec.runtime.blocks import BlockAllocator
from tpu_spec.runtime.generation import Generation, Progress
from tpu_spec.runtime.outputs import StreamUpdate
from tpu_spec.runtime.report import PackedReport, Report
from tpu_spec.runtime.request import HostRequest
from tpu_spec.runtime.runner import PrefillRow, Runner
from tpu_spec.runtime.stats import EngineStats, Outcome, step_totals
from tpu_spec.runtime.step_times import measure_step_seconds


@dataclasses.dataclass(eq=False)
class _Running:
    """One stay of a sample in a slot."""

    slot: int
    generation: Generation
    prefill_length: int
    # A resumed sample prefills all but its last token, and takes that one in place of a draw. It then
    # stands exactly where it stood, so even the methods whose noise depends on the round repeat their text.
    known_token: int  # -1 for a new sample
    block_keys: list[bytes]  # of the prefill's full blocks, if it may share them
    num_cached: int = 0  # tokens that the prefix cache gave
    num_prefilled: int = 0  # dispatched, not necessarily done
    max_unread: int = 0  # the most tokens that the calls in flight can add
    next_drafts: list[int] = dataclasses.field(default_factory=list)

    @property
    def is_prefilled(self) -> bool:
        return self.num_prefilled == self.prefill_length

    def next_chunk(self, width: int) -> range:
        """Extra inputs cover the prompt alone, and a chunk has them for all its tokens or for none."""
        start, prompt_length = self.num_prefilled, len(self.generation.prompt)
        end = prompt_length if self.generation.extra_inputs and start < prompt_length else self.prefill_length
        return range(start, min(end, start + width))


class _Row(NamedTuple):
    running: _Running
    max_tokens: int  # that the call can add
    scored: range | None = None  # the positions whose prompt logprobs it gives


class _Call(NamedTuple):
    rows: list[_Row]
    report: PackedReport
    choice: Choice | None


class Scheduler:
    """`add` and `abort` only append to queues, so other threads may call them while `step` runs.

    Attributes:
        requests: those that have not had their last update, by id.
        weights_version: what outputs say of the tokens that are drawn from now on.
    """

    def __init__(self, runner: Runner) -> None:
        self.requests: dict[Hashable, HostRequest] = {}
        self.weights_version = 0
        self._runner, self._step, self._config = runner, runner.step, runner.step.config
        self._blocks = BlockAllocator(self._config)
        self._auto_k: AutoK | None = None
        self._waiting: collections.deque[Generation] = collections.deque()
        self._waiting_lock = threading.Lock()  # for adding to the queue, and for replacing it
        self._aborted: collections.deque[HostRequest] = collections.deque()
        self._running: dict[int, _Running] = {}  # by slot, oldest first
        self._unread: collections.deque[_Call] = collections.deque()
        self._updates: list[tuple[Generation, Progress, StreamUpdate]] = []
        self._has_to_catch_up = False
        self._outcomes: collections.Counter[Outcome] = collections.Counter()
        self._stats = EngineStats(
            num_blocks=self._blocks.num_free,
            num_free_blocks=self._blocks.num_free,
            num_steps_by_k=dict.fromkeys(self._step.draft_widths, 0),
            **step_totals({}, self._step.num_drafts),
        )

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @property
    def has_work(self) -> bool:
        return bool(self.requests or self._updates)

    def stats(self) -> EngineStats:
        return dataclasses.replace(
            copy.deepcopy(self._stats),
            num_waiting=self.num_waiting,
            num_running=len(self._running),
            num_free_blocks=self._blocks.num_free,
            num_compiles=self._runner.num_late_compiles,
            **step_totals(dict(self._outcomes), self._step.num_drafts),  # a copy, as `step` may be running
        )

    def add(self, request: HostRequest) -> None:
        with self._waiting_lock:
            self.requests[request.request_id] = request
            self._waiting += request.samples

    def abort(self, request_id: Hashable) -> None:
        if request := self.requests.get(request_id):
            self._aborted.append(request)

    def time_steps(self) -> None:
        """Where K is chosen automatically, this has to happen once before the first request runs."""
        if len(self._step.draft_widths) > 1 and self._auto_k is None:
            self._auto_k = AutoK(self._step.draft_widths, measure_step_seconds(self._runner))

    def step(self) -> list[StreamUpdate]:
        try:
            self._run_round()
            updates = [update for *_, update in self._updates]
        except BaseException:  # Ctrl-C, for one
            self._restart()
            raise
        self._updates = []
        return updates

    def clear(self, *, scores_anew: bool = False) -> None:
        """Empties the device's caches. Unfinished requests go on, and may have their prompts scored again."""
        self._restart(scores_anew)
        self._runner.clear()

    def _restart(self, scores_anew: bool = False) -> None:
        """Forgets all that the device holds, and queues each sample again as it was at its last update.

        It relies only on `requests` and `_updates`, so it repairs an interrupt at any point of a round.
        """
        for generation, progress, _ in self._updates:
            generation.published = progress
        self._unread.clear()
        self._running.clear()
        self._blocks = BlockAllocator(self._config)
        with self._waiting_lock:
            self.requests = {key: request for key, request in self.requests.items() if request.unfinished}
            for request in self.requests.values():
                for generation in request.samples:
                    generation.roll_back()
                if scores_anew:
                    request.score_prompt_anew()
            self._waiting = collections.deque(x for one in self.requests.values() for x in one.unfinished)
            self._has_to_catch_up = bool(self._waiting)

    def _run_round(self) -> None:
        """The round after a restart prefills to the end and waits for its own results. Otherwise frequent
        restarts would each drop the work in flight, and no request would ever get a token.
        """
        catches_up, self._has_to_catch_up = self._has_to_catch_up, False
        self._end_aborted()
        if self._waiting:
            self.time_steps()
        self._make_room()
        num_older_calls = len(self._unread)
        self._prefill(None if catches_up else self._config.max_num_seqs)
        if any(running.generation.grammar for running in self._decoding()):
            # A grammar's masks follow from the latest tokens and drafts, so the host has to catch up.
            self._read(len(self._unread))
            num_older_calls = 0
        self._decode()
        self._read(len(self._unread) if catches_up else num_older_calls)
        if not self._running:
            self._unread.clear()

    def _end_aborted(self) -> None:
        if not self._aborted:
            return
        while self._aborted:
            for generation in self._aborted[0].unfinished:
                generation.abort()
                self._publish(generation)
            self._aborted.popleft()
        with self._waiting_lock:
            self._waiting = collections.deque(x for x in self._waiting if not x.has_had_last_update)

    def _make_room(self) -> None:
        """Gets every running sample the blocks for another round, by preempting the youngest if need be."""
        while not all(map(self._reserve, self._running.values())):
            if self._unread:  # some samples will have finished, and the others grown by less than they could
                self._read(len(self._unread))
            else:
                self._requeue(next(reversed(self._running.values())))
                self._stats.num_preemptions += 1

    def _reserve(self, running: _Running, prefix: Sequence[int] = ()) -> bool:
        num_tokens, k = running.generation.max_length, self._step.num_drafts
        # With blocks for every slot a sample takes its own at once, and its table is copied only once.
        if self._config.pool_size < self._config.max_num_seqs * self._config.blocks_per_sequence:
            # The prefill's token, the next call's tokens, and the drafts that follow them.
            ahead = 1 + self._config.num_steps * (k + 1) + k
            num_tokens = min(num_tokens, running.generation.length + running.max_unread + ahead)
        return self._blocks.reserve(running.slot, num_tokens, prefix)

    def _requeue(self, running: _Running) -> None:
        self._waiting.appendleft(running.generation)
        self._vacate(running)

    def _vacate(self, running: _Running) -> None:
        generation = running.generation
        if generation.prefix_keys and running.is_prefilled and not generation.published.error:
            self._blocks.share(running.slot, generation.prefix_keys.of(generation.sequence))
        del self._running[running.slot]
        self._blocks.release(running.slot)

    def _admit(self) -> None:
        """Takes samples in order. One that has to wait is not overtaken, so it cannot starve."""
        free_slots = (slot for slot in range(self._config.max_num_seqs) if slot not in self._running)
        while self._waiting and len(self._running) < self._config.max_num_seqs:
            generation = self._waiting[0]
            known_token = generation.token_ids[-1] if generation.token_ids else -1
            length = generation.length - (known_token >= 0)
            keys = generation.prefix_keys.of(generation.sequence[:length]) if generation.prefix_keys else []
            running = _Running(next(free_slots), generation, length, known_token, keys)
            prefix = self._cached_prefix(running)
            if prefix is None or not self._reserve(running, prefix):
                return
            running.num_cached = running.num_prefilled = len(prefix) * self._config.block_size
            self._stats.num_cached_tokens += running.num_cached
            self._running[running.slot] = running
            self._waiting.popleft()
            try:
                inputs = generation.take_inputs()
            except ValueError as error:  # the output so far has outgrown a capacity
                generation.fail(str(error))
                self._publish(generation)
                return
            self._runner.admit(running.slot, *inputs, generation.proposer_scope)

    def _cached_prefix(self, running: _Running) -> list[int] | None:
        """Returns None while another sample is still to compute the next block, which is worth the wait."""
        keys, first_to_score = running.block_keys, running.generation.first_position_to_score
        if first_to_score is not None:  # a cached position gives no logits
            keys = keys[: first_to_score // self._config.block_size]
        prefix = self._blocks.find(keys)
        following = slice(len(prefix), len(prefix) + 1)
        is_coming = keys[following] and any(
            other.block_keys[following] == keys[following] for other in self._prefilling()
        )
        return None if is_coming else prefix

    def _prefilling(self) -> list[_Running]:
        return [running for running in self._running.values() if not running.is_prefilled]

    def _decoding(self) -> list[_Running]:
        return [running for running in self._running.values() if running.is_prefilled]

    def _prefill(self, max_passes: int | None) -> None:
        """A bound on the passes keeps a long prompt from holding up decoding."""
        for _ in itertools.islice(itertools.count(), max_passes):
            self._admit()
            if not (pending := self._prefilling()):
                return
            num_tokens = {
                count: sum(len(running.next_chunk(width)) for running in pending[:count])
                for count, width in self._config.prefill_widths.items()
            }
            count = max(num_tokens, key=num_tokens.__getitem__)
            self._prefill_pass(pending[:count], count)

    def _prefill_pass(self, batch: list[_Running], num_rows: int) -> None:
        inputs, rows, size = [], [], self._config.block_size
        for running in batch:
            generation, chunk = running.generation, running.next_chunk(self._config.prefill_widths[num_rows])
            running.num_prefilled = chunk.stop
            first = chunk.start // size
            self._blocks.share(running.slot, running.block_keys[first : chunk.stop // size], first)
            self._stats.num_prefill_tokens += len(chunk)
            is_scored = generation.first_position_to_score is not None
            num_logprobs = (generation.params.prompt_logprobs or 0) if is_scored else -1
            extra_inputs = generation.extra_inputs if chunk.start < len(generation.prompt) else {}
            inputs.append(PrefillRow(running.slot, chunk, running.known_token, num_logprobs, extra_inputs))
            draws = running.is_prefilled and running.known_token < 0
            rows.append(_Row(running, int(draws), chunk if is_scored else None))
        tables = self._blocks.tables([running.slot for running in batch])
        report = self._runner.prefill(inputs, num_rows, tables, self._grammar_bitmask(rows, 0))
        if any(row.running.is_prefilled or row.scored for row in rows):
            self._expect(rows, report)

    def _decode(self) -> None:
        if not (batch := self._decoding()):
            return
        k, choice = self._step.num_drafts, None
        num_steps = 1 if any(running.generation.grammar for running in batch) else self._config.num_steps
        if self._auto_k:
            choice = self._auto_k.choose(self._config.bucket_for(len(batch)), num_steps)
            k, num_steps = choice.k, choice.num_steps
        rows, slots = [_Row(running, num_steps * (k + 1)) for running in batch], [x.slot for x in batch]
        bitmask = self._grammar_bitmask(rows, k)
        report = self._runner.decode(slots, self._blocks.tables(slots), k, num_steps, bitmask)
        self._expect(rows, report, choice or Choice(k, num_steps, k))

    def _grammar_bitmask(self, rows: list[_Row], k: int) -> np.ndarray | None:
        guided = [i for i, row in enumerate(rows) if row.max_tokens and row.running.generation.grammar]
        if not guided:
            return None
        bitmask = np.full(self._runner.programs.grammar_bitmask(len(rows), k + 1).shape, -1, np.int32)
        for index in guided:
            running = rows[index].running
            running.generation.fill_bitmasks(running.next_drafts[:k], bitmask[index])
        return bitmask

    def _expect(self, rows: list[_Row], report: PackedReport, choice: Choice | None = None) -> None:
        generations = [row.running.generation for row in rows]
        report = report.send(
            next_drafts=any(generation.grammar for generation in generations),
            logprobs=any(generation.params.logprobs is not None for generation in generations),
            prompt_logprobs=any(row.scored for row in rows),
        )
        self._unread.append(_Call(rows, report, choice))
        for row in rows:
            row.running.max_unread += row.max_tokens

    def _read(self, num_calls: int) -> None:
        for _ in range(num_calls):
            rows, on_device, choice = self._unread.popleft()
            report = on_device.on_host()
            self._stats.num_fallback_rows += int(report.num_fallbacks)
            if choice:
                self._stats.num_steps_by_k[choice.k] += report.num_steps_run
                if self._auto_k:
                    self._auto_k.observe(choice, np.asarray(report.steps.num_sampled))
            for index, row in enumerate(rows):
                if self._running.get(row.running.slot) is row.running:  # or it has left since the dispatch
                    self._read_row(report, index, row)

    def _read_row(self, report: Report, index: int, row: _Row) -> None:
        running, generation = row.running, row.running.generation
        running.max_unread -= row.max_tokens
        if generation.grammar:
            running.next_drafts = [token for token in report.next_drafts[index].tolist() if token >= 0]
        if row.scored:
            scores = jax.tree.map(operator.itemgetter(index), report.prompt_logprobs)
            generation.record_prompt_logprobs(row.scored, scores)
        if row.max_tokens and not self._retries_without_the_cache(
            running, report.steps.status.item(0, index)
        ):
            generation.record(report.steps, index, self.weights_version)
            self._publish(generation)

    def _retries_without_the_cache(self, running: _Running, first_status: int) -> bool:
        """Attention can spread a NaN to the earlier tokens of a chunk, whose blocks another sample shares."""
        if first_status != Status.NAN_LOGITS:
            return False
        self._blocks.forget(running.block_keys)
        if running.num_cached:
            running.generation.prefix_keys = None
            self._requeue(running)
        return running.num_cached > 0

    def _publish(self, generation: Generation) -> None:
        update, progress = self.requests[generation.request_id].take_update(generation), generation.progress
        self._updates.append((generation, progress, update))  # from here on an interrupt does not undo it
        before, generation.published = generation.published, progress
        self._stats.num_output_tokens += progress.num_tokens - before.num_tokens
        self._outcomes.update(generation.outcomes[before.num_steps :])
        if progress.finish_reason:
            for running in [x for x in self._running.values() if x.generation is generation]:
                self._vacate(running)
            self._stats.num_finished[progress.finish_reason] += 1
        if update.output:
            del self.requests[generation.request_id]
