"""`Engine`: prompts in, text out."""

import dataclasses
import numbers
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import tqdm

from tpu_spec.metadata.packing import HostBatch
from tpu_spec.metadata.params import SamplingParams, parse_token_ids
from tpu_spec.models.interface import Model
from tpu_spec.models.tokenizer import Tokenizer
from tpu_spec.proposers import Proposer
from tpu_spec.runtime.config import EngineConfig
from tpu_spec.runtime.fused_step import FusedStep
from tpu_spec.runtime.generation import Generation
from tpu_spec.runtime.grammar import Grammar
from tpu_spec.runtime.loading import Name, load_pretrained
from tpu_spec.runtime.outputs import RequestOutput, StreamUpdate
from tpu_spec.runtime.runner import Runner
from tpu_spec.runtime.scheduler import Scheduler
from tpu_spec.runtime.text_stream import TextStream

Prompt = str | Sequence[int]


class Engine:
    """Generates with a model, and speculates if it has a proposer. docs/engine.md lists the options.

    Attributes:
        tokenizer: the model's, if it has one.
        eos_token_ids: the tokens that end a request without `ignore_eos`.
    """

    def __init__(
        self,
        model: Model,
        *,
        proposer: Proposer | None = None,
        tokenizer: Tokenizer | None = None,
        eos_token_ids: Sequence[int] = (),
        **options: Any,
    ) -> None:
        config = EngineConfig(**options)
        if config.max_model_len > model.context_length:
            warnings.warn(
                f"max_model_len={config.max_model_len} is cut to the context, {model.context_length}.",
                stacklevel=2,
            )
            config = dataclasses.replace(config, max_model_len=model.context_length)
        self.tokenizer = tokenizer
        # A model can never write an end token that lies outside its vocabulary.
        self.eos_token_ids = tuple(token for token in eos_token_ids if 0 <= token < model.vocab_size)
        self._model, self._config = model, config
        self._runner = Runner(FusedStep(model, proposer, config))
        self._busy = threading.Lock()

    @classmethod
    def from_pretrained(
        cls,
        model: Name,
        *,
        draft: Name | Proposer | None = None,
        draft_config: Mapping[str, Any] | None = None,
        num_speculative_tokens: int = 4,
        method: str = "coupled",
        dtype: Any = None,
        max_num_seqs: int = 8,
        max_model_len: int = 2048,
        **options: Any,
    ) -> Self:
        """Loads a Llama-family model.

        Args:
            model: a Hugging Face Hub name or a folder.
            draft: None, "ngram", "mtp" for the model's own MTP layer, the name or folder of an EAGLE head
                or of a smaller model, or a `Proposer`.
            draft_config: settings that replace those in the draft's `config.json`.
            num_speculative_tokens: K, the drafts per step.
            method: "coupled", "rejection" or "block". See `verify`.
            dtype: of the weights and the cache. By default float32 on a CPU, and bfloat16 elsewhere.
            max_num_seqs: how many requests run at once. The others wait.
            max_model_len: the most tokens in a prompt and its output together.
            **options: see docs/engine.md.
        """
        options |= {
            "num_speculative_tokens": num_speculative_tokens,
            "method": method,
            "max_num_seqs": max_num_seqs,
            "max_model_len": max_model_len,
        }
        EngineConfig(**options)  # refuses a bad option before anything is downloaded
        target, proposer, tokenizer, eos_token_ids = load_pretrained(model, draft, draft_config, dtype)
        return cls(target, proposer=proposer, tokenizer=tokenizer, eos_token_ids=eos_token_ids, **options)

    @property
    def vocab_size(self) -> int:
        return self._model.vocab_size

    def precompile(self, *, progress: bool = False) -> None:
        """Compiles every program, so that no request ever waits for the compiler."""
        names = tqdm.tqdm(
            self._runner.programs.names, "Compiling", unit="program", leave=False, disable=not progress
        )
        for name in names:
            names.set_postfix_str(name)
            self._runner.compile(name)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        grammars: Sequence[Grammar | None] | None = None,
        extra_inputs: Sequence[Mapping[str, Any] | None] | None = None,
    ) -> list[RequestOutput]:
        """Runs requests to their ends, and returns their outputs in order.

        A request that fails on the way has the `finish_reason` "error", and the others go on.

        Args:
            prompts: texts or lists of ids. A text is taken as it is: for a chat, use `tokenizer.encode_chat`.
            params: one for all, or one each.
            grammars: one each.
            extra_inputs: one each: arrays with a row per prompt token, such as `prompt_embeds`.

        Raises:
            ValueError: before anything runs, naming the request and the field that cannot be served.
        """
        updates = self.stream(prompts, params, grammars=grammars, extra_inputs=extra_inputs)
        outputs = {update.index: update.output for update in updates if update.output}
        return [outputs[index] for index in range(len(outputs))]

    def stream(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        grammars: Sequence[Grammar | None] | None = None,
        extra_inputs: Sequence[Mapping[str, Any] | None] | None = None,
    ) -> Iterator[StreamUpdate]:
        """Like `generate`, but yields tokens and text as they come. Closing it drops the requests."""
        is_single = isinstance(prompts, str) or (
            len(prompts) > 0 and isinstance(prompts[0], numbers.Integral)
        )
        prompt_list: list[Any] = [prompts] if is_single else list(prompts)
        if params is None or isinstance(params, SamplingParams):
            params = [params or SamplingParams()] * len(prompt_list)
        lists = {"params": params, "grammars": grammars, "extra_inputs": extra_inputs}
        columns = [_one_each(name, values, len(prompt_list)) for name, values in lists.items()]
        generations = []
        for index, request in enumerate(zip(prompt_list, *columns, strict=True)):
            try:
                generations.append(self._new_generation(index, *request))
            except ValueError as error:
                raise ValueError(f"Request {index}: {error}") from None
        return self._run(generations)

    def _run(self, generations: list[Generation]) -> Iterator[StreamUpdate]:
        if not self._busy.acquire(blocking=False):
            raise RuntimeError("This engine is still streaming. Finish or close that stream first.")
        try:
            yield from Scheduler(self._runner, generations, self.eos_token_ids).run()
        finally:
            self._busy.release()

    def _new_generation(
        self, index: int, prompt: Prompt, params: SamplingParams, grammar: Grammar | None, extra_inputs: Any
    ) -> Generation:
        HostBatch(1, self.vocab_size, self._config.request_capacities).add(
            0, params, eos_token_ids=self.eos_token_ids
        )
        if self.tokenizer is None and (isinstance(prompt, str) or params.stop):
            raise ValueError("A text prompt or a stop string needs a tokenizer.json, and the model has none.")
        if self.tokenizer and isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt)
        token_ids = parse_token_ids("The prompt", prompt, self.vocab_size)
        room = self._config.max_model_len - len(token_ids)
        if len(token_ids) == 0:
            raise ValueError("The prompt is empty.")
        if room < max(params.min_tokens, 1):
            wanted = f"min_tokens={params.min_tokens}" if room > 0 else "output"
            raise ValueError(
                f"The prompt has {len(token_ids)} tokens, so max_model_len={self._config.max_model_len}"
                f" leaves no room for {wanted}. Shorten it, or raise the limit."
            )
        return Generation(
            index,
            token_ids,
            dataclasses.replace(params, max_tokens=min(params.max_tokens or room, room)),
            eos_token_ids=self.eos_token_ids,
            num_drafts=self._runner.step.num_drafts,
            text=TextStream(self.tokenizer, token_ids.tolist(), params.stop or ())
            if self.tokenizer
            else None,
            grammar=grammar,
            extra_inputs={
                name: self._extra_input(name, x, len(token_ids)) for name, x in (extra_inputs or {}).items()
            },
        )

    def _extra_input(self, name: str, values: Any, num_tokens: int) -> np.ndarray:
        if name not in self._model.extra_inputs:
            raise ValueError(
                f"The model takes no extra input {name!r}, only: {', '.join(self._model.extra_inputs)}."
            )
        token = self._model.extra_inputs[name]
        values = np.asarray(values).astype(token.dtype)
        if values.shape != (num_tokens, *token.shape):
            raise ValueError(f"{name} has shape {values.shape}, but must be {(num_tokens, *token.shape)}.")
        return values


def _one_each(name: str, values: Sequence[Any] | None, num_prompts: int) -> Sequence[Any]:
    if values is None:
        return [None] * num_prompts
    if not isinstance(values, Sequence) or len(values) != num_prompts:
        raise ValueError(f"{name} must be a list with one entry for each of the {num_prompts} prompts.")
    return values
