"""Runs rounds of rollouts on one engine, which sleeps whenever it has none.

It has a thread of its own. Tunix's agentic learners call from many threads, whose samples should share a
batch. And Tunix calls with its mesh set, under which its models would split a batch as a trainer does.
"""

import collections
import dataclasses
import operator
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from tpu_spec.metadata.params import SamplingParams
from tpu_spec.runtime.engine import Engine
from tpu_spec.runtime.outputs import RequestOutput
from tpu_spec.runtime.stats import EngineStats

Convert = Callable[[Any], Any]  # from a Tunix model's state to the engine's weights


@dataclasses.dataclass(eq=False)
class Round:
    state: Any  # of the Tunix model
    requests: list[tuple[np.ndarray, SamplingParams]]
    max_model_len: int
    outputs: dict[int, RequestOutput] = dataclasses.field(default_factory=dict)
    result: Future[list[RequestOutput]] = dataclasses.field(default_factory=Future)


class Worker:
    def __init__(self, build: Callable[[Any, int, int], tuple[Engine, Convert]]) -> None:
        """`build` takes a state, the longest sequence and the number of samples in a round."""
        self._build, self._thread = build, ThreadPoolExecutor(1, "tpu_spec_rollouts")
        self._engine: Any = None
        self._loaded: list[jax.Array] = []  # the arrays of the state that the engine has now
        self._waiting: collections.deque[Round] = collections.deque()
        self._running: set[Round] = set()

    def run(self, work: Round) -> list[RequestOutput]:
        self._waiting.append(work)
        self._thread.submit(self._serve)
        return work.result.result()

    def stats(self) -> EngineStats | None:
        return self._engine and self._engine.stats()

    def _serve(self) -> None:
        while self._waiting or self._running:
            try:
                while self._waiting and (not self._running or self._fits(self._waiting[0])):
                    self._admit(self._waiting.popleft())
                self._step()
            except BaseException as error:  # each caller gets it, and the next round gets a new engine
                failed, self._running, self._engine, self._loaded = self._running, set(), None, []
                for work in failed:
                    work.result.set_exception(error)

    def _fits(self, work: Round) -> bool:
        return self._engine is not None and work.max_model_len <= self._engine.max_model_len

    def _admit(self, work: Round) -> None:
        self._running.add(work)
        arrays = jax.tree.leaves(work.state)
        if not self._fits(work):
            self._engine = None  # frees its cache first
            self._engine, self._convert = self._build(work.state, work.max_model_len, len(work.requests))
        elif not (self._loaded and all(map(operator.is_, arrays, self._loaded))):
            self._engine.update_weights(self._convert(work.state))
            self._engine.wake_up()
        self._loaded = arrays
        for index in _new_prompts_first([prompt for prompt, _ in work.requests], self._engine.max_num_seqs):
            prompt, params = work.requests[index]
            try:
                self._engine.add_request((work, index), prompt, params, cache_salt="one trainer")
            except ValueError as error:
                self._fail(work, ValueError(f"Prompt {index}: {error}"))
                return

    def _step(self) -> None:
        for update in self._engine.step():
            work, index = update.request_id
            if update.output and work in self._running:
                work.outputs[index] = update.output
                if update.output.error:
                    self._fail(work, RuntimeError(f"Prompt {index}: {update.output.error}"))
        finished = [work for work in self._running if len(work.outputs) == len(work.requests)]
        if len(finished) == len(self._running) and not self._waiting:
            self._engine.sleep(weights="discard")  # before the trainer goes on, which needs the memory
            self._loaded = []
        for work in finished:
            self._running.remove(work)
            work.result.set_result([work.outputs[index] for index in range(len(work.requests))])

    def _fail(self, work: Round, error: Exception) -> None:
        for index in range(len(work.requests)):
            self._engine.abort((work, index))
        self._running.remove(work)
        work.result.set_exception(error)


def _new_prompts_first(prompts: list[np.ndarray], batch_size: int) -> list[int]:
    """Orders each batch's samples. A repeated prompt waits for its first, and holds up all behind it."""
    firsts: dict[bytes, int] = {}
    is_repeated = [
        firsts.setdefault(prompt.tobytes(), index) != index for index, prompt in enumerate(prompts)
    ]
    return sorted(range(len(prompts)), key=lambda index: (index // batch_size, is_repeated[index]))
