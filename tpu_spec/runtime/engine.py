"""`Engine`: prompts in, text out."""

import functools
import queue
import random
import secrets
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from tpu_spec.compilation import compile_cache
from tpu_spec.compilation.precompile import CompiledProgram, compile_each
from tpu_spec.core.jax_settings import usual_numerics
from tpu_spec.metadata.params import SamplingParams, parse_integer, parse_token_ids
from tpu_spec.metadata.thinking import ThinkingTags
from tpu_spec.models.caller_mesh import with_auto_axes
from tpu_spec.models.checkpoint import Name
from tpu_spec.models.dense_check import checked
from tpu_spec.models.generation_config import sampling_defaults
from tpu_spec.models.interface import Model
from tpu_spec.proposers import Proposer
from tpu_spec.proposers.loading import Draft
from tpu_spec.runtime.config import EngineConfig
from tpu_spec.runtime.devices import from_first_host, tensor_parallel_mesh
from tpu_spec.runtime.fused_step import FusedStep
from tpu_spec.runtime.grammar import Grammar
from tpu_spec.runtime.intake import Intake, Prompt
from tpu_spec.runtime.loading import load_pretrained
from tpu_spec.runtime.outputs import RequestOutput, StreamUpdate
from tpu_spec.runtime.request import HostRequest, accept_each
from tpu_spec.runtime.runner import Runner
from tpu_spec.runtime.scheduler import Scheduler
from tpu_spec.runtime.stats import EngineStats
from tpu_spec.runtime.weight_updates import Checkpoints, WeightUpdates
from tpu_spec.sampler.arguments import check_choice, check_flag
from tpu_spec.serving.scopes import Scopes
from tpu_spec.text.tokenizer import Tokenizer


