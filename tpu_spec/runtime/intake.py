"""Checks a request against the model and the engine's limits, before it joins the queue."""

import copy
import dataclasses
import functools
import hashlib
import random
import secrets
from collections.abc import Hashable, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.params import SamplingParams, parse_token_ids
from tpu_spec.models.tokenizer import Tokenizer
from tpu_spec.runtime.blocks import PrefixKeys
from tpu_spec.runtime.fused_step import FusedStep
from tpu_spec.runtime.generation import Generation
from tpu_spec.runtime.grammar import Grammar, RequestGrammar
from tpu_spec.runtime.request import HostRequest
from tpu_spec.runtime.text_stream import TextStream

Prompt = str | Sequence[int]


def seed_of_sample(seed: int, index: int) -> int:
    """A hash, so that a sample shares noise with no sibling and with no request of a neighbouring seed."""
    if index == 0:
        return seed
    words = (seed % 2**64).to_bytes(8, "little") + index.to_bytes(8, "little")
    return int.from_bytes(hashlib.sha256(words).digest()[:8], "little")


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
    ) -> HostRequest:
        """Raises a `ValueError` that names the field, if the request cannot be served."""
        if not isinstance(params, SamplingParams):
            raise ValueError(f"params must be a SamplingParams, not {params!r}.")
        if self.tokenizer is None and (isinstance(prompt, str) or params.stop):
            raise ValueError("A text prompt or a stop string needs a tokenizer.json, and the model has none.")
        if (params.prompt_logprobs or 0) > (limit := self.step.config.request_capacities.max_logprobs):
            raise ValueError(
                f"prompt_logprobs={params.prompt_logprobs}, but Capacities.max_logprobs is {limit}."
            )
        if not isinstance(extra_inputs, Mapping | None):
            raise ValueError(
                f"extra_inputs must map names to arrays, not be a {type(extra_inputs).__name__}."
            )
        token_ids = self._token_ids(prompt, params.min_tokens)
        extras = {
            name: self._extra_input(name, x, len(token_ids)) for name, x in (extra_inputs or {}).items()
        }
        room, prompt_ids = self.step.config.max_model_len - len(token_ids), token_ids.tolist()
        seed = self.seeds.getrandbits(64) if params.seed is None else params.seed
        scope, samples = self._scope_of_sharing(params.n, bool(extras)), []
        for index, guide in enumerate(self._grammars(grammar, params)):
            own_params = dataclasses.replace(
                params,
                n=1,
                max_tokens=min(params.max_tokens or room, room),
                seed=seed_of_sample(seed, index),
                prompt_logprobs=None if index else params.prompt_logprobs,
            )
            stops = guide.stop_strings if guide else params.stop or ()
            new_text = None
            if self.tokenizer:
                new_text = functools.partial(TextStream, self.tokenizer, prompt_ids, stops)
            sample = Generation(
                request_id,
                token_ids,
                own_params,
                index=index,
                pack=functools.partial(self._pack, own_params, token_ids),
                eos_token_ids=self.eos_token_ids,
                num_drafts=self.step.num_drafts,
                new_text=new_text,
                grammar=guide,
                extra_inputs=extras,
                prefix_keys=None if scope is None else PrefixKeys(scope, self.step.config.block_size),
            )
            samples.append(sample)
        return HostRequest(samples)

    def _scope_of_sharing(self, n: int, has_extra_inputs: bool) -> bytes | None:
        """A request that may share KV blocks with no other still shares them between its own samples."""
        if not self.step.can_share_blocks:
            return None
        if self.step.config.enable_prefix_caching and not has_extra_inputs:
            return b""
        return secrets.token_bytes(16) if n > 1 else None

    def _grammars(self, grammar: Grammar | None, params: SamplingParams) -> Sequence[RequestGrammar | None]:
        if grammar is None:
            return [None] * params.n
        try:
            copies = [grammar, *(copy.deepcopy(grammar) for _ in range(1, params.n))]
        except Exception as error:  # the caller's code
            raise ValueError(f"n={params.n} needs a grammar that copy.deepcopy can copy: {error}") from None
        return [
            RequestGrammar(one, params, self.eos_token_ids, self.step.target.vocab_size) for one in copies
        ]

    def _token_ids(self, prompt: Any, min_tokens: int) -> np.ndarray:  # i32[T]
        limit = self.step.config.max_model_len
        if self.tokenizer and isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt, max_model_len=limit)
        has_length = isinstance(prompt, Sized) and getattr(prompt, "ndim", 1) > 0
        if not has_length or len(prompt) < limit:  # a longer one is not worth reading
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
        if params.prompt_logprobs is not None:  # the prefill gives those, and not the sampler
            params = dataclasses.replace(params, prompt_logprobs=None)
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
