"""Checks a request against the model and the engine's limits, before it joins the queue."""

import copy
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.params import SamplingParams, parse_token_ids
from tpu_spec.metadata.thinking import ThinkingTags
from tpu_spec.runtime.blocks import PrefixKeys
from tpu_spec.runtime.fused_step import FusedStep
from tpu_spec.runtime.generation import Generation
from tpu_spec.runtime.grammar import Grammar, RequestGrammar
from tpu_spec.runtime.request import HostRequest
from tpu_spec.serving.scopes import Scopes
from tpu_spec.text.text_stream import text_streams
from tpu_spec.text.thinking import ThinkingBlock
from tpu_spec.text.tokenizer import Tokenizer

Prompt = str | Sequence[int]


def derived_seed(seed: int, index: int, purpose: bytes = b"") -> int:
    """A hash, so that it shares noise with no other index or purpose, and with no neighbouring seed."""
    words = (seed % 2**64).to_bytes(8, "little") + index.to_bytes(8, "little")
    return int.from_bytes(hashlib.sha256(purpose + words).digest()[:8], "little")


def seed_of_sample(seed: int, index: int) -> int:
    return derived_seed(seed, index) if index else seed


@dataclasses.dataclass(frozen=True)
class Intake:
    step: FusedStep
    tokenizer: Tokenizer | None
    eos_token_ids: tuple[int, ...]
    new_seed: Callable[[], int]  # for unseeded requests; the same on every host
    scopes: Scopes
    thinking_tags: ThinkingTags | None

    def accept(
        self,
        request_id: Hashable,
        prompt: Prompt,
        params: SamplingParams,
        grammar: Grammar | None,
        extra_inputs: Mapping[str, Any] | None,
        *,
        scope: bytes | None,  # None: it shares with no other request
    ) -> HostRequest:
        """Raises a `ValueError` that names the field, if the request cannot be served."""
        if not isinstance(params, SamplingParams):
            raise ValueError(f"params must be a SamplingParams, not {params!r}.")
        if self.tokenizer is None and (isinstance(prompt, str) or params.stop or params.bad_words):
            raise ValueError(
                "A text prompt, stop or bad_words needs a tokenizer.json, and the model has none."
            )
        if (params.prompt_logprobs or 0) > (limit := self.step.config.request_capacities.max_logprobs):
            raise ValueError(
                f"prompt_logprobs={params.prompt_logprobs}, but Capacities.max_logprobs is {limit}."
            )
        if self.step.config.return_sampling_mask:
            self._check_mask_fits(params)
        if not isinstance(extra_inputs, Mapping | None):
            raise ValueError(
                f"extra_inputs must map names to arrays, not be a {type(extra_inputs).__name__}."
            )
        num_dropped = 0
        if params.truncate_prompt_tokens:
            prompt, num_dropped = self._truncated(prompt, params.truncate_prompt_tokens)
        token_ids = self._token_ids(prompt, params.min_tokens)
        given_inputs = {
            name: self._extra_input(name, x, num_dropped + len(token_ids))[num_dropped:]
            for name, x in (extra_inputs or {}).items()
        }
        room, prompt_ids = self.step.config.max_model_len - len(token_ids), token_ids.tolist()
        seed = self.new_seed() if params.seed is None else params.seed
        has_seed = params.seed is not None or params.temperature > 0
        guides = self._grammars(grammar, params, prompt_ids)
        if guides[0] and not guides[0].allows_stop_strings:
            params = dataclasses.replace(params, stop=None)
        block_scope, proposer_scope = self._scopes_of_sharing(scope, params.n, bool(given_inputs))
        # One of each for all the samples, so that no list is copied n times.
        new_text = text_streams(self.tokenizer, prompt_ids, params) if self.tokenizer else None
        params = dataclasses.replace(
            params,
            n=1,
            max_tokens=min(params.max_tokens or room, room),
            seed=seed,
            stop=None,
            bad_words=None,
            bad_words_token_ids=self._bad_words(params),
        )
        block_size = self.step.config.block_size
        samples = [
            Generation(
                request_id,
                token_ids,
                params,
                index=index,
                seed=seed_of_sample(seed, index) if has_seed else None,
                keeps_masks=self.step.config.return_sampling_mask,
                pack=functools.partial(self._pack, params, token_ids, seed_of_sample(seed, index)),
                eos_token_ids=self.eos_token_ids,
                num_drafts=self.step.num_drafts,
                new_text=new_text,
                grammar=guide,
                extra_inputs=given_inputs,
                prefix_keys=None if block_scope is None else PrefixKeys(block_scope, block_size),
                proposer_scope=proposer_scope,
            )
            for index, guide in enumerate(guides)
        ]
        request = HostRequest(samples)
        request.score_prompt_anew()
        return request

    def _check_mask_fits(self, params: SamplingParams) -> None:
        limit = self.step.config.request_capacities.max_sampling_mask
        if params.temperature > 0 and not 0 < params.top_k <= limit:
            raise ValueError(
                f"Under return_sampling_mask a request needs a top_k from 1 to {limit}, which is"
                f" Capacities.max_sampling_mask, or a temperature of 0. It has top_k={params.top_k}."
            )

    def _scopes_of_sharing(
        self, scope: bytes | None, n: int, has_extra_inputs: bool
    ) -> tuple[bytes | None, bytes | None]:
        """Returns the scope of a request's KV blocks, and that of what the proposer keeps of it.

        A request that shares with no other still shares between its samples, and finds its own blocks again
        after a preemption.
        """
        private = self.scopes.new_private()
        between_samples = private if n > 1 else None
        if not self.step.can_share_blocks:
            of_blocks = None
        elif self.step.config.enable_prefix_caching and not has_extra_inputs:
            of_blocks = scope or private
        else:
            of_blocks = between_samples
        return of_blocks, scope or between_samples

    def _grammars(
        self, grammar: Grammar | None, params: SamplingParams, prompt: list[int]
    ) -> Sequence[RequestGrammar | None]:
        if grammar is None:
            return [None] * params.n
        if params.trace_decode_token_ids:
            raise ValueError("trace_decode_token_ids sets every token, so it cannot go with a grammar.")
        try:
            copies = [grammar, *(copy.deepcopy(grammar) for _ in range(1, params.n))]
        except Exception as error:  # the caller's code
            raise ValueError(f"n={params.n} needs a grammar that copy.deepcopy can copy: {error}") from None
        stop_token_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else self.eos_token_ids)}
        thinking = ThinkingBlock(self.thinking_tags, prompt) if self.thinking_tags else None
        vocab_size = self.step.target.vocab_size
        return [
            RequestGrammar(one, stop_token_ids, self.eos_token_ids, vocab_size, copy.copy(thinking))
            for one in copies
        ]

    def _bad_words(self, params: SamplingParams) -> Sequence[Sequence[int]] | None:
        """Returns those that were given as ids, and those that were given as texts."""
        if not (self.tokenizer and params.bad_words):
            return params.bad_words_token_ids
        spelt = (
            ids for word in dict.fromkeys(params.bad_words) for ids in self.tokenizer.encode_bad_word(word)
        )
        # A tokenizer may know ids that the model never gives.
        words = [
            *(params.bad_words_token_ids or ()),
            *(x for x in spelt if max(x) < self.step.target.vocab_size),
        ]
        capacities, lengths = self.step.config.request_capacities, [*map(len, words)]
        for name, need in [
            ("max_bad_word_length", max(lengths, default=0)),
            ("max_bad_words_tokens", sum(lengths)),
        ]:
            if need > (limit := getattr(capacities, name)):
                raise ValueError(f"bad_words needs {need} tokens, but Capacities.{name} is {limit}.")
        return words

    def _truncated(self, prompt: Any, max_tokens: int) -> tuple[Any, int]:
        """Returns the prompt's end, and how many of the ids that were given it leaves out."""
        if max_tokens > (limit := self.step.config.max_model_len):
            raise ValueError(f"truncate_prompt_tokens={max_tokens} must not exceed max_model_len={limit}.")
        max_tokens = limit - 1 if max_tokens == -1 else max_tokens
        if self.tokenizer and isinstance(prompt, str):
            return self.tokenizer.encode_end(prompt, max_tokens), 0
        token_ids = parse_token_ids("The prompt", prompt, self.step.target.vocab_size)
        return token_ids[-max_tokens:], max(len(token_ids) - max_tokens, 0)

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

    def _pack(self, params: SamplingParams, prompt: Any, seed: int, output: Sequence[int]) -> HostBatch:
        batch = HostBatch(1, self.step.target.vocab_size, self.step.config.request_capacities)
        # The prefill gives the prompt's logprobs, and not the sampler.
        params = dataclasses.replace(params, seed=seed, prompt_logprobs=None)
        batch.add(
            0,
            params,
            eos_token_ids=self.eos_token_ids,
            prompt_token_ids=prompt,
            output_token_ids=output,
            thinking_tags=None if params.thinking_token_budget is None else self.thinking_tags,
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
