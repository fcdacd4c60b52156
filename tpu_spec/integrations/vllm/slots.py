"""Gives each request a slot of the device's histories, and fills it once, when the request joins."""

import dataclasses
import itertools
import math
import random
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from tpu_spec.integrations.vllm import histories, parameters
from tpu_spec.integrations.vllm.histories import PADDING_SLOT
from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.params import has_penalties
from tpu_spec.serving.table import Table

_JOINS_PER_COPY = 4


class Slots:
    """Every host makes the same choices here, so nothing may depend on the order of a set.

    Attributes:
        histories: on every chip. Each step donates it, and puts its successor here.
        slot_of: the slots of the requests that draw a token in this step.
    """

    def __init__(self, runner: Any) -> None:
        model, max_num_reqs = runner.model_config, runner.max_num_reqs
        self._vocab_size, self._capacities = (
            model.get_vocab_size(),
            parameters.capacities_of(runner.vllm_config),
        )
        self._tokens_per_step = runner.input_batch.num_speculative_tokens + 1
        whole = NamedSharding(runner.mesh, PartitionSpec())
        self._write = jax.jit(histories.write_records, donate_argnums=0, out_shardings=whole)
        self._widen = jax.jit(histories.widen_histories, static_argnums=1, out_shardings=whole)
        empty = jax.jit(histories.empty_histories, static_argnums=(0, 1, 2), out_shardings=whole)
        self.histories: Table = empty(max_num_reqs + 1, self._vocab_size, self._capacities)
        self.slot_of: dict[str, int] = {}
        self._free = [slot for slot in range(max_num_reqs + 1) if slot != PADDING_SLOT]
        # Replicas share --seed, and must not give their requests the same seeds.
        self._random = random.Random(f"{model.seed} {runner.parallel_config.data_parallel_index}")
        self._seeds: dict[str, int] = {}  # of unseeded requests, for their whole life
        self._step = 0
        self._room_until: dict[str, int] = {}  # the last step that a penalised request's outputs surely fit

    def assign(self, req_ids: list[str], states: Mapping[str, Any]) -> None:
        """Starts a step in which these requests draw. `states` holds tpu-inference's `CachedRequestState`.

        A request that did not draw in the last step has no token in flight, so the host knows its output.
        """
        self._step += 1
        self.release(sorted(self.slot_of.keys() - req_ids))
        if min(self._room_until.values(), default=math.inf) < self._step:
            for req_id in [req_id for req_id, step in self._room_until.items() if step < self._step]:
                self._make_room(states[req_id])
        joining = (states[req_id] for req_id in req_ids if req_id not in self.slot_of)
        while len(self.slot_of) < len(req_ids):
            self._join(list(itertools.islice(joining, _JOINS_PER_COPY)))

    def release(self, req_ids: Iterable[str]) -> None:
        for req_id in req_ids:
            if req_id in self.slot_of:
                self._free.append(self.slot_of.pop(req_id))
                self._room_until.pop(req_id, None)

    def finish(self, req_ids: Iterable[str]) -> None:
        for req_id in sorted(req_ids):
            self.release([req_id])
            self._seeds.pop(req_id, None)

    def warm_up(self) -> None:
        self._join([])

    def _join(self, states: list[Any]) -> None:
        all_params = [parameters.convert(state.sampling_params, self._vocab_size) for state in states]
        for state, params in zip(states, all_params, strict=True):
            if has_penalties(params):
                self._make_room(state)
        batch = HostBatch(_JOINS_PER_COPY, self._vocab_size, self._capacities)
        slots = [PADDING_SLOT] * _JOINS_PER_COPY
        for row, (state, params) in enumerate(zip(states, all_params, strict=True)):
            if params.seed is None:
                seed = self._seeds.setdefault(state.req_id, self._random.getrandbits(64))
                params = dataclasses.replace(params, seed=seed)
            prompt = state.prompt_token_ids if params.repetition_penalty != 1 else ()
            batch.add(
                row,
                params,
                # A multimodal prompt may hold placeholders from outside the vocabulary.
                prompt_token_ids=[token for token in set(prompt) if 0 <= token < self._vocab_size],
                output_token_ids=state.output_token_ids,
            )
            self.slot_of[state.req_id] = slots[row] = self._free.pop()
            batch.write(row, position=state.num_tokens)
        self.histories = self._write(self.histories, histories.as_records(batch, slots))

    def _make_room(self, state: Any) -> None:
        """Counts a request's distinct outputs, which is next needed a quarter of the capacity later."""
        # One step may be in flight, and this one adds its own.
        needed = len(set(state.output_token_ids)) + 2 * self._tokens_per_step
        capacity = self._capacities.max_distinct_output_tokens
        while 4 * needed > 3 * capacity and capacity < self._vocab_size:
            capacity *= 2
        if capacity != self._capacities.max_distinct_output_tokens:  # every program now compiles again
            self._capacities = dataclasses.replace(self._capacities, max_distinct_output_tokens=capacity)
            self.histories = self._widen(self.histories, self._capacities)
        room = capacity - needed if capacity < self._vocab_size else capacity
        self._room_until[state.req_id] = self._step + room // self._tokens_per_step