class Engine:
    """Generates with a model, and speculates if it has a proposer. docs/engine.md lists the options.

    Attributes:
        tokenizer: the model's, if it has one.
        eos_token_ids: the tokens that end a request without `ignore_eos`.
        default_sampling_params: for a request that comes with no `params`.
        thinking_tags: the ids that open and close a thinking block, if they are known.
        is_sleeping: between `sleep` and `wake_up`.
    """

    def __init__(
        self,
        model: Model,
        *,
        proposer: Proposer | None = None,
        tokenizer: Tokenizer | None = None,
        eos_token_ids: Sequence[int] = (),
        seed: int | None = None,
        **options: Any,
    ) -> None:
        given_params, model = model.params, with_auto_axes(model)
        config = EngineConfig(**options).for_model(model)
        draft_widths = FusedStep(model, proposer, config).draft_widths
        widths = [*config.prefill_widths.values(), *(k + 1 for k in draft_widths)]
        with compile_cache.using(config.cache_dir), usual_numerics():
            model = checked(
                model, max_model_len=config.max_model_len, block_size=config.block_size, widths=widths
            )
        self.tokenizer = tokenizer
        # A model can never write an end token that lies outside its vocabulary.
        self.eos_token_ids = tuple(token for token in eos_token_ids if 0 <= token < model.vocab_size)
        self.default_sampling_params = SamplingParams()
        self._config, self._runner = config, Runner(FusedStep(model, proposer, config))
        k, most_drafts = self._runner.step.num_drafts, proposer.max_speculative_tokens if proposer else None
        if most_drafts is not None and k > most_drafts:
            warnings.warn(
                f"num_speculative_tokens={k}, but the drafter gives at most {most_drafts}.", stacklevel=2
            )
        self._scopes = Scopes(_entropy(model))
        self.thinking_tags = _find_thinking_tags(config.thinking_tags, tokenizer, model.vocab_size)
        new_seed = self._scopes.new_seed if seed is None else _repeatable_seeds(seed)
        self._intake = Intake(
            self._runner.step, tokenizer, self.eos_token_ids, new_seed, self._scopes, self.thinking_tags
        )
        self._updates = WeightUpdates(self._runner.programs, given_params, proposer)
        self._scheduler = Scheduler(self._runner)
        self._is_streaming = self.is_sleeping = False
        # One guards who may join the queue, and the other the device. Neither waits for the other.
        self._queue_lock, self._step_lock = threading.Lock(), threading.Lock()

    @classmethod
    def from_pretrained(
        cls,
        model: Name,
        *,
        draft: Draft = None,
        draft_config: Mapping[str, Any] | None = None,
        dtype: Any = None,
        tensor_parallel_size: int = 1,
        seed: int | None = None,
        generation_config: str = "auto",
        **options: Any,
    ) -> Self:
        """Loads a Llama-family model.

        Args:
            model: a Hugging Face Hub name or a folder.
            draft: None, "ngram", "suffix", "mtp" for the model's own MTP layer, the name or folder of a
                draft head or of a smaller model, a `Proposer`, or a list of "suffix" and one of the others.
            draft_config: settings that replace those in the draft's `config.json`.
            num_speculative_tokens: K, the drafts per step, or "auto" for whichever is fastest at the time.
            method: "coupled", "rejection" or "block". See `verify`.
            dtype: of the weights and the cache. By default float32 on a CPU, and bfloat16 elsewhere.
            max_num_seqs: how many requests run at once. The others wait.
            max_model_len: the most tokens in a prompt and its output together.
            tensor_parallel_size: how many chips the model, the draft and the KV cache are spread over.
            seed: makes the seeds of unseeded requests repeatable, in the order in which they come.
            generation_config: "auto" takes `default_sampling_params` from the model, and "vllm" does not.
            **options: see docs/engine.md.
        """
        config = EngineConfig(**options)  # refuses a bad option before anything is downloaded
        mesh = tensor_parallel_mesh(tensor_parallel_size)
        defaults = SamplingParams(**sampling_defaults(model, generation_config))
        # The cache is for the rows of the LM head that a draft head shares.
        with compile_cache.using(config.cache_dir), usual_numerics():
            target, proposer, tokenizer, eos_token_ids = load_pretrained(
                model, draft, draft_config, dtype, mesh=mesh
            )
        engine = cls(
            target, proposer=proposer, tokenizer=tokenizer, eos_token_ids=eos_token_ids, seed=seed, **options
        )
        engine.default_sampling_params = defaults
        engine._updates.checkpoints = checkpoints = Checkpoints(model, draft, draft_config, dtype, mesh)
        engine._updates.owns_drafter = not isinstance(checkpoints.drafter, Proposer)
        return engine

    @property
    def vocab_size(self) -> int:
        return self._runner.step.target.vocab_size

    @property
    def max_model_len(self) -> int:
        return self._config.max_model_len

    @property
    def max_num_seqs(self) -> int:
        return self._config.max_num_seqs

    @property
    def weights_version(self) -> int:
        """How many calls of `update_weights` have changed the target."""
        return self._scheduler.weights_version

    def precompile(self, *, progress: bool = False) -> list[CompiledProgram]:
        """Compiles every program, so that no request ever waits for the compiler, and says what each took."""
        with compile_cache.using(self._config.cache_dir):
            programs = compile_each(self._runner.programs.names, self._runner.compile, progress=progress)
        with self._step_lock:
            if not self.is_sleeping:  # or the first request does it
                self._scheduler.time_steps()
        return programs

    def update_weights(self, weights: Any = None, *, draft: Any = None, partial: bool = False) -> None:
        """Replaces the target's weights, the drafter's, or both. Nothing is compiled, and no cache survives.

        Unfinished requests keep their tokens, and go on under the new weights, which also score their
        prompts.

        Args:
            weights: a pytree like `Model.params`. After `from_pretrained`, also a folder, a hub name, or a
                dictionary of arrays or tensors under the checkpoint's names, such as a `state_dict()`.
                Or a stream of (name, tensor) pairs, which is read one pair at a time.
            draft: a pytree like `Proposer.params`, or after `from_pretrained` a folder or a hub name.
            partial: whether `weights` may leave arrays out, which then stay as they are.

        Raises:
            ValueError: naming the array or the setting that does not fit. The engine is then as it was.
        """
        check_flag("partial", partial)
        with self._step_lock, usual_numerics():
            updated = self._updates.prepare(self._runner.weights, weights, draft, partial)
            self._scheduler.clear(scores_anew=True)
            self._runner.weights, self._updates.following = updated
            self._scheduler.weights_version += weights is not None

    def sleep(self, *, weights: str = "keep") -> None:
        """Frees the KV caches, so that a trainer can use the chips. Unfinished requests wait for `wake_up`.

        Args:
            weights: "keep" leaves them on the devices, and "offload" moves them to the host. "discard" drops
                the target's, which `update_weights` must then give again.
        """
        check_choice("weights", weights, ("keep", "offload", "discard"))
        with self._step_lock:
            self._runner.wait()
            self._scheduler.clear()
            self.is_sleeping = True
            if weights != "keep":
                parked = self._updates.parked(self._runner.weights, discards_target=weights == "discard")
                self._runner.weights = parked
                self._updates.free_drafter()

    def wake_up(self) -> None:
        """Brings the weights back, and compiles nothing. The next step allocates the KV caches.

        Raises:
            ValueError: naming an array that was discarded and has not been given since. The engine sleeps on.
        """
        with self._step_lock, usual_numerics():
            self._runner.weights = self._updates.restored(self._runner.weights)
            self.is_sleeping = False

    def reset_prefix_cache(self) -> None:
        """Forgets what earlier requests have left: their KV blocks, and the outputs that "suffix" keeps."""
        with self._step_lock:
            self._scheduler.clear()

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
            params: one for all, or one each. None stands for `default_sampling_params`.
            grammars: one each.
            extra_inputs: one each: arrays with a row per prompt token, such as `prompt_embeds`.

        Raises:
            ValueError: before anything runs, naming the request and the field that cannot be served.
        """
        updates = self.stream(prompts, params, grammars=grammars, extra_inputs=extra_inputs)
        outputs = {update.request_id: update.output for update in updates if update.output}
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
        params = self.default_sampling_params if params is None else params
        accept = functools.partial(self._intake.accept, scope=self._scopes.owner)
        return self._run(accept_each(accept, prompts, params, grammars=grammars, extra_inputs=extra_inputs))

    def add_request(
        self,
        request_id: Hashable,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        grammar: Grammar | None = None,
        extra_inputs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
    ) -> None:
        """Queues a request for `step` to run. Any thread may call this.

        Requests share KV blocks and the outputs that "suffix" keeps only if they name the same `cache_salt`,
        since the speed of one then shows what the others hold. With None it shares with no other request.

        Raises:
            ValueError: naming the field that cannot be served, or if an unfinished request has this id.
            queue.Full: if `max_queue_len` requests are waiting already.
        """
        self._check_may_join(request_id)  # before the work of reading the prompt
        params = self.default_sampling_params if params is None else params
        scope = self._scopes.of_salt(cache_salt)
        request = self._intake.accept(request_id, prompt, params, grammar, extra_inputs, scope=scope)
        with self._queue_lock:
            self._check_may_join(request_id)
            self._scheduler.add(request)

    def abort(self, request_id: Hashable) -> None:
        """Ends a request at the next `step`, which gives its last update. Any thread may call this.

        A request may finish just before it is aborted, so an id that is not in the engine is no error.
        """
        self._scheduler.abort(request_id)

    def step(self) -> list[StreamUpdate]:
        """Dispatches a round of work, and returns what the round before it gave, which may be nothing.

        Every request gets exactly one update with an `output`, and none after that.
        """
        self._check_not_streaming()
        return self._step()

    def has_unfinished_requests(self) -> bool:
        return self._scheduler.has_work

    def stats(self) -> EngineStats:
        """Returns a copy of the queue's state and the running totals. It never waits for the device."""
        return self._scheduler.stats()

    def _step(self) -> list[StreamUpdate]:
        with self._step_lock:
            if self.is_sleeping:
                raise RuntimeError("This engine is asleep. Call wake_up first.")
            return self._scheduler.step()

    def _check_may_join(self, request_id: Hashable) -> None:
        self._check_not_streaming()
        if request_id in self._scheduler.requests:
            raise ValueError(f"{request_id=} belongs to a request that has not finished.")
        if self._scheduler.num_waiting >= self._config.max_queue_len:
            raise queue.Full(
                f"max_queue_len={self._config.max_queue_len} requests are waiting. Try again after a step."
            )

    def _check_not_streaming(self) -> None:
        if self._is_streaming:
            raise RuntimeError("This engine is still streaming. Finish or close that stream first.")

    def _run(self, requests: list[HostRequest]) -> Iterator[StreamUpdate]:
        with self._queue_lock:
            self._check_not_streaming()
            if self._scheduler.has_work:
                raise RuntimeError("Requests from add_request are unfinished. Call step until they are done.")
            self._is_streaming = True
        try:
            for request in requests:
                self._scheduler.add(request)
            requests.clear()  # so that each is freed when it finishes
            while self._scheduler.has_work:
                yield from self._step()
        finally:
            for request_id in list(self._scheduler.requests):
                self._scheduler.abort(request_id)
            try:
                with self._step_lock:  # ending requests takes no device, so it may be asleep
                    self._scheduler.step()
            finally:
                self._is_streaming = False


