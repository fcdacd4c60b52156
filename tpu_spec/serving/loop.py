"""`SpeculativeLoop`: the serving core, for a loop whose caller runs the target model."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_spec.core.results import VerifyOutput
from tpu_spec.metadata.layout import Capacities
from tpu_spec.metadata.params import ENGINE_PARAMETERS, SamplingParams, in_use, parse_integer, parse_token_ids
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata
from tpu_spec.metadata.thinking import ThinkingTags
from tpu_spec.models.interface import ModelOutput
from tpu_spec.proposers.drafts import Drafts
from tpu_spec.proposers.interface import SCOPE_WORDS, Proposer, check_aux_hidden
from tpu_spec.sampler.arguments import check_logprobs_mode
from tpu_spec.serving import dense
from tpu_spec.serving.dense import BLOCK_SIZE, Pass
from tpu_spec.serving.scopes import Scopes
from tpu_spec.serving.step import Step
from tpu_spec.serving.table import Table
from tpu_spec.torch import tensor_calls, tensors

_plain_finisher = functools.cache(dense.finisher)  # loops without a proposer share their programs


class SpeculativeLoop:
    """Drafts, verifies and rolls back for a model with a dense KV cache. See docs/own-loop.md.

    Verification is coupled, so a seed gives the text that `Engine` gives, with any proposer or none.

    Args:
        proposer: None drafts nothing, unless `step` is given a `draft_model`.
        vocab_size: the number of token ids.
        max_model_len: the most tokens in a prompt and its output together.
        max_num_seqs: the rows of every pass.
        num_speculative_tokens: K, the drafts per step.
        prefill_chunk_size: how many tokens of each prompt one pass takes.
        eos_token_ids: the tokens that end an output.
        logprobs_mode: as for `sample`.
        thinking_tags: for requests with a `thinking_token_budget`.
        capacities: the room for each request's lists.
        device: a torch device, for a loop on tensors.
    """

    def __init__(
        self,
        proposer: Proposer | None,
        *,
        vocab_size: int,
        max_model_len: int,
        max_num_seqs: int = 8,
        num_speculative_tokens: int = 4,
        prefill_chunk_size: int = 64,
        eos_token_ids: Sequence[int] = (),
        logprobs_mode: str = "raw",
        thinking_tags: ThinkingTags | None = None,
        capacities: Capacities | None = None,
        device: Any = None,
    ) -> None:
        self.vocab_size = parse_integer("vocab_size", vocab_size, low=1)
        self.max_model_len = parse_integer("max_model_len", max_model_len, low=2)
        self.max_num_seqs = parse_integer("max_num_seqs", max_num_seqs, low=1)
        self.prefill_chunk_size = parse_integer("prefill_chunk_size", prefill_chunk_size, low=1)
        self.num_speculative_tokens = k = parse_integer("num_speculative_tokens", num_speculative_tokens)
        self.eos_token_ids = tuple(parse_token_ids("eos_token_ids", eos_token_ids, vocab_size).tolist())
        self.capacities = capacities or Capacities(max_distinct_output_tokens=max_model_len)
        self._thinking_tags = thinking_tags
        self.proposer = proposer = proposer if k else None
        if proposer and k > (limit := proposer.max_speculative_tokens or k):
            raise ValueError(f"{num_speculative_tokens=} is more than this draft gives in a step, {limit}.")
        check_logprobs_mode(logprobs_mode)
        self._device = None if device is None else tensors.parse_device("device", device)
        step = Step(proposer=proposer, block_size=BLOCK_SIZE, logprobs_mode=logprobs_mode)
        self._finish = (dense.finisher if proposer else _plain_finisher)(step, donates_cache=device is None)
        self._scopes = Scopes(os.urandom(16))
        num_blocks = self.max_num_seqs * -(-self.max_model_len // BLOCK_SIZE)
        self._cache = jax.tree.map(
            lambda x: jnp.zeros(x.shape, x.dtype) if device is None else tensors.zeros(x, self._device),
            proposer.cache_shape(num_blocks, BLOCK_SIZE) if proposer else (),
        )
        self.clear()

    def clear(self) -> None:
        """Empties every row."""

        def zeros(*shape: int, dtype: Any = np.int32) -> Any:
            # Uploaded, since zeros made on torch_xla would give the first `add` a lazy graph of its own.
            array = np.zeros((self.max_num_seqs, *shape), dtype)
            return jnp.asarray(array) if self._device is None else tensors.from_numpy(array, self._device)

        meta = TPUSupportedSamplingMetadata.from_params(
            [], self.max_num_seqs, self.vocab_size, capacities=self.capacities, device=self._device
        )
        drafts = Drafts(zeros(self.num_speculative_tokens))
        table = Table(meta, zeros(self.max_model_len), zeros(SCOPE_WORDS), zeros(dtype=bool), drafts)
        self._state = self._earlier_state = dense.State(table, zeros(), zeros(dtype=bool))
        self._prompt_lengths, self._num_chunks = [0] * self.max_num_seqs, 0
        self._inputs: Pass | None = None

    def checked(self, prompt: Sequence[int], params: SamplingParams) -> tuple[np.ndarray, SamplingParams]:
        """Returns the request as `add` takes it in, with `max_tokens` cut to its room, or raises."""
        if not isinstance(params, SamplingParams):
            raise ValueError(f"params must be a SamplingParams, not {params!r}.")
        if names := in_use(params, ENGINE_PARAMETERS):
            raise ValueError(f"{names[0]}={getattr(params, names[0])!r:.80} needs an Engine.")
        token_ids = parse_token_ids("The prompt", prompt, self.vocab_size)
        if len(token_ids) == 0:
            raise ValueError("The prompt is empty.")
        if (room := self.max_model_len - len(token_ids)) < max(params.min_tokens, 1):
            raise ValueError(
                f"The prompt has {len(token_ids)} tokens, too many for max_model_len={self.max_model_len}."
            )
        return token_ids, dataclasses.replace(params, max_tokens=min(params.max_tokens or room, room))

    def add(self, row: int, prompt: Any, params: SamplingParams, *, cache_salt: str | None = None) -> None:
        """Starts a request in a row, in place of any that is there. `cache_salt` is as for `Engine`."""
        prompt, params = self.checked(prompt, params)
        scope = self._scopes.of_salt(cache_salt) or bytes(4 * SCOPE_WORDS)
        table = self._state.table
        tags = None if params.thinking_token_budget is None else self._thinking_tags
        meta = table.meta.replace_row(
            row, params, eos_token_ids=self.eos_token_ids, prompt_token_ids=prompt, thinking_tags=tags
        )
        self._state = self._earlier_state = self._call(
            dense.join,
            state=self._state._replace(table=table._replace(meta=meta)),
            is_new=np.arange(self.max_num_seqs) == row,
            prompt=np.pad(prompt, (0, self.max_model_len - len(prompt)))[None],
            scope=np.frombuffer(scope, np.int32)[None].copy(),
        )
        self._prompt_lengths[row], self._inputs = len(prompt), None
        self._num_chunks = max(self._num_chunks, -(-len(prompt) // self.prefill_chunk_size))

    @property
    def is_prefill(self) -> bool:
        """Whether the next pass reads prompts."""
        return self._num_chunks > 0

    def is_running(self) -> bool:
        """Whether a request was unfinished before the latest step, which this therefore does not wait for."""
        state = self._earlier_state
        return self.is_prefill or any(
            tensors.to_numpy(x).any() for x in (state.is_prefilling, state.table.is_decoding)
        )

    def inputs(self) -> Pass:
        """Returns the tokens that the target is to read next."""
        chunk_size = self.prefill_chunk_size if self.is_prefill else None
        self._inputs = inputs = self._call(dense.next_pass, state=self._state, chunk_size=chunk_size)
        return inputs

    def step(
        self,
        logits: Any,  # [B, Q, >=V]; in a prefill, [B, 1, >=V] for each row's last token is enough
        *,
        hidden: Any = None,  # [B, Q, H], for a proposer that reads the target's states
        aux: Sequence[Any] = (),  # [B, Q, H] each: the inputs of its `aux_layers`
        grammar_bitmask: Any = None,  # i32[B, K + 1, V / 32]; in a prefill [B, 1, V / 32]
        draft_model: Callable[[Pass], Any] | None = None,  # gives logits [B, 1, V] after each last token
    ) -> VerifyOutput:
        """Takes the target's pass over `inputs()`, and returns the tokens that each row emits."""
        inputs, is_prefill = self._inputs, self.is_prefill
        if inputs is None:
            raise ValueError(
                "step() takes the logits of a pass over inputs(). Call that first, and after add()."
            )
        expected = tuple(inputs.token_ids.shape)
        if tuple(logits.shape[:-1]) not in (expected, (self.max_num_seqs, 1) if is_prefill else expected):
            raise ValueError(f"logits has shape {tuple(logits.shape)}, but must be {(*expected, 'V')}.")
        if self.proposer and draft_model:
            raise ValueError("draft_model takes the place of a proposer, and this loop has one.")
        if self.proposer and self.proposer.reads_hidden_states:
            if hidden is None:
                raise ValueError("This proposer needs hidden=, the states that the LM head reads.")
            check_aux_hidden("proposer", self.proposer.aux_layers, aux)
        self._earlier_state, self._inputs = self._state, None
        result, self._state, self._cache = self._call(
            self._finish,
            state=self._state,
            tokens=inputs,
            logits=logits,
            output=ModelOutput(hidden, tuple(aux)),
            grammar_bitmask=grammar_bitmask,
            params=self.proposer.params if self.proposer else (),
            cache=self._cache,
            is_prefill=is_prefill,
            implementation=None,
        )
        self._num_chunks = max(self._num_chunks - 1, 0)
        if draft_model:
            self._draft_with(draft_model, inputs, is_prefill)
        return result

    def output(self, row: int) -> list[int]:
        """Returns the row's tokens so far, without its prompt. This waits for the device."""
        table = self._state.table
        end = tensors.to_numpy(table.meta.positions)[parse_integer("row", row, high=self.max_num_seqs - 1)]
        return tensors.to_numpy(table.token_ids)[row, self._prompt_lengths[row] : end].tolist()

    def _draft_with(self, model: Callable[[Pass], Any], inputs: Pass, is_prefill: bool) -> None:
        table = self._state.table
        fed = self._call(dense.first_draft_pass, table=table, tokens=inputs, is_prefill=is_prefill)
        for index in np.arange(self.num_speculative_tokens, dtype=np.int32)[:, None]:
            arguments = {"table": table, "tokens": inputs, "logits": model(fed), "index": index}
            table, fed = self._call(dense.add_draft, **arguments, implementation=None)
        self._state = self._state._replace(table=table)

    def _call(self, function: Callable[..., Any], **arguments: Any) -> Any:
        if self._device is None:
            return function(**arguments)
        return tensor_calls.call_on(self._device, function, **arguments)
