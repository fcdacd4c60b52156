"""One request in the worker, packed once when it joins the batch."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from tpu_spec.integrations.vllm import admission
from tpu_spec.metadata.layout import Capacities
from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.params import SamplingParams, has_penalties


class Request:
    def __init__(self, state: Any, vocab_size: int) -> None:
        """`state` is tpu-inference's `CachedRequestState`, whose output the runner keeps up to date."""
        self._state = state
        self._params = params = admission.convert(state.sampling_params, vocab_size)
        self.is_seeded = params.seed is not None
        # vLLM has no way for a row to fail, so one with no token to give gives the token that ends it.
        eos_token_id = getattr(state.sampling_params, "eos_token_id", None) or 0
        self.fallback_token_id = eos_token_id if 0 <= eos_token_id < vocab_size else 0
        self._row = HostBatch(1, vocab_size, _capacities_for(params))
        # Every host must pack the same row. An unseeded request's seed comes from the runner's key.
        seeded = dataclasses.replace(params, seed=params.seed or 0)
        prompt = state.prompt_token_ids if params.repetition_penalty != 1 else ()
        # A multimodal prompt may hold placeholders from outside the vocabulary.
        self._row.add(0, seeded, prompt_token_ids=[token for token in prompt if 0 <= token < vocab_size])

    @property
    def position(self) -> int:
        return len(self._state.prompt_token_ids) + len(self._state.output_token_ids)

    @property
    def is_plain_greedy(self) -> bool:
        params = self._params
        return not (params.temperature or self._row.tables or has_penalties(params) or params.min_tokens)

    def capacities(self, num_new_tokens: int) -> Capacities:
        """Returns the room that the request needs for a step that adds up to `num_new_tokens`."""
        capacities, outputs = self._row.capacities, self._state.output_token_ids
        if (
            not has_penalties(self._params)
            or len(outputs) + num_new_tokens <= capacities.max_distinct_output_tokens
        ):
            return capacities
        return _grown(capacities, max_distinct_output_tokens=len(set(outputs)) + num_new_tokens)

    def write(self, batch: HostBatch, row: int) -> None:
        batch.copy_row(row, self._row)
        params, outputs = self._params, self._state.output_token_ids
        if has_penalties(params) or params.bad_words_token_ids:
            batch.add_outputs(row, params, np.array(outputs, np.int32))
        elif params.min_tokens:
            batch.write(row, min_tokens_left=max(params.min_tokens - len(outputs), 0))


def largest(needs: Iterable[Capacities]) -> Capacities:
    distinct = {admission.CAPACITIES, *needs}
    fields = [field.name for field in dataclasses.fields(Capacities)]
    return Capacities(**{name: max(getattr(need, name) for need in distinct) for name in fields})


def _capacities_for(params: SamplingParams) -> Capacities:
    words = params.bad_words_token_ids or ()
    return _grown(
        admission.CAPACITIES,
        max_logit_bias=len(params.logit_bias or ()),
        max_stop_token_ids=len(params.stop_token_ids or ()),
        max_bad_words_tokens=sum(map(len, words)),
        max_bad_word_length=max(map(len, words), default=0),
    )


def _grown(capacities: Capacities, **needs: int) -> Capacities:
    """The front end cannot foresee these needs, nor the worker refuse them. Growing costs a compile."""
    grown = {
        name: 1 << (need - 1).bit_length() for name, need in needs.items() if need > getattr(capacities, name)
    }
    if "max_bad_word_length" in grown:
        grown["max_bad_word_length"] = 255
    return dataclasses.replace(capacities, **grown) if grown else capacities