def _find_thinking_tags(given: Any, tokenizer: Tokenizer | None, vocab_size: int) -> ThinkingTags | None:
    """By default they are <think> and </think>, for a model that has a token for each."""
    if given is None:
        ids = [tokenizer.backend.token_to_id(tag) for tag in ("<think>", "</think>")] if tokenizer else [None]
        given = [[x] for x in ids] if all(x is not None and x < vocab_size for x in ids) else []

    def ids_of(tag: Any) -> list[int]:
        if isinstance(tag, str):
            if tokenizer is None:
                raise ValueError("thinking_tags as texts need a tokenizer.json, and the model has none.")
            tag = tokenizer.encode(tag, add_special_tokens=False)
        return parse_token_ids("thinking_tags", tag, vocab_size).tolist()

    return ThinkingTags(start=ids_of(given[0]), end=ids_of(given[1])) if given else None


def _repeatable_seeds(seed: int) -> Callable[[], int]:
    source = random.Random(parse_integer("seed", seed, low=-(2**63), high=2**64 - 1) % 2**64)
    return functools.partial(source.getrandbits, 64)


def _entropy(model: Model) -> bytes:
    """Returns the same random bytes on each of the model's hosts."""
    entropy = np.frombuffer(secrets.token_bytes(32), np.int32)
    if model.mesh is not None and model.mesh.is_multi_process:
        entropy = from_first_host(entropy)
    return entropy.tobytes()
