"""Checks a request against the model and the engine's limits, before it joins the queue."""

import dataclasses
import functools
import random
from collections.abc import Hashable, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.params import SamplingParams, parse_token_ids
from tpu_spec.models.tokenizer import Tokenizer
from tpu_spec.runtime.fused_step import FusedStep
from tpu_spec.runtime.generation import Generation
from tpu_spec.runtime.grammar import Grammar
from tpu_spec.runtime.text_stream import TextStream

Prompt = str | Sequence[int]


@dataclasses.dataclass(frozen=True)
class Intake:
    step: FusedStep
    tokenizer: Tokenizer | None
    eos_token_ids: tuple[int, ...]
    seeds: random.Random  # for unseeded requests; in the same state on every host

    def accept(
        self,
        request_id: Hashable,
        prompt: Prompt,
        params: SamplingParams,
        grammar: Grammar | None,
        extra_inputs: Mapping[str, Any] | None,
    ) -> Generation:
        """Raises a `ValueError` that names the field, if the request cannot be served."""
        if not isinstance(params, SamplingParams):
            raise ValueError(f"params must be a SamplingParams, not {params!r}.")
        if self.tokenizer is None and (isinstance(prompt, str) or params.stop):
            raise ValueError("A text prompt or a stop string needs a tokenizer.json, and the model has none.")
        token_ids = self._token_ids(prompt, params.min_tokens)
        room = self.step.config.max_model_len - len(token_ids)
        params = dataclasses.replace(
            params,
            max_tokens=min(params.max_tokens or room, room),
            seed=self.seeds.getrandbits(64) if params.seed is None else params.seed,
        )
        text = TextStream(self.tokenizer, token_ids.tolist(), params.stop or ()) if self.tokenizer else None
        return Generation(
            request_id,
            token_ids,
            params,
            pack=functools.partial(self._pack, params, token_ids),
            eos_token_ids=self.eos_token_ids,
            num_drafts=self.step.num_drafts,
            text=text,
            grammar=grammar,
            extra_inputs={
                name: self._extra_input(name, x, len(token_ids)) for name, x in (extra_inputs or {}).items()
            },
        )

    def _token_ids(self, prompt: Any, min_tokens: int) -> np.ndarray:  # i32[T]
        limit = self.step.config.max_model_len
        if self.tokenizer and isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt, max_model_len=limit)
        if not isinstance(prompt, Sized) or len(prompt) < limit:  # a longer one is not worth reading
            prompt = parse_token_ids("The prompt", prompt, self.step.target.vocab_size)
        if len(prompt) == 0:
            raise ValueError("The prompt is empty.")
        if len(prompt) + max(min_tokens, 1) > limit:
            wanted = f"{min_tokens=}" if len(prompt) < limit else "output"
            raise ValueError(
                f"The prompt has {len(prompt)} tokens, so max_model_len={limit}"
                f" leaves no room for {wanted}. Shorten it, or raise the limit."
            )
        return prompt

    def _pack(self, params: SamplingParams, prompt: Any, output: Sequence[int]) -> HostBatch:
        batch = HostBatch(1, self.step.target.vocab_size, self.step.config.request_capacities)
        batch.add(
            0, params, eos_token_ids=self.eos_token_ids, prompt_token_ids=prompt, output_token_ids=output
        )
        return batch

    def _extra_input(self, name: str, values: Any, num_tokens: int) -> np.ndarray:
        known = self.step.target.extra_inputs
        if name not in known:
            raise ValueError(f"The model takes no extra input {name!r}, only: {', '.join(known)}.")
        values, shape = np.asarray(values).astype(known[name].dtype), (num_tokens, *known[name].shape)
        if values.shape != shape:
            raise ValueError(f"{name} has shape {values.shape}, but must be {shape}.")
        return values
