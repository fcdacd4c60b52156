"""`TorchDecoder`: speculative decoding for a `transformers` model, at fixed shapes."""

import collections
import contextlib
import dataclasses
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch

from tpu_spec import torch_devices
from tpu_spec.core.results import VerifyOutput
from tpu_spec.integrations.transformers import steps
from tpu_spec.integrations.transformers.causal_lm import CausalLM, Pass, check_model
from tpu_spec.integrations.transformers.model_check import check_passes
from tpu_spec.integrations.transformers.seeds import with_seed
from tpu_spec.metadata import tensor_calls, tensors
from tpu_spec.metadata.layout import Capacities
from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.params import SamplingParams, parse_integer, parse_token_ids
from tpu_spec.metadata.sampling_metadata import TPUSupportedSamplingMetadata
from tpu_spec.proposers import Proposer
from tpu_spec.proposers.loading import load_proposer
from tpu_spec.runtime.generation import Generation
from tpu_spec.runtime.outputs import RequestOutput
from tpu_spec.runtime.stats import EngineStats
from tpu_spec.sampler.arguments import check_logprobs_mode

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
        self._max_length = _max_length(max_model_len, [check_model(*pair) for pair in models.items()])
        self._num_rows = parse_integer("max_num_seqs", max_num_seqs, low=1)
        self._chunk_size = parse_integer("prefill_chunk_size", prefill_chunk_size, low=1)
        num_drafts = parse_integer("num_speculative_tokens", num_speculative_tokens)
        self._num_drafts = 0 if draft is None else num_drafts
        check_logprobs_mode(logprobs_mode)
        self._models, self._vocab_size = list(models.values()), model.config.get_text_config().vocab_size
        self._capacities = capacities or Capacities(max_distinct_output_tokens=self._max_length)
        self.eos_token_ids = _eos_token_ids(model, eos_token_ids, self._vocab_size)
        self._device = tensors.parse_device("The model's device", model.device)
        torch_devices.runner_for(self._device)  # refuses a device that has none
        if "draft" in models and (draft.device != model.device or draft_config):
            raise ValueError("A draft model must be on the model's device, and takes no draft_config.")

        proposer = None if "draft" in models else _load_proposer(model, draft, draft_config)
        self._proposer = proposer = proposer if self._num_drafts else None
        if proposer and self._num_drafts > (limit := proposer.max_speculative_tokens or self._num_drafts):
            raise ValueError(f"{num_speculative_tokens=} is more than this draft gives in a step, {limit}.")
        sizes = self._num_rows, self._max_length
        with self._evaluating():
            # A draft model needs no check: whatever it drafts, the text is the target's.
            check_passes(
                model,
                num_rows=self._num_rows,
                length=self._max_length,
                chunk_size=self._chunk_size,
                step_width=self._num_drafts + 1,
                sync=self._sync,
            )
            self._target = CausalLM(model, *sizes, proposer.aux_layers if proposer else ())
            self._draft_model = CausalLM(draft, *sizes) if "draft" in models and self._num_drafts else None
        self._finish = steps.finisher(proposer, logprobs_mode)
        self._rows: Any = None
        self._proposer_cache: Any = ()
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
        generations = self._accept_all(prompts, params)
        waiting = collections.deque(generations)
        running: list[Any] = [None] * self._num_rows
        counts = [0] * self._num_drafts
        stats = EngineStats(
            num_blocks=0, num_free_blocks=0, drafted_by_position=counts, accepted_by_position=[*counts]
        )
        self._reset()
        unread, num_chunks = None, 0
        with self._evaluating():
            while not all(x is None or x.is_finished for x in running) or waiting:
                for row, generation in enumerate(running):
                    if waiting and (generation is None or generation.is_finished):
                        running[row] = waiting.popleft()
                        self._admit(row, running[row])
                        num_chunks = max(num_chunks, -(-len(running[row].prompt) // self._chunk_size))
                result = self._step(is_prefill=num_chunks > 0)
                self._sync()
                num_chunks = max(num_chunks - 1, 0)
                # The device runs this step while the host reads the one before.
                if unread:
                    _record(*unread, stats)
                unread = result, list(running)
        completions = [generation.completion() for generation in generations]
        return [RequestOutput(**vars(completion), outputs=[completion]) for completion in completions]

    def _accept_all(self, prompts: Any, params: Any) -> list[Generation]:
        prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
        if isinstance(prompts, str) or not isinstance(prompts, Sequence):
            raise ValueError(
                f"prompts must be a list of token ids, or several, not {type(prompts).__name__}."
            )
        prompts = [prompts] if prompts and isinstance(prompts[0], numbers.Integral) else prompts
        if params is None or isinstance(params, SamplingParams):
            params = [params or SamplingParams()] * len(prompts)
        if not isinstance(params, Sequence) or len(params) != len(prompts):
            raise ValueError(
                f"params must be one SamplingParams, or one for each of the {len(prompts)} prompts."
            )
        generations = []
        for index, request in enumerate(zip(prompts, params, strict=True)):
            try:
                generations.append(self._accept(index, *request))
            except ValueError as error:
                raise ValueError(f"Request {index}: {error}") from None
        return generations

    def _accept(self, index: int, prompt: Any, params: Any) -> Generation:
        if not isinstance(params, SamplingParams):
            raise ValueError(f"params must be a SamplingParams, not {params!r}.")
        for name in ("stop", "n", "prompt_logprobs"):
            if getattr(params, name) not in (getattr(SamplingParams, name), ()):
                raise ValueError(f"{name}={getattr(params, name)!r} needs an Engine.")
        prompt = parse_token_ids("The prompt", prompt, self._vocab_size)
        room = self._max_length - len(prompt)
        if len(prompt) == 0:
            raise ValueError("The prompt is empty.")
        if room < max(params.min_tokens, 1):
            raise ValueError(
                f"The prompt has {len(prompt)} tokens, too many for max_model_len={self._max_length}."
            )
        params = dataclasses.replace(with_seed(params), max_tokens=min(params.max_tokens or room, room))

        def pack(_: Sequence[int]) -> HostBatch:
            batch = HostBatch(1, self._vocab_size, self._capacities)
            batch.add(0, params, eos_token_ids=self.eos_token_ids, prompt_token_ids=prompt)
            return batch

        return Generation(
            index,
            prompt,
            params,
            pack=pack,
            eos_token_ids=self.eos_token_ids,
            num_drafts=self._num_drafts,
            new_text=None,
            grammar=None,
            extra_inputs={},
        )

    def _reset(self) -> None:
        """Empties every row, which an interrupted call may have left running."""
        size, zeros = self._num_rows, np.zeros(self._num_rows, np.int32)
        arrays = np.zeros((size, self._max_length), np.int32), zeros, zeros, zeros > 0, zeros > 0
        drafts = np.full((size, self._num_drafts), -1, np.int32)
        meta = TPUSupportedSamplingMetadata.from_params(
            [], size, self._vocab_size, capacities=self._capacities, device=self._device
        )
        self._rows = steps.Rows(*(tensors.from_numpy(x, self._device) for x in (*arrays, drafts)), meta)  # type: ignore[call-arg]
        if self._proposer and not self._proposer_cache:
            shapes = self._proposer.cache_shape(
                size * -(-self._max_length // steps.BLOCK_SIZE), steps.BLOCK_SIZE
            )
            self._proposer_cache = jax.tree.map(lambda x: tensors.zeros(x, self._device), shapes)
            self._sync()

    def _admit(self, row: int, generation: Generation) -> None:
        prompt, is_new = generation.prompt, tensors.from_numpy(np.arange(self._num_rows) == row, self._device)
        meta = self._rows.meta.replace_row(
            row, generation.params, eos_token_ids=self.eos_token_ids, prompt_token_ids=prompt
        )
        self._rows = self._call(
            steps.admit,
            rows=self._rows._replace(meta=meta),
            is_new=is_new,
            prompt=np.pad(prompt, (0, self._max_length - len(prompt))),
            length=np.array([len(prompt)]),
        )
        for model in filter(None, (self._target, self._draft_model)):
            model.clear(is_new)
        self._sync()

    def _step(self, *, is_prefill: bool) -> VerifyOutput:
        tokens = self._call(
            steps.next_pass, rows=self._rows, chunk_size=self._chunk_size if is_prefill else None
        )
        result, self._rows, self._proposer_cache, room = self._call(
            self._finish,
            rows=self._rows,
            tokens=tokens,
            output=self._target(tokens, last_only=is_prefill),
            params=self._proposer.params if self._proposer else (),
            cache=self._proposer_cache,
            is_prefill=is_prefill,
            implementation=None,
        )
        if self._draft_model:
            fed: Pass = self._call(
                steps.first_draft_pass, rows=self._rows, tokens=tokens, is_prefill=is_prefill
            )
            for _ in range(self._num_drafts):
                logits = self._draft_model(fed, last_only=True).logits
                self._rows, fed = self._call(
                    steps.add_draft, rows=self._rows, logits=logits, room=room, implementation=None
                )
        return result

    def _call(self, function: Callable[..., Any], **arguments: Any) -> Any:
        return tensor_calls.call_on(self._device, function, **arguments)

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


def _record(result: VerifyOutput, running: list[Generation | None], stats: EngineStats) -> None:
    on_host = jax.tree.map(tensors.to_numpy, result)
    for row, generation in enumerate(running):
        if generation is not None:
            generation.record(jax.tree.map(lambda x, row=row: x[row : row + 1], on_host), stats)


def _max_length(max_model_len: int | None, contexts: list[int | None]) -> int:
    context = min(filter(None, contexts), default=float("inf"))
    wanted = min(_DEFAULT_MAX_MODEL_LEN, context) if max_model_len is None else max_model_len
    return parse_integer("max_model_len", wanted, low=2, high=context)


def _eos_token_ids(model: Any, given: Sequence[int] | None, vocab_size: int) -> tuple[int, ...]:
    if given is not None:
        return tuple(parse_token_ids("eos_token_ids", given, vocab_size).tolist())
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
