"""Gives each request a slot of the device's histories, and fills it once, when the request joins."""

import dataclasses
import random
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from tpu_spec.integrations.vllm import histories, parameters
from tpu_spec.integrations.vllm.histories import PADDING_SLOT, Tiers
from tpu_spec.metadata.layout import Capacities
from tpu_spec.metadata.packing import HostBatch
from tpu_spec.serving.table import Table

_JOINS_PER_COPY = 4


class Slots:
    """Every host makes the same choices here, so nothing may depend on the order of a set.

    Attributes:
        histories: on every chip. Each step donates it, and puts its successor here.
        slot_of: the slots of the requests that are past their prompts.
        num_logprobs: for those of them that ask for logprobs, how many beside the token's own.
    """

    def __init__(self, runner: Any, tiers: Tiers) -> None:
        model, max_num_reqs = runner.model_config, runner.max_num_reqs
        self._config, self._vocab_size, self._tiers = runner.vllm_config, model.get_vocab_size(), tiers
        whole = NamedSharding(runner.mesh, PartitionSpec())
        self._write = jax.jit(
            histories.write_records, donate_argnums=0, static_argnums=2, out_shardings=whole
        )
        empty = jax.jit(histories.empty_histories, static_argnums=(0, 1, 2), out_shardings=whole)
        self.histories: Table = empty(max_num_reqs + 1, self._vocab_size, tiers[-1])
        self.slot_of: dict[str, int] = {}
        self.num_logprobs: dict[str, int] = {}
        self._free = [slot for slot in range(max_num_reqs + 1) if slot != PADDING_SLOT]
        # Replicas share --seed, and must not give their requests the same seeds.
        self._random = random.Random(f"{model.seed} {runner.parallel_config.data_parallel_index}")
        self._seeds: dict[str, int] = {}  # of unseeded requests, for their whole life

    def assign(self, req_ids: list[str], states: Mapping[str, Any]) -> None:
        """Starts a step in which these requests draw. `states` holds tpu-inference's `CachedRequestState`.

        A request keeps its slot through a step without it, as pipeline stages take turns with parts of the
        batch. It has no token in flight by then, so if it does lose the slot, the host knows its output.
        """
        joining = [states[req_id] for req_id in req_ids if req_id not in self.slot_of]
        if len(joining) > len(self._free):  # preempted requests hold them
            self.release(sorted(self.slot_of.keys() - req_ids))
        for start in range(0, len(joining), _JOINS_PER_COPY):
            some = joining[start : start + _JOINS_PER_COPY]
            # Only a request that resumes can bring a long output.
            longest = max(len(state.output_token_ids) for state in some)
            self._join(some, self._tiers[0 if longest <= self._tiers[0].max_distinct_output_tokens else -1])

    def release(self, req_ids: Iterable[str]) -> None:
        for req_id in req_ids:
            if req_id in self.slot_of:
                self._free.append(self.slot_of.pop(req_id))
                self.num_logprobs.pop(req_id, None)

    def finish(self, req_ids: Iterable[str]) -> None:
        for req_id in sorted(req_ids):
            self.release([req_id])
            self._seeds.pop(req_id, None)

    def warm_up(self) -> None:
        for capacities in (self._tiers[0], self._tiers[-1]):
            self._join([], capacities)

    def _join(self, states: list[Any], capacities: Capacities) -> None:
        batch = HostBatch(_JOINS_PER_COPY, self._vocab_size, capacities)
        slots = [PADDING_SLOT] * _JOINS_PER_COPY
        for row, state in enumerate(states):
            params = parameters.convert(state.sampling_params, self._vocab_size)
            if params.seed is None:
                seed = self._seeds.setdefault(state.req_id, self._random.getrandbits(64))
                params = dataclasses.replace(params, seed=seed)
            tags = parameters.thinking_tags(params, self._config)
            prompt = state.prompt_token_ids
            if tags is None:  # then only the repetition penalty reads the prompt, as a set
                prompt = set(prompt) if params.repetition_penalty != 1 else ()
            batch.add(
                row,
                params,
                # A multimodal prompt may hold placeholders from outside the vocabulary.
                prompt_token_ids=[token for token in prompt if 0 <= token < self._vocab_size],
                output_token_ids=state.output_token_ids,
                thinking_tags=tags,
            )
            batch.write(row, position=state.num_tokens)
            self.slot_of[state.req_id] = slots[row] = self._free.pop()
            if params.logprobs is not None:
                self.num_logprobs[state.req_id] = params.logprobs
        self.histories = self._write(self.histories, histories.as_records(batch, slots), capacities)
