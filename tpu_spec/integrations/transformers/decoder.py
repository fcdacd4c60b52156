"""`TorchDecoder`: speculative decoding for a `transformers` model, at fixed shapes."""

import collections
import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch

from tpu_spec.core.results import VerifyOutput
from tpu_spec.integrations.transformers.causal_lm import CausalLM, check_model
from tpu_spec.integrations.transformers.model_check import check_passes
from tpu_spec.integrations.transformers.seeds import with_seed
from tpu_spec.metadata.layout import Capacities
from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.params import SamplingParams, parse_integer
from tpu_spec.proposers import Proposer
from tpu_spec.proposers.loading import load_proposer
from tpu_spec.runtime.generation import Generation
from tpu_spec.runtime.outputs import RequestOutput
from tpu_spec.runtime.request import accept_each
from tpu_spec.serving import SpeculativeLoop
from tpu_spec.torch import devices, tensors

_DEFAULT_MAX_MODEL_LEN = 2048


class TorchDecoder:
    """Generates with a causal model from `transformers`, on its own device. See docs/torch.md.

    Verification is coupled, so a seed gives the same text with any draft or none.

    Args:
        model: with full or sliding attention, and `attn_implementation` "sdpa" or "eager".
        draft: None, a smaller `transformers` model with the same tokenizer, or what `Engine.from_pretrained`
            takes: "ngram", "suffix", the name or folder of a head, or a `Proposer`.
        draft_config: settings that replace those in the draft's `config.json`.
        num_speculative_tokens: K, the drafts per step.
        max_num_seqs: the rows of every pass. Further requests wait for a row.
        max_model_len: the most tokens in a prompt and its output together. By default 2,048, or the context.
        prefill_chunk_size: how many tokens of each prompt one pass takes.
        eos_token_ids: by default those of the model's `generation_config`.
        logprobs_mode: as for `sample`.
        capacities: the room for each request's lists.

    Raises:
        ValueError: for a model whose logits in the decoder's passes are not those of its plain forward.
    """

    def __init__(
        self,
        model: Any,
        draft: Any = None,
        *,
        draft_config: Mapping[str, Any] | None = None,
        num_speculative_tokens: int = 4,
        max_num_seqs: int = 8,
        max_model_len: int | None = None,
        prefill_chunk_size: int = 64,
        eos_token_ids: Sequence[int] | None = None,
        logprobs_mode: str = "raw",
        capacities: Capacities | None = None,
    ) -> None:
        models = {"model": model} | ({"draft": draft} if isinstance(draft, torch.nn.Module) else {})
        length = _max_length(max_model_len, [check_model(*pair) for pair in models.items()])
        self._models, vocab_size = list(models.values()), model.config.get_text_config().vocab_size
        self._device = tensors.parse_device("The model's device", model.device)
        devices.runner_for(self._device)  # refuses a device that has none
        if "draft" in models and (draft.device != model.device or draft_config):
            raise ValueError("A draft model must be on the model's device, and takes no draft_config.")
        num_drafts = parse_integer("num_speculative_tokens", num_speculative_tokens)
        self._loop = loop = SpeculativeLoop(
            None if "draft" in models else _load_proposer(model, draft, draft_config),
            vocab_size=vocab_size,
            max_model_len=length,
            max_num_seqs=max_num_seqs,
            num_speculative_tokens=0 if draft is None else num_drafts,
            prefill_chunk_size=prefill_chunk_size,
            eos_token_ids=_stated_eos_token_ids(model, vocab_size)
            if eos_token_ids is None
            else eos_token_ids,
            logprobs_mode=logprobs_mode,
            capacities=capacities,
            device=self._device,
        )
        self.eos_token_ids, sizes = loop.eos_token_ids, (loop.max_num_seqs, length)
        with self._evaluating():
            # A draft model needs no check: whatever it drafts, the text is the target's.
            check_passes(model, loop, self._sync)
            self._target = CausalLM(model, *sizes, loop.proposer.aux_layers if loop.proposer else ())
            self._draft_model = CausalLM(draft, *sizes) if "draft" in models and num_drafts else None
        self._sync()

    def generate(
        self, prompts: Any, params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[RequestOutput]:
        """Runs requests to their ends, and returns their outputs in order. Their `text` is empty.

        A request that fails on the way has the `finish_reason` "error", and the others go on.

        Args:
            prompts: a list of token ids, or several, without padding.
            params: one for all, or one each. `stop`, `n` and `prompt_logprobs` are refused.

        Raises:
            ValueError: before anything runs, naming the request and the field that cannot be served.
        """
        generations = accept_each(self._accept, prompts, SamplingParams() if params is None else params)
        waiting = collections.deque(generations)
        running: list[Any] = [None] * self._loop.max_num_seqs
        self._loop.clear()  # an interrupted call may have left rows running
        unread = None
        with self._evaluating():
            while not all(x is None or x.is_finished for x in running) or waiting:
                for row, generation in enumerate(running):
                    if waiting and (generation is None or generation.is_finished):
                        running[row] = waiting.popleft()
                        self._admit(row, running[row])
                result = self._step()
                self._sync()
                # The device runs this step while the host reads the one before.
                if unread:
                    _record(*unread)
                unread = result, list(running)
        completions = [generation.completion() for generation in generations]
        return [RequestOutput(**vars(completion), outputs=[completion]) for completion in completions]

    def _accept(self, index: int, prompt: Any, params: Any) -> Generation:
        loop = self._loop
        prompt, params = loop.checked(prompt, params)
        params = with_seed(params)

        def pack(_: Sequence[int]) -> HostBatch:
            batch = HostBatch(1, loop.vocab_size, loop.capacities)
            batch.add(0, params, eos_token_ids=self.eos_token_ids, prompt_token_ids=prompt)
            return batch

        return Generation(
            index,
            prompt,
            params,
            seed=params.seed,
            pack=pack,
            eos_token_ids=self.eos_token_ids,
            num_drafts=loop.num_speculative_tokens,
            new_text=None,
            grammar=None,
            extra_inputs={},
        )

    def _admit(self, row: int, generation: Generation) -> None:
        self._loop.add(row, generation.prompt, generation.params, cache_salt="one owner")
        is_new = tensors.from_numpy(np.arange(self._loop.max_num_seqs) == row, self._device)
        for model in filter(None, (self._target, self._draft_model)):
            model.clear(is_new)
        self._sync()

    def _step(self) -> VerifyOutput:
        logits, (hidden, aux) = self._target(self._loop.inputs(), last_only=self._loop.is_prefill)
        drafter = self._draft_model
        draft_model = (lambda tokens: drafter(tokens, last_only=True)[0]) if drafter else None
        return self._loop.step(logits, hidden=hidden, aux=aux, draft_model=draft_model)

    def _sync(self) -> None:
        """Ends torch_xla's graph, and starts it on the device."""
        if self._device.type == "xla":
            sys.modules["torch_xla"].sync()

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Turns dropout off, and afterwards leaves each module as a trainer had it."""
        modes = [(module, module.training) for model in self._models for module in model.modules()]
        try:
            for model in self._models:
                model.eval()
            yield
        finally:
            for module, is_training in modes:
                module.training = is_training


def _record(result: VerifyOutput, running: list[Generation | None]) -> None:
    on_host = jax.tree.map(lambda x: tensors.to_numpy(x)[None], result)
    for row, generation in enumerate(running):
        if generation is not None:
            generation.record(on_host, row)


def _max_length(max_model_len: int | None, contexts: list[int | None]) -> int:
    context = min(filter(None, contexts), default=float("inf"))
    wanted = min(_DEFAULT_MAX_MODEL_LEN, context) if max_model_len is None else max_model_len
    return parse_integer("max_model_len", wanted, low=2, high=context)


def _stated_eos_token_ids(model: Any, vocab_size: int) -> tuple[int, ...]:
    stated = model.generation_config.eos_token_id
    return tuple(x for x in np.ravel([] if stated is None else stated).tolist() if 0 <= x < vocab_size)


def _load_proposer(model: Any, draft: Any, draft_config: Mapping[str, Any] | None) -> Proposer | None:
    config = model.config.get_text_config()
    return load_proposer(
        draft,
        draft_config,
        embedding=model.get_input_embeddings().weight,
        lm_head=model.get_output_embeddings().weight.T,
        num_target_layers=config.num_hidden_layers,
        vocab_size=config.vocab_size,
        model=model.name_or_path,
        dtype=model.dtype,
    )
